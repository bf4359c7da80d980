"""One call to many loggers."""

from __future__ import annotations

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from recordkit._base import lifecycle
from recordkit._base.worker import run_all
from recordkit.errors import InputError
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.base import Logger, ServiceSwitch
from recordkit.loggers.foreign import LoggerLike, adapted, as_client, run_dir_of
from recordkit.loggers.media import RAW_INTAKE, VideoIntake
from recordkit.loggers.run_dir import Admit, RunDir
from recordkit.runs.experiments import Claim
from recordkit.runs.folder import recording_folder

Patterns = str | Sequence[str] | None


def matches(name: str, include: Patterns, exclude: Patterns) -> bool:
    """Whether a name fits ``include``, where None means every name, and not ``exclude``."""

    def any_of(patterns: Patterns) -> bool:
        listed = [patterns] if isinstance(patterns, str) else patterns or ()
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in listed)

    return (include is None or any_of(include)) and not any_of(exclude)


class _Output(NamedTuple):
    """One output of a ``MultiLogger``, with its filters.

    ``logger`` is the user's own object, and ``target`` is that object or its adapter.
    """

    logger: Any
    target: AnyLogger
    include: Patterns
    exclude: Patterns

    def filtered(self, record: records.Record) -> records.Record | None:
        if self.include is None and self.exclude is None:
            return record
        return records.renamed(
            record, lambda name: name if matches(name, self.include, self.exclude) else None
        )


