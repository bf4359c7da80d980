"""The handles on a logger that runs in a service: its clients, one of which is its owner."""

from __future__ import annotations

import dataclasses
import inspect
import multiprocessing
import multiprocessing.util
import os
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import cloudpickle

from recordkit._base import jobs, lifecycle, ray_collector, sigterm, values
from recordkit._base.leases import EXPIRY_SECONDS
from recordkit._base.names import partial_path
from recordkit._base.worker import Inbox, Worker, run_all
from recordkit.errors import ClosedError, InputError, ServiceError, whole_number
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger, feeders_of
from recordkit.loggers.media import Footage, VideoIntake
from recordkit.loggers.run_dir import RunDir
from recordkit.loggers.service.host import Profile, StartingError, dumps
from recordkit.loggers.service.wire import too_slow
from recordkit.loggers.setup import Runs
from recordkit.pictures.clip import Clip, shape_file
from recordkit.runs.counts import Counter, Origin, Position, latest_in_process
from recordkit.runs.dropping import Room
from recordkit.store.files import Files

PIECE_BYTES = 4 << 20
_MAX_QUEUED_BYTES = 32 << 20
_RENEW_SECONDS = EXPIRY_SECONDS / 6
Call = Callable[..., Any]
_batcher_lock = threading.Lock()
# One float object, so that `is` tells the default from a timeout=60.0 that the user gave.
DEFAULT_TIMEOUT = float(60)


class LocalRunDir(RunDir):
    """A service's run folder, on a disk that the client shares.

    ``call`` runs a method of the service's ``Host``.
    """

    def __init__(self, path: Path | None, keeps_counts: bool, call: Call) -> None:
        super().__init__(path, partial(call, "admit") if keeps_counts else None)
        self._call = call

    def latest(self) -> int:
        return max(int(self._call("latest")), latest_in_process(self.path))


class RemoteRunDir(LocalRunDir):
    """A service's run folder, on a disk that only the service can reach."""

    def files(self, tag: str) -> Files:
        self._folder()
        return _RemoteFiles(self._call, tag)

    def join(self, tag: str, start_step: int | None) -> Counter:
        return _RemoteCounter(self.path, self._call, *self._call("join", tag, start_step))

    def make_room(self, max_bytes: int) -> Room:
        return Room(*self._call("make_room", max_bytes))


class _RemoteCounter(Counter):
    """A recorder's counter, whose file the service writes."""

    def __init__(self, run: Path | None, call: Call, number: int, origin: Origin) -> None:
        super().__init__(run, origin)
        self._call, self._number = call, number

    def _exchange(self, position: Position) -> int:
        return int(self._call("count", self._number, position))

    def release(self) -> None:
        self._call("release", self._number)


class _RemoteFiles:
    """A recording in the service's run folder, written in bounded pieces."""

    def __init__(self, call: Call, tag: str) -> None:
        self._call, self._tag = call, tag

    def write(self, name: str, offset: int, pieces: Sequence[Any], durable: bool) -> None:
        data = memoryview(b"".join(pieces))
        for start in range(0, len(data), PIECE_BYTES):
            piece = bytes(data[start : start + PIECE_BYTES])
            self._call("files", self._tag, "write", name, offset + start, [piece], durable)

    def keep_model(self, name: str, content: bytes) -> None:
        self._call("files", self._tag, "keep_model", name, content)

    def size(self) -> int:
        return int(self._call("files", self._tag, "size"))

    def spare_bytes(self) -> int:
        return int(self._call("files", self._tag, "spare_bytes"))

    def claim(self, shard: str) -> Any:
        self._call("claim", self._tag, shard)
        return _BorrowedLease(self._call, shard)


class _BorrowedLease:
    """A shard's lease that the service holds, for as long as this writer renews it."""

    def __init__(self, call: Call, name: str) -> None:
        self._call, self._name, self._is_released = call, name, False
        self._renewer = Worker("lease", Inbox())
        self._renewer.later(_RENEW_SECONDS, self._renew)

    def _renew(self) -> None:
        if not self._is_released:
            self._renewer.later(_RENEW_SECONDS, self._renew)
            self._call("renew", self._name)

    def release(self) -> None:
        self._is_released = True
        self._renewer.cancel(self._renew)
        with suppress(ServiceError):  # The lease has ended with the service.
            self._call("give_back", self._name)


class Channel(Protocol):
    """A way to send a request to a service and get its reply.

    ``shares_disk`` says whether the service can read this process's files.
    """

    shares_disk: bool

    def exchange(self, request: bytes, timeout: float) -> bytes: ...


