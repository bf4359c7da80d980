"""The service's side: runs calls on the real logger. Process and Ray services both use it."""

from __future__ import annotations

import os
import pickle
import shutil
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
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


def dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import cloudpickle

        return bytes(cloudpickle.dumps(value))


def error_reply(error: BaseException) -> bytes:
    """A pickled reply that has the client raise ``error``, or else its nearest built-in class."""
    trace = "".join(traceback.format_exception(error))
    error.add_note(f"Raised in the logger service:\n{trace}")
    try:
        reply = dumps((False, error))
        pickle.loads(reply)
    except Exception:  # The error's constructor doesn't take its own args back.
        builtin = next(cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        reply = dumps((False, (RuntimeError if builtin is Exception else builtin)(trace)))
    return reply


class Host:
    """The service's end. A client may call its methods, and the real logger's ``log_*``."""

    def __init__(self) -> None:
        self.is_finished = False
        self.called_at = 0.0
        self._logger: Any = None
        self._uploads: Path | None = None
        self._counters: list[Counter] = []
        # The lease on each shard of a writer elsewhere, and when that writer last renewed it.
        self._lent_leases: dict[str, tuple[Any, float]] = {}

    def handle(self, request: bytes) -> bytes:
        """Run one pickled call, and return, pickled, whether it worked and its result or error."""
        self.called_at = time.monotonic()
        try:
            return dumps((True, self._run(request)))
        except Exception as error:
            return error_reply(error)

    def _run(self, request: bytes) -> object:
        method, args, kwargs = pickle.loads(request)
        if self.is_finished:
            raise ServiceError("The logger service has been shut down.")
        if self._logger is None and method != "create":
            raise StartingError("The logger service is still starting. Try again in a moment.")
        is_for_logger = method.startswith("log_") or method in ("state_dict", "load_state_dict")
        return getattr(self._logger if is_for_logger else self, method)(*args, **kwargs)

    def create(self, recipe: bytes, rank_variables: dict[str, str], runs: Runs) -> Profile:
        """Make the logger. After a restart of the service, it takes the same ``runs`` again."""
        os.environ.update(rank_variables)
        make_logger, args, kwargs = pickle.loads(recipe)
        with reopening(runs, is_visit=False) as chosen:
            logger = self._logger = make_logger(*args, **kwargs)
        target = self._target = adapted(logger)
        self._run_dir = target._run_dir()
        return Profile(
            getattr(logger, "exp_name", None),
            getattr(logger, "log_dir", None),
            run_dir_of(logger),
            repr(logger),
            target._video_intake() or RAW_INTAKE,
            isinstance(logger, AnyLogger),
            target._is_muted,
            self._run_dir.admit is not None,
            chosen,
        )

    def batch(self, requests: Sequence[bytes]) -> None:
        run_all(partial(self._run, request) for request in requests)

    def submit(self, record: records.Record) -> Path | None:
        return self._target._submit(record)

    def video(self, record: records.Video, uploaded: Clip | None) -> Path | None:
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

    def files(self, tag: str, method: str, *args: object) -> object:
        """Call a method of the ``Files`` of a tag's recording."""
        return getattr(self._run_dir.files(tag), method)(*args)

    def claim(self, tag: str, shard: str) -> None:
        self._lent_leases[shard] = self._run_dir.files(tag).claim(shard), time.monotonic()

    def renew(self, shard: str) -> None:
        self._lent_leases[shard] = self._lent_leases[shard][0].take(), time.monotonic()

    def give_back(self, shard: str) -> None:
        self._lent_leases.pop(shard)[0].release()

    def make_room(self, max_bytes: int) -> Room:
        for lease, renewed in self._lent_leases.values():
            if time.monotonic() - renewed > leases.EXPIRY_SECONDS:
                lease.release()
        return self._run_dir.make_room(max_bytes)

    def latest(self) -> int:
        return self._run_dir.latest()

    def admit(self, claim: Claim, is_final: bool) -> None:
        if (admit := self._run_dir.admit) is not None:
            admit(claim, is_final)

    def join(self, tag: str, start_step: int | None) -> tuple[int, Origin]:
        self._counters.append(self._run_dir.join(tag, start_step))
        return len(self._counters) - 1, self._counters[-1].origin

    def count(self, number: int, position: Position) -> int:
        return self._counters[number].save(position)

    def release(self, number: int) -> None:
        self._counters[number].release()

    def flush(self) -> None:
        getattr(self._logger, "flush", lambda: None)()

    def shutdown(self, outcome: Outcome) -> None:
        self.is_finished = True
        if isinstance(self._logger, AnyLogger):
            self._logger._outcome = outcome
        if self._uploads is not None:
            shutil.rmtree(self._uploads, ignore_errors=True)
        releases = [counter.release for counter in self._counters]
        releases += [lease.release for lease, _ in self._lent_leases.values()]
        close = getattr(self._logger, "close", lambda: None)
        run_all([*releases, self.flush, close])
