"""The service's side: runs calls on the real logger. Process and Ray services both use it."""

from __future__ import annotations

import pickle
import shutil
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recordkit.errors import ServiceError
from recordkit.loggers import access
from recordkit.loggers.media import VideoIntake
from recordkit.loggers.owner import run_all
from recordkit.video.clip import Clip, remove_clip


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
    def __init__(self) -> None:
        self.is_finished = False
        self._logger: Any = None
        self._uploads: Path | None = None

    def handle(self, request: bytes) -> bytes:
        """Run one pickled call, and return, pickled, whether it worked and its result or error."""
        try:
            return dumps((True, self._run(*pickle.loads(request))))
        except Exception as error:
            return failure(error)

    def _run(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_finished:
            raise ServiceError("The logger service has been shut down.")
        if self._logger is None and method != "create":
            raise ServiceError("The logger service is still starting. Try again in a moment.")
        target = self._logger if method.startswith("log_") else self
        return getattr(target, method)(*args, **kwargs)

    def create(self, recipe: bytes) -> Profile:
        kind, args, kwargs = pickle.loads(recipe)
        logger = self._logger = kind(*args, **kwargs)
        return Profile(
            getattr(logger, "exp_name", None),
            getattr(logger, "log_dir", None),
            access.run_dir_of(logger),
            repr(logger),
            access.video_intake(logger) or access.RAW_INTAKE,
            isinstance(logger, access.Endpoint),
            access.is_muted(logger),
        )

    def batch(self, requests: Sequence[bytes]) -> None:
        def job(request: bytes) -> Callable[[], Any]:
            return lambda: self._run(*pickle.loads(request))

        run_all(map(job, requests))

    def metrics(self, flat: dict[str, Any], step: int | None, options: dict[str, Any]) -> None:
        if hasattr(self._logger, "log_metrics"):
            self._logger.log_metrics(flat, step=step, **options)
        else:
            for name, value in flat.items():
                self._logger.log_scalar(name, value, step=step)

    def clip(self, name: str, clip: Clip, step: int | None, options: dict[str, Any]) -> Path | None:
        return access.hand_over(self._logger, name, clip, step, options)

    def upload(self, name: str, offset: int, piece: bytes) -> Path:
        """Take a piece of a file from a client that doesn't share this disk."""
        self._uploads = self._uploads or Path(tempfile.mkdtemp(prefix="recordkit-uploads-"))
        path = self._uploads / Path(name).name
        with path.open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(piece)
        return path

    def uploaded_clip(
        self, name: str, clip: Clip, step: int | None, options: dict[str, Any]
    ) -> Path | None:
        try:
            return self.clip(name, clip, step, options)
        finally:
            remove_clip(clip)

    def write_recording(
        self, tag: str, name: str, offset: int, piece: bytes, durable: bool
    ) -> None:
        access.recording_files(self._logger, tag).write(name, offset, [piece], durable)

    def recording_size(self, tag: str) -> int:
        return access.recording_files(self._logger, tag).size()

    def state_dict(self) -> Any:
        return self._logger.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._logger.load_state_dict(state)

    def flush(self) -> None:
        getattr(self._logger, "flush", lambda: None)()

    def shutdown(self) -> None:
        self.is_finished = True
        if self._uploads is not None:
            shutil.rmtree(self._uploads, ignore_errors=True)
        run_all([self.flush, getattr(self._logger, "close", lambda: None)])
