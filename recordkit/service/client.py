"""A picklable handle with a logger's logging calls."""

from __future__ import annotations

import dataclasses
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from recordkit._util import lifecycle, ray_collector, values
from recordkit._util.names import partial_path
from recordkit._util.worker import Inbox, Worker
from recordkit.errors import InputError
from recordkit.loggers import access
from recordkit.loggers.media import VideoIntake, as_clip, as_image
from recordkit.loggers.metrics import as_metrics
from recordkit.loggers.prefix import with_prefix
from recordkit.service.host import Profile, dumps
from recordkit.store.histogram import Histogram
from recordkit.store.run_folder import recording_folder
from recordkit.store.writer import Files, Folder
from recordkit.video.clip import Clip, shape_file

_PIECE_BYTES = 4 << 20
_MAX_QUEUED_BYTES = 32 << 20


class Channel(Protocol):
    shares_disk: bool

    def exchange(self, request: bytes, timeout: float) -> bytes: ...


@dataclasses.dataclass(frozen=True)
class Connection:
    channel: Channel
    token: str
    timeout: float
    max_queue_size: int

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        return self.send(dumps((method, args, {})), timeout)

    def send(self, request: bytes, timeout: float | None = None) -> Any:
        reply = self.channel.exchange(request, self.timeout if timeout is None else timeout)
        worked, result = pickle.loads(reply)
        if not worked:
            raise result
        return result


class Batcher:
    """Sends calls in the background, as many at a time as have piled up."""

    def __init__(self, connection: Connection) -> None:
        self.pid = os.getpid()
        self._connection = connection
        self._inbox = Inbox()
        self._worker = Worker("send", self._inbox)
        self._requests: list[bytes] = []
        self._bytes = 0
        self._changed = threading.Condition()
        access.attach_to(connection.token, self)

    def add(self, request: bytes) -> None:
        with self._changed:
            while (
                len(self._requests) >= self._connection.max_queue_size
                or self._bytes > _MAX_QUEUED_BYTES
            ):
                self._changed.wait()
            self._requests.append(request)
            self._bytes += len(request)
            if len(self._requests) == 1:
                if not lifecycle.is_registered(self):
                    lifecycle.register(self, lifecycle.Stage.CLIENT)
                self._worker.submit(self._send)
        if self._inbox.has_news:
            self._inbox.deliver()

    def _send(self) -> None:
        with self._changed:
            requests, self._requests, self._bytes = self._requests, [], 0
            self._changed.notify_all()
        self._connection.call("batch", requests)

    def commit(self) -> None:
        self._worker.wait()
        self._inbox.deliver()

    def close(self) -> None:
        lifecycle.unregister(self)
        self.commit()

    _at_exit = close

    def _after_fork(self) -> None:
        self._requests = []


