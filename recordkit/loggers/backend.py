"""A logger's run: opening, resuming and ending it, and the hooks that a backend implements."""

from __future__ import annotations

import copy
import functools
import os
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from recordkit._base import lifecycle, ray_collector
from recordkit._base.leases import locked
from recordkit._base.names import shell_command
from recordkit._base.worker import Inbox, run_all
from recordkit.errors import ClosedError
from recordkit.loggers.home import Home
from recordkit.loggers.metrics import Axes
from recordkit.loggers.owner import Owner
from recordkit.loggers.setup import Nothing, choose_run, is_reopening, rank
from recordkit.loggers.steps import Point as Point
from recordkit.loggers.steps import Steps
from recordkit.pictures.encoder import checked_fps
from recordkit.reading.logged import STATE
from recordkit.runs import counts
from recordkit.runs.folder import RunFolder
from recordkit.runs.histogram import Histogram
from recordkit.runs.restarts import note_restart

_loggers: weakref.WeakValueDictionary[str, Backend] = weakref.WeakValueDictionary()

# What a run has that was written without a run.json, as by TorchRL or before a kill.
_LOGGED = ("scalars/*", "videos/*", "episodes/*", "*tfevents*")


class Backend(Owner):
    """The half of ``Logger`` that opens, resumes and ends its run, and declares the hooks."""

    service_backend = "direct"
    # Whether a copy in another process can write too. Few SDKs allow that.
    _is_portable = False
    # Whether its values are in the run folder, so that counts can go on from one start to the next.
    _has_folder = False
    # A logger that joins another in its folder doesn't say how the run has ended.
    _keeps_status = False
    _counter: counts.Counter | None = None

    def __init__(
        self,
        exp_name: str,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        video_fps: float | None = None,
        x_axis: str | None = None,
        additional_x_axes: Sequence[str] | None = None,
        if_exists: Literal["resume", "error", "new"] = "resume",
        all_ranks: bool = False,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        if video_fps is not None or not hasattr(self, "video_fps"):
            self.video_fps = None if video_fps is None else checked_fps("video_fps", video_fps)
        self._axes = Axes(x_axis, additional_x_axes)
        self._inbox = Inbox()
        self._is_muted = rank() > 0 and not all_ranks
        self._is_copy = False
        if rank() > 0 and all_ranks:
            exp_name = f"{exp_name}_rank{rank()}"
        self.log_dir = os.fspath("logs" if log_dir is None else log_dir)
        root = Path(self.log_dir).expanduser().absolute()
        if self._is_muted:
            self.exp_name, self.run_dir, self._is_resumed = choose_run(root, exp_name, "resume")
        else:
            chosen = choose_run(root, exp_name, if_exists, self._claim_folder)
            self.exp_name, self.run_dir, self._is_resumed = chosen
        self._open_folder()
        self._saved = self._folder.read_json(STATE)
        self._default_steps.load(self._saved.get("steps", {}))
        _loggers[self._token] = self
        if self._is_muted:
            self.experiment = Nothing()
            return
        try:
            is_restart = self._join_run()
            if (experiment := self._create_experiment()) is not None:
                self.experiment = experiment
        except BaseException:
            self._let_go()
            raise
        lifecycle.register(self, lifecycle.Stage.LOGGER)
        if not quiet and not os.environ.get("RECORDKIT_QUIET"):
            verb = "Resuming the run in" if is_restart else "Logging to"
            print(f"{verb} {self.run_dir}. To view it: {self.view_command()}", file=sys.stderr)
        self._inbox.deliver()

    def _claim_folder(self, folder: Path) -> bool:
        """Whether this logger may write to a run folder."""
        return True

    def _open_folder(self) -> None:
        self._folder = RunFolder(self.run_dir)
        self._default_steps = Steps(self._folder.next_steps, self._first_step, self._inbox)

    def _join_run(self) -> bool:
        """Whether this is a restart: the run is not new, and no other logger has it open."""
        self._start_counting(self._has_folder)
        if not self._has_folder:
            return self._is_resumed
        assert self._counter is not None
        # The folder may be there only for the user's own files, such as a config.
        data = (any(self.run_dir.glob(each)) for each in _LOGGED)
        is_old = self._is_resumed and (bool(self._saved) or any(data))
        is_restart = is_old and self._counter.stopped is not None and not is_reopening()
        if is_restart:
            logged = max(self._saved.get("steps", {}).values(), default=1) - 1
            note_restart(self.run_dir, counts.latest(self.run_dir) or logged)
        self._keeps_status = self._counter.stopped is not None
        if self._keeps_status:
            self._remember(status="running")
        return is_restart

    def _start_counting(self, in_folder: bool) -> None:
        if in_folder:
            self._counter = counts.join(self.run_dir, None, derive=counts.Position)
        else:
            self._counter = counts.Counter(self.run_dir, counts.Position())
        self._default_steps.count_into(self._counter)

    # What a backend implements. These are called one at a time, with checked arguments.

    def _create_experiment(self) -> Any:
        """Start the SDK's run, and return what ``experiment`` should be."""

    @functools.cached_property
    def experiment(self) -> Any:
        """The SDK's own object for this run."""
        return None

    def write_scalars(self, points: list[Point]) -> None:
        """Write ``points``, each ``(name, value, step)``. Every backend must implement this."""
        raise NotImplementedError(f"{type(self).__name__} must implement write_scalars.")

    def write_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        """Write a histogram. By default it goes into the run folder.

        Args:
            name: the histogram's name.
            histogram: its ``counts`` and ``edges``.
            step: the step that it is logged at.
        """
        self._folder.add_histogram(name, histogram, step)

    def write_file(self, kind: str, name: str, path: Path, step: int) -> None:
        """Pass on a finished file that the run folder has already. By default, do nothing.

        Args:
            kind: ``"videos"``, ``"images"`` or ``"arrays"``.
            name: the name that it was logged under.
            path: the file.
            step: the step that it is logged at.
        """

    def write_text(self, name: str, text: str, step: int) -> None:
        """Pass on a text that the run folder has already. By default, do nothing.

        Args:
            name: the text's name.
            text: the text.
            step: the step that it is logged at.
        """

    def write_hparams(self, hparams: dict[str, Any]) -> None:
        """Pass on ``hparams``: all the hyperparameters so far, as nested dicts."""

    def write_recording(self, name: str, folder: Path) -> None:
        """Upload the recording in ``folder``, whose tag is ``name``, if the backend can."""

    def view_command(self) -> str:
        """The shell command, or the address, that shows this run."""
        return shell_command("recordkit", "view", self.run_dir)

    def _first_step(self, kind: str, name: str) -> int:
        """Go on from the last row: the run may have been killed, or written by TorchRL."""
        last = self._folder.last_step(kind, name) if self._is_resumed or self._is_copy else None
        return 0 if last is None else last + 1

    def _writes(self) -> bool:
        """Whether this process writes the run. A closed logger or an unusable copy raises."""
        if self._is_closed or self._is_copy:
            self._check_open()
            if not self._is_portable:
                raise ClosedError(
                    f"{self!r} belongs to another process. Create it with "
                    'service_backend="process", and give the workers logger.client().'
                )
            if self._counter is None and not self._is_muted:
                self._start_counting(self.run_dir.is_dir())
        return not self._is_muted

    # Lifecycle.

    def client(self, *, wait: bool = True) -> Self:
        """What to give to recorders and workers. For a direct logger, that is itself.

        ``wait`` matters only to a logger that runs in a service.
        """
        return self

    def _sync(self, timeout: float | None) -> None:
        with self._lock:
            if self._is_muted or (self._is_copy and not self._is_portable):
                return
            run_all([self.flush_backend, self._folder.check, self._save_state, self._inbox.deliver])

    def flush_backend(self) -> None:
        """Write out whatever the backend buffers."""
        getattr(self.__dict__.get("experiment"), "flush", lambda: None)()

    def _finish(self, timeout: float | None) -> None:
        if not (self._is_muted or self._is_copy):
            with self._lock:
                run_all([self.close_backend, self._save_outcome, self._let_go, self._inbox.deliver])

    def _save_outcome(self) -> None:
        if self._keeps_status and (self.run_dir / STATE).exists():
            self._remember(status=self._outcome or "finished")

    def _let_go(self) -> None:
        if self._counter is not None:
            self._counter.release()

    def _release_until_reused(self) -> None:
        """Release the run without ending it, since a closed recorder may be used again."""
        lifecycle.unregister(self)
        if not (self._is_muted or self._is_closed):
            own = [] if self._is_copy else [self._save_outcome]
            run_all([self.flush, *own, self._let_go])

    def close_backend(self) -> None:
        """End the SDK's run."""
        experiment = self.__dict__.get("experiment")
        getattr(experiment, "finish", getattr(experiment, "close", lambda: None))()

    def _save_state(self) -> None:
        if self._counter is not None:
            self._counter.save()
        if not self._is_copy and self._default_steps.save() and self.run_dir.exists():
            self._remember()

    def _remember(self, **entries: Any) -> None:
        """Save the default steps in the run folder, with entries such as the SDK's id.

        A resumed run reads them. What another logger has put there stays.
        """
        self._saved = self._saved | entries
        self.run_dir.mkdir(parents=True, exist_ok=True)
        with locked(self.run_dir / f".{STATE}.lock"):
            old = self._folder.read_json(STATE)
            steps = dict(old.get("steps", {}))
            for name, step in self._default_steps.save().items():
                steps[name] = max(step, steps.get(name, step))
            if (state := old | entries | {"steps": steps}) != old:
                self._folder.write_json(STATE, state)

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and step counters, for a checkpoint. It holds no logged values."""
        self.flush()
        with self._lock:
            local = copy.deepcopy(self._checkpoint_state()) | {"steps": self._default_steps.save()}
        root = str(Path(self.log_dir).expanduser().absolute())
        return {"exp_name": self.exp_name, "log_dir": root, "local": local}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from the step counters in a checkpoint's ``state_dict``. No counter goes back."""
        local = dict(state_dict.get("local", {}))
        with self._lock:
            self._default_steps.load(local.pop("steps", {}))
            self._load_checkpoint_state(local)

    def _checkpoint_state(self) -> dict[str, Any]:
        return {}

    def _load_checkpoint_state(self, state_dict: Mapping[str, Any]) -> None: ...

    def _home(self) -> Home:
        return Home(self.run_dir, self._has_folder and not self._is_muted)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._is_copy, self._counter = True, None

    def __reduce__(self) -> tuple[Any, ...]:
        # The copy may be for a RayCollector's worker, which TorchRL kills with no clean-up.
        ray_collector.guard()
        kept = ("exp_name", "log_dir", "run_dir", "video_fps", "_token", "_is_closed", "_is_muted")
        local = ("_lock", "_inbox", "_folder", "_default_steps", "_counter")
        state = {
            key: value
            for key, value in self.__dict__.items()
            if key in kept or (self._is_portable and key not in local)
        }
        return _revive, (type(self), state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.exp_name!r}, log_dir={self.log_dir!r})"


def take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Pop the keyword arguments of ``Logger``, leaving those that are meant for an SDK."""
    return {
        name: kwargs.pop(name) for name in Backend.__init__.__kwdefaults__ or () if name in kwargs
    }


def _revive(kind: type[Backend], state: dict[str, Any]) -> Backend:
    """In one process there is one logger, however often it is pickled."""
    logger = _loggers.get(state["_token"])
    if logger is None:
        logger = _loggers[state["_token"]] = object.__new__(kind)
        logger.__dict__.update(state, _lock=threading.RLock(), _inbox=Inbox(), _is_copy=True)
        logger._open_folder()
        lifecycle.register(logger, lifecycle.Stage.LOGGER)
    return logger
