"""The service's side: runs calls on the real logger. Process and Ray services both use it."""

from __future__ import annotations

import pickle
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recordkit._base import leases
from recordkit._base.lifecycle import Outcome
from recordkit._base.worker import run_all
from recordkit.errors import ServiceError
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.foreign import adapted, run_dir_of
from recordkit.loggers.media import RAW_INTAKE, VideoIntake
from recordkit.loggers.setup import Runs, reopening
from recordkit.pictures.clip import Clip, remove_clip
from recordkit.runs.counts import Counter, Origin, Position
from recordkit.runs.dropping import Room
from recordkit.runs.experiments import Claim


@dataclass(frozen=True)
class Profile:
    """What clients know about the hosted logger."""

    exp_name: Any
    log_dir: Any
    run_dir: Path | None
    description: str
    intake: VideoIntake
    is_ours: bool
    is_muted: bool
    keeps_counts: bool
    runs: Runs


class StartingError(ServiceError):
    """The reply of a service that listens, but has no logger yet."""


def dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        return bytes(cloudpickle.dumps(value))


def failure(error: BaseException) -> bytes:
    trace = "".join(traceback.format_exception(error))
    error.add_note(f"Raised in the logger service:\n{trace}")
    try:
        reply = dumps((False, error))
        pickle.loads(reply)
    except Exception:  # Its constructor doesn't take its own args back.
        plain = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        reply = dumps((False, (RuntimeError if plain is Exception else plain)(trace)))
    return reply


class Host:
    """The service's end, which holds the real logger. Its methods are what a client may call."""

    def __init__(self) -> None:
        self.is_finished = False
        self.called_at = 0.0
        self._logger: Any = None
        self._uploads: Path | None = None
        self._counters: list[Counter] = []
        # The lease on each shard of a writer elsewhere, and when that writer last renewed it.
        self._lent: dict[str, tuple[Any, float]] = {}

    def handle(self, request: bytes) -> bytes:
        """Run one pickled call, and return, pickled, whether it worked and its result or error."""
        self.called_at = time.monotonic()
        try:
            return dumps((True, self._run(*pickle.loads(request))))
        except Exception as error:
            return failure(error)

    def _run(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_finished:
            raise ServiceError("The logger service has been shut down.")
        if self._logger is None and method != "create":
            raise StartingError("The logger service is still starting. Try again in a moment.")
        callee = self._logger if method.startswith("log_") else self
        return getattr(callee, method)(*args, **kwargs)

    def create(self, recipe: bytes, runs: Runs) -> Profile:
        """``runs`` are those that the logger had before the service was restarted."""
        kind, args, kwargs = pickle.loads(recipe)
        with reopening(runs, is_visit=False) as chosen:
            logger = self._logger = kind(*args, **kwargs)
        target = self._target = adapted(logger)
        self._home = target._home()
        return Profile(
            getattr(logger, "exp_name", None),
            getattr(logger, "log_dir", None),
            run_dir_of(logger),
            repr(logger),
            target._video_intake() or RAW_INTAKE,
            isinstance(logger, AnyLogger),
            target._is_muted,
            self._home.admit is not None,
            chosen,
        )

    def batch(self, requests: Sequence[bytes]) -> None:
        def job(request: bytes) -> Callable[[], Any]:
            return lambda: self._run(*pickle.loads(request))

        run_all(map(job, requests))

    def submit(self, record: records.Record) -> Any:
        return self._target._submit(record)

    def video(self, record: records.Video, uploaded: Clip | None) -> Any:
        try:
            with record.footage:
                return self.submit(record)
        finally:
            if uploaded is not None:
                remove_clip(uploaded)

    def upload(self, name: str, offset: int, piece: bytes) -> Path:
        """Take a piece of a file from a client that doesn't share this disk."""
        self._uploads = self._uploads or Path(tempfile.mkdtemp(prefix="recordkit-uploads-"))
        path = self._uploads / Path(name).name
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(piece)
        return path

    def write_recording(
        self, tag: str, name: str, offset: int, piece: bytes, durable: bool
    ) -> None:
        self._home.files(tag).write(name, offset, [piece], durable)

    def keep_model(self, tag: str, name: str, content: bytes) -> None:
        self._home.files(tag).keep_model(name, content)

    def recording_size(self, tag: str) -> int:
        return self._home.files(tag).size()

    def spare_bytes(self, tag: str) -> int:
        return self._home.files(tag).spare_bytes()

    def claim(self, tag: str, shard: str) -> str:
        self._lent[shard] = self._home.files(tag).claim(shard), time.monotonic()
        return shard

    def renew(self, shard: str) -> None:
        self._lent[shard] = self._lent[shard][0].take(), time.monotonic()

    def give_back(self, shard: str) -> None:
        self._lent.pop(shard)[0].release()

    def make_room(self, max_bytes: int) -> Room:
        for lease, renewed in self._lent.values():
            if time.monotonic() - renewed > leases.EXPIRY_SECONDS:
                lease.release()
        return self._home.make_room(max_bytes)

    def latest(self) -> int:
        return self._home.latest()

    def admit(self, claim: Claim, is_final: bool) -> None:
        if (admit := self._home.admit) is not None:
            admit(claim, is_final)

    def join(self, tag: str, start_step: int | None) -> tuple[int, Origin]:
        self._counters.append(self._home.join(tag, start_step))
        return len(self._counters) - 1, self._counters[-1].origin

    def count(self, number: int, position: Position) -> int:
        return self._counters[number].save(position)

    def release(self, number: int) -> None:
        self._counters[number].release()

    def state_dict(self) -> Any:
        return self._logger.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._logger.load_state_dict(state)

    def flush(self) -> None:
        getattr(self._logger, "flush", lambda: None)()

    def shutdown(self, outcome: Outcome) -> None:
        self.is_finished = True
        if isinstance(self._logger, AnyLogger):
            self._logger._outcome = outcome
        if self._uploads is not None:
            shutil.rmtree(self._uploads, ignore_errors=True)
        held = [*self._counters, *(lease for lease, _ in self._lent.values())]
        close = getattr(self._logger, "close", lambda: None)
        run_all([*(each.release for each in held), self.flush, close])