class Client(access.Endpoint):
    """Any copy is safe in any thread or process. Values are converted here, on the caller's side.

    A call returns when the real method has run, with its result or its error. With ``wait=False``
    it returns at once, and an error is raised by a later call.
    """

    def __init__(self, connection: Connection, profile: Profile, wait: bool = True) -> None:
        self._connection, self._profile, self._waits = connection, profile, wait
        self._batcher: Batcher | None = None
        self._is_muted = profile.is_muted
        self.exp_name, self.log_dir = profile.exp_name, profile.log_dir
        self.run_dir = profile.run_dir

    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        request = dumps((method, args, kwargs))
        if self._waits:
            return self._connection.send(request)
        if self._batcher is None or self._batcher.pid != os.getpid():
            with _batcher_lock:
                if self._batcher is None or self._batcher.pid != os.getpid():
                    self._batcher = Batcher(self._connection)
        return self._batcher.add(request)

    def log_scalar(self, name: str, value: float, step: int | None = None, **options: Any) -> Any:
        value = values.as_scalar(name, value)
        return self._call("log_scalar", name, value, step=values.as_step(step), **options)

    def log_metrics(
        self, metrics: Any, step: int | None = None, *, keys_sep: str = "/", **options: Any
    ) -> dict[str, Any]:
        flat = as_metrics(metrics, keys_sep)
        self._call("metrics", flat, values.as_step(step), options)
        return flat

    def log_histogram(self, name: str, data: Any, step: int | None = None, **options: Any) -> Any:
        if self._profile.is_ours and not isinstance(data, Histogram):
            data = Histogram(data, options.pop("bins", None))
        return self._call(
            "log_histogram", name, _on_cpu(data), step=values.as_step(step), **options
        )

    def log_image(self, name: str, image: Any, step: int | None = None) -> Any:
        return self._call("log_image", name, as_image(name, image), step=values.as_step(step))

    def log_array(self, name: str, array: Any, step: int | None = None) -> Any:
        return self._call(
            "log_array", name, values.as_array(name, array), step=values.as_step(step)
        )

    def log_str(self, name: str, value: str, step: int | None = None, **options: Any) -> Any:
        return self._call("log_str", name, value, step=values.as_step(step), **options)

    def log_hparams(self, cfg: Any) -> Any:
        return self._call("log_hparams", values.as_hparams(cfg))

    def log_recording(self, name: str = "episodes") -> Any:
        for commit in access.commits(self._connection.token):
            commit()
        return self._call("log_recording", name)

    def log_video(self, name: str, video: Any, step: int | None = None, **options: Any) -> Any:
        """Encodes here and sends the file.

        It always waits, since the file must outlive the call.
        """
        step, connection = values.as_step(step), self._connection
        if self._is_muted:
            return None
        if self._batcher is not None and self._batcher.pid == os.getpid():
            self._batcher.commit()
        intake = self._video_intake()
        # A foreign logger gets the options itself, together with the tensor.
        ours, theirs = (options, {}) if self._profile.is_ours else ({}, options)
        with as_clip(name, video, intake, ours) as clip:
            if connection.channel.shares_disk:
                return connection.call("clip", name, clip, step, theirs)
            remote = partial_path(intake.spool, "upload", clip.path.suffix)
            if clip.is_raw:
                self._upload(shape_file(clip.path), shape_file(remote).name)
            there = Clip(self._upload(clip.path, remote.name), clip.fps, clip.info)
            return connection.call("uploaded_clip", name, there, step, theirs)

    def _upload(self, path: Path, name: str) -> Path:
        with path.open("rb") as file:
            for offset in range(0, max(path.stat().st_size, 1), _PIECE_BYTES):
                there: Path = self._connection.call("upload", name, offset, file.read(_PIECE_BYTES))
        return there

    def with_prefix(self, prefix: str) -> Any:
        return with_prefix(self, prefix)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("log_"):
            raise AttributeError(
                f"{name!r} is not available here: the logger runs in its service, and a client has "
                "logging calls only. flush() and shutdown() stay with the owner."
            )
        return lambda *args, **kwargs: self._call(
            name, *map(_on_cpu, args), **{key: _on_cpu(value) for key, value in kwargs.items()}
        )

    def _video_intake(self) -> VideoIntake:
        intake = self._profile.intake
        return (
            intake
            if self._connection.channel.shares_disk
            else dataclasses.replace(intake, folder=None)
        )

    def _recording_files(self, tag: str) -> Files:
        if self.run_dir is None:
            raise InputError(f"{self!r} has no run folder to record into. Pass a folder.")
        if self._connection.channel.shares_disk:
            return Folder(recording_folder(self.run_dir, tag))
        return RemoteFiles(self._connection, tag)

    def _tokens(self) -> Iterable[str]:
        return (self._connection.token,)

    def __reduce__(self) -> tuple[Any, ...]:
        ray_collector.guard()  # This may be on its way into such a worker.
        return Client, (self._connection, self._profile, self._waits)

    def __repr__(self) -> str:
        return f"<client of {self._profile.description}>"


_batcher_lock = threading.Lock()


class RemoteFiles:
    """Writes a recording straight into the service's run folder, in bounded pieces."""

    def __init__(self, connection: Connection, tag: str) -> None:
        self._connection, self._tag = connection, tag

    def write(self, name: str, offset: int, pieces: Sequence[Any], durable: bool) -> None:
        data = memoryview(b"".join(pieces))
        for start in range(0, len(data), _PIECE_BYTES):
            piece = bytes(data[start : start + _PIECE_BYTES])
            self._connection.call(
                "write_recording", self._tag, name, offset + start, piece, durable
            )

    def size(self) -> int:
        return int(self._connection.call("recording_size", self._tag))


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if values.is_tensor(value) else value
