"""One call to many loggers."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

from recordkit._util import lifecycle, values
from recordkit.errors import InputError
from recordkit.loggers import access
from recordkit.loggers.base import Logger
from recordkit.loggers.media import VideoIntake, as_clip, as_image
from recordkit.loggers.metrics import as_metrics
from recordkit.loggers.owner import Owner, ServiceSwitch, run_all
from recordkit.store.histogram import Histogram
from recordkit.store.run_folder import recording_folder
from recordkit.store.writer import Files

Patterns = str | Sequence[str] | None


def matches(name: str, include: Patterns, exclude: Patterns) -> bool:
    def any_of(patterns: Patterns) -> bool:
        listed = [patterns] if isinstance(patterns, str) else patterns or ()
        return any(name == each or fnmatch.fnmatchcase(name, each) for each in listed)

    return (include is None or any_of(include)) and not any_of(exclude)


class MultiLogger(Owner, metaclass=ServiceSwitch):
    """Sends every call to each of its outputs. One's failure is raised after the rest are served.

    An output is a logger, or a function that makes one, such as ``lambda: CSVLogger("run")``. With
    ``service_backend="process"`` use functions, so that the outputs are made in the service.
    """

    service_backend = "direct"

    def __init__(self, loggers: Iterable[Any] = ()) -> None:
        super().__init__()
        self._outputs: list[tuple[Any, Patterns, Patterns]] = []
        for logger in loggers:
            self.add(logger)

    def add(self, logger: Any, *, include: Patterns = None, exclude: Patterns = None) -> Self:
        """Add an output that gets only the names matching ``include`` and not ``exclude``, as
        ``"eval/*"``.
        """
        if callable(logger) and not hasattr(logger, "log_scalar"):
            logger = logger()
        access.as_client(logger, "log_scalar")
        self._outputs.append((logger, include, exclude))
        lifecycle.register(self, lifecycle.Stage.CLIENT)
        return self

    @property
    def loggers(self) -> list[Any]:
        return [logger for logger, _, _ in self._outputs]

    @property
    def _main(self) -> Any:
        """The first output that keeps files, which the console does only as a last resort."""
        if not self._outputs:
            raise InputError("This MultiLogger has no outputs. Give it some, or call add().")
        return min(self.loggers, key=lambda logger: type(logger).__name__ == "ConsoleLogger")

    run_dir = property(lambda self: access.run_dir_of(self._main))
    exp_name = property(lambda self: self._main.exp_name)
    log_dir = property(lambda self: self._main.log_dir)
    experiment = property(lambda self: self._main.experiment)
    _is_muted = property(lambda self: access.is_muted(self._main))

    def _takers(self, name: str) -> list[Any]:
        self._check_open()
        main = self._main
        takers = [logger for logger, *patterns in self._outputs if matches(name, *patterns)]
        return sorted(takers, key=lambda logger: logger is not main)

    def _each(self, name: Any, call: Callable[[Any, str], Any]) -> Any:
        name, results = values.as_name(name), []
        run_all(partial(lambda it: results.append(call(it, name)), it) for it in self._takers(name))
        return next((result for result in results if result is not None), None)

    def log_scalar(self, name: str, value: float, step: int | None = None, **options: Any) -> None:
        value, step = values.as_scalar(name, value), values.as_step(step)
        self._each(name, lambda it, name: it.log_scalar(name, value, step=step, **options))

    def log_metrics(
        self, metrics: Any, step: int | None = None, *, keys_sep: str = "/", **options: Any
    ) -> dict[str, Any]:
        self._takers("")
        flat, step = as_metrics(metrics, keys_sep), values.as_step(step)
        run_all(
            partial(logger.log_metrics, own, step=step, **options)
            for logger, *patterns in self._outputs
            if (own := {name: value for name, value in flat.items() if matches(name, *patterns)})
        )
        return flat

    def log_histogram(
        self, name: str, data: Any, step: int | None = None, *, bins: Any = None, **options: Any
    ) -> None:
        histogram = data if isinstance(data, Histogram) else Histogram(data, bins)

        def log(logger: Any, name: str) -> None:
            if isinstance(logger, access.Endpoint):
                logger.log_histogram(name, histogram, step=step, **options)  # type: ignore[attr-defined]
            else:
                logger.log_histogram(name, data, step=step, bins=len(histogram.counts), **options)

        self._each(name, log)

    def log_video(
        self, name: str, video: Any, step: int | None = None, **options: Any
    ) -> Path | None:
        """Each kind of file that the outputs need is made once."""
        if self._is_muted:
            return None
        clips: dict[bool, Any] = {}
        with ExitStack() as stack:

            def log(logger: Any, name: str) -> Path | None:
                intake = access.video_intake(logger) or access.RAW_INTAKE
                if intake.is_raw not in clips:
                    clips[intake.is_raw] = stack.enter_context(
                        as_clip(name, video, intake, options)
                    )
                return access.hand_over(logger, name, clips[intake.is_raw], step, {})

            return self._each(name, log)  # type: ignore[no-any-return]

    def log_image(self, name: str, image: Any, step: int | None = None) -> Any:
        pixels = as_image(name, image)
        return self._each(name, lambda it, name: it.log_image(name, pixels, step=step))

    def log_array(self, name: str, array: Any, step: int | None = None) -> Any:
        whole = values.as_array(name, array)
        return self._each(name, lambda it, name: it.log_array(name, whole, step=step))

    def log_str(self, name: str, value: str, step: int | None = None, **options: Any) -> None:
        self._each(name, lambda it, name: it.log_str(name, value, step=step, **options))

    def log_hparams(self, cfg: Any) -> None:
        hparams = values.as_hparams(cfg)
        run_all(partial(logger.log_hparams, hparams) for logger in self.loggers)

    def log_recording(self, name: str = "episodes") -> None:
        self._main.log_recording(name)
        folder = recording_folder(self.run_dir, name)
        others = [
            it for it in self._takers(name) if it is not self._main and isinstance(it, Logger)
        ]
        run_all(partial(it.write_recording, name, folder) for it in others if not it._is_muted)

    def client(self, *, wait: bool = True) -> Self:
        return self

    def _all(self, method: str) -> None:
        run_all(getattr(logger, method) for logger in self.loggers if hasattr(logger, method))

    def _sync(self, timeout: float | None) -> None:
        self._all("flush")

    def _finish(self, timeout: float | None) -> None:
        self._all("close")

    def _at_exit(self) -> None:
        """Our own outputs close themselves, each at its right moment."""
        others = [it for it in self.loggers if not isinstance(it, access.Endpoint)]
        run_all(logger.flush for logger in others if hasattr(logger, "flush"))

    def state_dict(self) -> dict[str, Any]:
        states: list[Any] = [getattr(logger, "state_dict", dict)() for logger in self.loggers]
        return {"exp_name": self.exp_name, "log_dir": self.log_dir, "local": {"outputs": states}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states = state_dict.get("local", {}).get("outputs", [])
        if len(states) != len(self._outputs):
            raise InputError(
                f"The checkpoint has {len(states)} outputs, and this logger {len(self._outputs)}."
            )
        for logger, state in zip(self.loggers, states, strict=True):
            if state:
                logger.load_state_dict(state)

    def _video_intake(self) -> VideoIntake:
        intakes = [
            access.video_intake(it) or access.RAW_INTAKE for it in (self._main, *self.loggers)
        ]
        fps = next((intake.fps for intake in intakes if intake.fps), None)
        return VideoIntake(intakes[0].folder, any(intake.is_raw for intake in intakes), fps)

    def _recording_files(self, tag: str) -> Files:
        return access.recording_files(self._main, tag)

    def _tokens(self) -> Iterable[str]:
        return [self._token, *(token for logger in self.loggers for token in access.tokens(logger))]

    def __reduce__(self) -> tuple[Any, ...]:
        return MultiLogger, (), {"_outputs": self._outputs}

    def __repr__(self) -> str:
        return f"MultiLogger({self.loggers!r})"