@dataclasses.dataclass(frozen=True)
class Connection:
    """A channel to one service, with its owner's token and its limits. It can be pickled."""

    channel: Channel
    token: str
    timeout: float
    max_queue_size: int

    def call(self, method: str, *args: object, timeout: float | None = None) -> Any:
        return self.send(dumps((method, args, {})), timeout)

    def send(self, request: bytes, timeout: float | None = None) -> Any:
        """Return a call's result, or raise its error. While the service restarts, it waits."""
        timeout = self.timeout if timeout is None else timeout
        deadline = time.monotonic() + timeout
        while True:
            worked, result = pickle.loads(self.channel.exchange(request, timeout))
            if worked:
                return result
            if not isinstance(result, StartingError) or time.monotonic() > deadline:
                raise result
            time.sleep(0.02)


class Batcher:
    """The queue of a ``client(wait=False)``. A thread sends all the calls that have piled up."""

    def __init__(self, connection: Connection) -> None:
        self.pid = os.getpid()
        self._connection = connection
        self._inbox = Inbox()
        self._worker = Worker("send", self._inbox)
        self._requests: list[bytes] = []
        self._bytes = 0
        self._changed = threading.Condition()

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
        if self._inbox.has_pending:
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


class Client(AnyLogger):
    """A handle on a logger that runs in a service. Any copy is safe in any thread or process.

    Values are converted on the caller's side. A call returns when the real method has run, with its
    result or its error. With ``wait=False`` it returns at once, and an error is raised by a later
    call.
    """

    def __init__(self, connection: Connection, profile: Profile, wait: bool = True) -> None:
        self._connection, self._profile, self._waits = connection, profile, wait
        self._batcher: Batcher | None = None
        self._is_muted = profile.is_muted
        self.exp_name, self.log_dir = profile.exp_name, profile.log_dir
        self.run_dir = profile.run_dir

    def _call(self, method: str, *args: object, **kwargs: object) -> Any:
        request = dumps((method, args, kwargs))
        if self._waits:
            return self._connection.send(request)
        if self._batcher is None or self._batcher.pid != os.getpid():
            with _batcher_lock:
                if self._batcher is None or self._batcher.pid != os.getpid():
                    batcher = Batcher(self._connection)
                    self._attach(batcher)
                    self._batcher = batcher
        return self._batcher.add(request)

    def _submit(self, record: records.Record) -> Path | None:
        if isinstance(record, records.Video):
            return None if self._is_muted else self._send_video(record)
        if isinstance(record, records.Distribution):
            data = record.histogram if self._profile.is_ours else _on_cpu(record.data)
            record = record._replace(data=data, bins=None if self._profile.is_ours else record.bins)
        path: Path | None = self._call("submit", record)
        return path

    def _send_video(self, record: records.Video) -> Path | None:
        """Encode a clip and send its file. This always waits, since the file is deleted next."""
        connection, intake, is_ours = self._connection, self._video_intake(), self._profile.is_ours
        Client._sync(self, None)
        clip = record.footage.clip(intake, record.options if is_ours else {})
        uploaded = None
        if not connection.channel.shares_disk:
            remote = partial_path(intake.spool, "upload", clip.path.suffix)
            if clip.is_raw:
                self._upload(shape_file(clip.path), shape_file(remote).name)
            clip = uploaded = Clip(self._upload(clip.path, remote.name), clip.fps, clip.info)
        foreign_options = {} if is_ours else record.foreign_options
        footage = Footage(record.name, clip)
        sent = records.Video(record.name, footage, record.step, {}, foreign_options)
        path: Path | None = connection.call("video", sent, uploaded)
        return path

    def _upload(self, path: Path, name: str) -> Path:
        with path.open("rb") as file:
            for offset in range(0, max(path.stat().st_size, 1), PIECE_BYTES):
                remote: Path = self._connection.call("upload", name, offset, file.read(PIECE_BYTES))
        return remote

    def _sync(self, timeout: float | None) -> None:
        if self._batcher is not None and self._batcher.pid == os.getpid():
            self._batcher.commit()

    def shutdown(self, timeout: float | None = None) -> None:
        """Send the calls that this client still holds. Only its owner ends the run."""
        self.flush(timeout)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("log_"):
            raise AttributeError(
                f"{name!r} is not available here: the logger runs in its service, and a client has "
                "logging calls only. The rest stays with the owner."
            )
        return lambda *args, **kwargs: self._call(
            name, *map(_on_cpu, args), **{key: _on_cpu(value) for key, value in kwargs.items()}
        )

    def _video_intake(self) -> VideoIntake:
        if self._connection.channel.shares_disk:
            return self._profile.intake
        return dataclasses.replace(self._profile.intake, folder=None)

    def _run_dir(self) -> RunDir:
        dir_class = LocalRunDir if self._connection.channel.shares_disk else RemoteRunDir
        return dir_class(self.run_dir, self._profile.keeps_counts, self._connection.call)

    def _tokens(self) -> Iterable[str]:
        return (self._connection.token,)

    def __reduce__(self) -> tuple[object, ...]:
        # The copy may be for a RayCollector's worker, which TorchRL kills with no clean-up.
        ray_collector.guard()
        return Client, (self._connection, self._profile, self._waits)

    def __repr__(self) -> str:
        return f"<client of {self._profile.description}>"