class MultiLogger(AnyLogger, metaclass=ServiceSwitch):
    """A logger that sends every call to each of its outputs.

    The failure of one output is raised after the rest are served. Recordings go to the folder of
    the main output: the first that is not a ``ConsoleLogger``.

    Args:
        loggers: the outputs. Each is a logger, or a function that makes one, such as
            ``lambda: CSVLogger("run")``. With ``service_backend="process"`` use functions, so that
            the outputs are made in the service.
    """

    service_backend = "direct"

    def __init__(self, loggers: Iterable[Any] = ()) -> None:
        super().__init__()
        self._outputs: list[_Output] = []
        for logger in loggers:
            self.add(logger)

    def add(
        self,
        logger: LoggerLike | Callable[[], LoggerLike],
        *,
        include: Patterns = None,
        exclude: Patterns = None,
    ) -> Self:
        """Add an output, and return this ``MultiLogger``.

        Args:
            logger: a logger, or a function that makes one.
            include: the names that it gets, or patterns such as ``"eval/*"``. By default all.
            exclude: names or patterns that it does not get. Hyperparameters are never filtered.
        """
        if callable(logger) and not hasattr(logger, "log_scalar"):
            logger = logger()
        as_client(logger, "log_scalar")
        self._outputs.append(_Output(logger, adapted(logger), include, exclude))
        lifecycle.register(self, lifecycle.Stage.CLIENT)
        return self

    @property
    def loggers(self) -> list[Any]:
        """The outputs, in the order in which they were added."""
        return [output.logger for output in self._outputs]

    @property
    def _main(self) -> _Output:
        """The first output that is not a console, or the first console if all of them are."""
        if not self._outputs:
            raise InputError("This MultiLogger has no outputs. Give it some, or call add().")
        return min(
            self._outputs, key=lambda output: type(output.logger).__name__ == "ConsoleLogger"
        )

    run_dir = property(lambda self: run_dir_of(self._main.logger), doc="The main output's folder.")
    exp_name = property(lambda self: self._main.logger.exp_name, doc="The main output's run name.")
    log_dir = property(lambda self: self._main.logger.log_dir, doc="The main output's ``log_dir``.")
    experiment = property(lambda self: self._main.logger.experiment, doc="The main output's run.")
    _is_muted = property(lambda self: self._main.target._is_muted)

    def _submit(self, record: records.Record) -> Path | None:
        self._check_open()
        main = self._main
        if isinstance(record, records.Upload):
            self._upload(record)
            return None
        if isinstance(record, records.Video):
            if self._is_muted:
                return None
            record = record._replace(foreign_options={})
        elif isinstance(record, records.Distribution):
            record = record._replace(bins=len(record.histogram.counts))
        paths = []
        # Outputs may share a run folder, which must get each value once.
        written: dict[Path, set[str]] = defaultdict(set)

        def send(output: _Output) -> None:
            if (filtered := output.filtered(record)) is None:
                return
            if not isinstance(logger := output.logger, Logger):
                paths.append(output.target._submit(filtered))
                return
            with logger._skipping_in_folder(written[logger.run_dir]):
                paths.append(output.target._submit(filtered))
            written[logger.run_dir].update(records.names_of(filtered))

        main_first = sorted(self._outputs, key=lambda output: output is not main)
        run_all(partial(send, output) for output in main_first)
        return next(filter(None, paths), None)

    def _upload(self, record: records.Upload) -> None:
        """Have each output upload the recording, which is in the main output's folder."""
        self._main.target._submit(record)
        folder = recording_folder(self.run_dir, record.name)
        run_all(
            partial(output.logger._forward, output.logger.write_recording, record.name, folder)
            for output in self._outputs
            if output is not self._main and isinstance(output.logger, Logger)
            if output.filtered(record) is not None and not output.logger._is_muted
        )

    def client(self, *, wait: bool = True) -> Self:
        """What to give to recorders, which is this logger itself. ``wait`` has no effect."""
        return self

    def _call_each(self, method: str) -> None:
        run_all(getattr(logger, method) for logger in self.loggers if hasattr(logger, method))

    def _sync(self, timeout: float | None) -> None:
        self._call_each("flush")

    def _finish(self, timeout: float | None) -> None:
        for logger in self.loggers:
            if isinstance(logger, AnyLogger):
                logger._outcome = self._outcome
        self._call_each("close")

    def _at_exit(self) -> None:
        """Flush other libraries' outputs. Ours close themselves, each at its own stage of exit."""
        others = [logger for logger in self.loggers if not isinstance(logger, AnyLogger)]
        run_all(logger.flush for logger in others if hasattr(logger, "flush"))

    def state_dict(self) -> dict[str, Any]:
        """The state of each output, for a checkpoint. It holds no logged values."""
        states: list[object] = [getattr(logger, "state_dict", dict)() for logger in self.loggers]
        return {"exp_name": self.exp_name, "log_dir": self.log_dir, "local": {"outputs": states}}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Give each output its part of ``state_dict``, which must have as many outputs."""
        states = state_dict.get("local", {}).get("outputs", [])
        if len(states) != len(self._outputs):
            raise InputError(
                f"The checkpoint has {len(states)} outputs, and this logger {len(self._outputs)}."
            )
        for logger, state in zip(self.loggers, states, strict=True):
            if state:
                logger.load_state_dict(state)

    def _video_intake(self) -> VideoIntake:
        targets = [output.target for output in (self._main, *self._outputs)]
        intakes = [target._video_intake() or RAW_INTAKE for target in targets]
        fps = next((intake.fps for intake in intakes if intake.fps), None)
        return VideoIntake(intakes[0].folder, any(intake.is_raw for intake in intakes), fps)

    def _full_name(self, name: str) -> str:
        return self._main.target._full_name(name)

    def _run_dir(self) -> RunDir:
        run_dir = self._main.target._run_dir()
        if run_dir.admit is not None:
            run_dir.admit = partial(self._admit, run_dir.admit)
        return run_dir

    def _admit(self, admit: Admit, claim: Claim, is_final: bool) -> None:
        """Have the main output admit a claim. If it is a resume, tell every output so."""
        admit(claim, is_final)
        for output in self._outputs if claim.is_resume else ():
            if (output_admit := output.target._run_dir().admit) is not None:
                output_admit(claim._replace(facts={}), False)

    def _tokens(self) -> Iterable[str]:
        of_outputs = [token for output in self._outputs for token in output.target._tokens()]
        return [self._token, *of_outputs]

    def __repr__(self) -> str:
        return f"MultiLogger({self.loggers!r})"