def _on_cpu(value: Any) -> object:
    return value.detach().cpu() if values.is_tensor(value) else value


def own_arguments(cls: object) -> set[str]:
    """The names that a logger class's constructors take."""
    inits = [vars(base).get("__init__") for base in getattr(cls, "__mro__", ())]
    signatures = map(inspect.signature, filter(inspect.isfunction, inits))
    return {name for signature in signatures for name in signature.parameters}


class ServiceOwner(Client):
    """A client that can also flush and end the service.

    A pickled or forked copy is only a client.
    """

    def __init__(
        self,
        logger_cls: type,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        timeout: float,
        max_queue_size: int,
        close_on_sigterm: bool | None,
    ) -> None:
        AnyLogger.__init__(self)
        if not callable(logger_cls):
            raise InputError(f"Pass the logger's class, then its arguments; got {logger_cls!r}.")
        if timeout is not DEFAULT_TIMEOUT and "timeout" in own_arguments(logger_cls):
            kwargs, timeout = kwargs | {"timeout": timeout}, DEFAULT_TIMEOUT
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds, got {timeout!r}.")
        hosted = getattr(logger_cls, "func", logger_cls)
        self._hosted_class = hosted if isinstance(hosted, type) else object
        self._runs: Runs = []
        sigterm.choose(close_on_sigterm)
        self._timeout = timeout
        self._max_queue_size = whole_number("max_queue_size", max_queue_size)
        self._is_copy = False
        try:
            self._recipe = cloudpickle.dumps((logger_cls, args, kwargs))
        except Exception as error:
            raise InputError(
                f"The logger's class and arguments must be picklable: {error}"
            ) from error
        # These tell the service its rank, since it is outside the process group.
        self._rank_variables = jobs.variables()

    def _create(self, channel: Channel, timeout: float) -> None:
        connection = Connection(channel, self._token, self._timeout, self._max_queue_size)
        profile = connection.call(
            "create", self._recipe, self._rank_variables, self._runs, timeout=timeout
        )
        Client.__init__(self, connection, profile)
        self._runs = profile.runs
        lifecycle.register(self, lifecycle.Stage.LOGGER)

    def _stop(self) -> None:
        raise NotImplementedError

    def _class_names(self) -> list[str]:
        return [cls.__name__ for cls in self._hosted_class.__mro__]

    def client(self, *, wait: bool = True) -> Client:
        """A picklable handle for recorders and workers.

        With ``wait=False`` its calls are batched.
        """
        self._check_open()
        return Client(self._connection, self._profile, wait)

    def _check_owner(self) -> None:
        if self._is_copy:
            raise ClosedError("Only the process that made this logger can flush or end it.")

    def _sync(self, timeout: float | None) -> None:
        self._check_owner()
        batchers = [feeder for feeder in feeders_of(self._token) if isinstance(feeder, Batcher)]
        flush = partial(self._connection.call, "flush", timeout=timeout)
        run_all([*(batcher.commit for batcher in batchers), flush])

    def _too_slow(self, timeout: float) -> Exception:
        return too_slow(timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        if not self._is_copy:
            AnyLogger.shutdown(self, timeout)

    def _finish(self, timeout: float | None) -> None:
        try:
            self._connection.call("shutdown", self._outcome, timeout=timeout)
        finally:
            self._stop()

    def state_dict(self) -> Any:
        """Flush, and return the hosted logger's ``state_dict()``, for a checkpoint."""
        self.flush()
        return self._connection.call("state_dict")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Give a checkpoint's ``state_dict`` to the hosted logger."""
        self._connection.call("load_state_dict", dict(state_dict))

    def _at_exit(self) -> None:
        if not multiprocessing.active_children():
            self.close()
            return
        # Workers that are still up deliver when they end, which multiprocessing waits for before it
        # runs finalizers of negative priority.
        self._outcome = lifecycle.ending
        multiprocessing.util.Finalize(None, self.close, exitpriority=-100)
        self.flush()

    def _after_fork(self) -> None:
        self._is_copy = True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._hosted_class.__name__})"
