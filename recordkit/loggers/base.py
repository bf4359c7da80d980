"""The base of all backends: keeps every value in the run folder, and then calls the hooks."""

from __future__ import annotations

import abc
import copy
import functools
import json
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from recordkit._base import lifecycle, ray_collector, sigterm, values
from recordkit._base.jobs import rank
from recordkit._base.lifecycle import Outcome
from recordkit._base.names import scratch_file, shell_command
from recordkit._base.worker import Inbox, run_all
from recordkit.errors import ClosedError, InputError, one_of
from recordkit.loggers import records
from recordkit.loggers.any_logger import AnyLogger
from recordkit.loggers.media import IGNORED_OPTIONS, Options, VideoIntake
from recordkit.loggers.records import Axes
from recordkit.loggers.run_dir import RunDir
from recordkit.loggers.service.client import own_arguments
from recordkit.loggers.service.process import ProcessLogger
from recordkit.loggers.service.ray import RayLogger
from recordkit.loggers.setup import IfExists, NullRun, choose_run, is_reopening
from recordkit.loggers.steps import Point, Steps
from recordkit.pictures.clip import Clip, UsersClip
from recordkit.pictures.encoder import checked_fps
from recordkit.reading.folders import HPARAMS, STATE
from recordkit.runs import status
from recordkit.runs.experiments import Claim, Experiment, as_facts
from recordkit.runs.folder import RunFolder, read_json, recording_folder, update_state, write_json
from recordkit.runs.histogram import Histogram
from recordkit.runs.writers import Entry, Writer

_NUMBERS = frozenset((float, int))
_loggers: weakref.WeakValueDictionary[str, Logger] = weakref.WeakValueDictionary()


class ServiceSwitch(abc.ABCMeta):
    """The metaclass that gives every logger ``service_backend=`` and ``close_on_sigterm=``.

    It must be a metaclass, since a user's own ``__init__`` doesn't know the arguments.
    """

    def __call__(
        cls,
        *args: Any,
        service_backend: str | None = None,
        service_backend_options: dict[str, Any] | None = None,
        use_ray_service: bool = False,  # For users of torchrl.record.
        close_on_sigterm: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        backend = service_backend or ("ray" if use_ray_service else "direct")
        one_of("service_backend", backend, ("direct", "process", "ray"))
        options = dict(service_backend_options or {})
        sigterm.choose(close_on_sigterm)
        if backend == "direct":
            if options:
                raise InputError(
                    "service_backend_options needs service_backend='process' or 'ray'."
                )
            return super().__call__(*args, **kwargs)
        # For users of torchrl.record.
        for theirs, ours in (("context", "mp_context"), ("actor_options", "ray_actor_options")):
            if theirs in options:
                options[ours] = options.pop(theirs)
        service: Any = ProcessLogger if backend == "process" else RayLogger
        service_options = service.__init__.__kwdefaults__ or {}
        for option in options:
            one_of("A service option", option, service_options)
        # An argument that both the logger and the service take is the logger's.
        shared = service_options.keys() & kwargs.keys() & own_arguments(cls)
        logger_kwargs = {name: kwargs.pop(name) for name in shared}
        return service(functools.partial(cls, **logger_kwargs), *args, **options, **kwargs)

    def __instancecheck__(cls, instance: object) -> bool:
        """A service's owner counts as an instance of the logger class that it runs."""
        hosted = getattr(instance, "__dict__", {}).get("_hosted_class")
        return super().__instancecheck__(instance) or (
            hosted is not None and issubclass(hosted, cls)
        )


class Logger(AnyLogger, metaclass=ServiceSwitch):
    """The base class of the backends, each of which logs one run.

    To add a backend, implement ``write_scalars`` and any other ``write_*``.

    Every value is kept in ``run_dir`` before a hook is given it.
    A call without ``step`` takes the one after the highest so far under its name.

    Args:
        exp_name: the run's name.
        log_dir: the folder that holds the run's folder.
        video_fps: the rate of clips that don't state one. By default the env's real speed.
        x_axis: a metric whose latest value is the step of the others.
        additional_x_axes: more such metrics. ``Loss`` is logged against ``Itr`` as ``Loss/Itr``.
        if_exists: what to do if the run exists. By default it is resumed, unless it holds another
            experiment. ``"resume"`` does so whatever has changed, ``"new"`` takes a numbered
            folder, and ``"error"`` refuses.
        all_ranks: in a distributed job, give every rank a run. By default the ranks above 0 write
            only what their recorders give them.
        quiet: don't print where the run is. The variable ``RECORDKIT_QUIET`` does the same.
        close_on_sigterm: False leaves SIGTERM alone. By default every file is finished first.
    """

    service_backend = "direct"
    _keeps_raw_video = False
    # Whether a copy in another process can write too. Few SDKs allow that.
    _is_portable = False
    # Whether the logger takes a numbered folder while another exclusive one has the run open.
    _is_exclusive = False
    # The logger's lease on the run, and whether it has begun to write under that lease.
    _writer: Writer | None = None
    _has_begun = False

    def __init__(
        self,
        exp_name: str,
        log_dir: str | os.PathLike[str] | None = None,
        *,
        video_fps: float | None = None,
        x_axis: str | None = None,
        additional_x_axes: Sequence[str] | None = None,
        if_exists: IfExists = None,
        all_ranks: bool = False,
        quiet: bool = False,
    ) -> None:
        super().__init__()
        if video_fps is not None or not hasattr(self, "video_fps"):
            self.video_fps = None if video_fps is None else checked_fps("video_fps", video_fps)
        self._axes = Axes(x_axis, additional_x_axes)
        self._lock, self._inbox = threading.RLock(), Inbox()
        self._is_copy, self._may_restart = False, not is_reopening()
        self._is_told_to_resume, self._made_at = if_exists == "resume", time.time()
        is_follower = rank() > 0 and not all_ranks
        self._is_muted = is_follower and not self._made_for_recorders()
        if rank() > 0 and all_ranks:
            exp_name = f"{exp_name}_rank{rank()}"
        self.log_dir = os.fspath("logs" if log_dir is None else log_dir)
        root = Path(self.log_dir).expanduser().absolute()
        self._entry = Entry(is_exclusive=self._is_exclusive, is_muted=is_follower)
        self.exp_name, writer, self._is_resumed = choose_run(root, exp_name, if_exists, self._entry)
        self.run_dir, self._entry = writer.run, writer.entry
        self._open_folder()
        self._set_writer(writer)
        self._run_state = read_json(self.run_dir / STATE)
        self._default_steps.load(self._run_state.get("steps", {}))
        _loggers[self._token] = self
        is_restart = status.next_start(self.run_dir)[1] and self._may_restart
        may_be_refused = if_exists is None and self._is_resumed
        try:
            # A logger that may be refused begins at its first value, so a refusal leaves no trace.
            # So does the logger of an env, which TorchRL may have built only to read its specs.
            if not (may_be_refused or self._made_for_recorders()):
                self._begin()
            if self._is_muted:
                self.experiment = NullRun()
            elif (experiment := self._create_experiment()) is not None:
                self.experiment = experiment
        except BaseException:
            self._leave("failed")
            raise
        lifecycle.register(self, lifecycle.Stage.LOGGER)
        self._has_greeted = not (quiet or is_follower or os.environ.get("RECORDKIT_QUIET"))
        # What this logger's recorders have printed after the greeting, so that none repeats it.
        self._printed: set[str] = set()
        if self._has_greeted:
            verb = "Resuming the run in" if is_restart else "Logging to"
            print(f"{verb} {self.run_dir}. To view it: {self.view_command()}", file=sys.stderr)
        self._inbox.deliver()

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
        """Pass on a histogram that the run folder has already. By default, do nothing.

        Args:
            name: the histogram's name.
            histogram: its ``counts`` and ``edges``.
            step: the step that it is logged at.
        """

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

    def flush_backend(self) -> None:
        """Write out whatever the backend buffers."""
        getattr(self.__dict__.get("experiment"), "flush", lambda: None)()

    def close_backend(self) -> None:
        """End the SDK's run."""
        experiment = self.__dict__.get("experiment")
        getattr(experiment, "finish", getattr(experiment, "close", lambda: None))()

    # Taking records.

    def _submit(self, record: records.Record) -> Path | None:
        if self._is_closed or self._is_muted or not self._has_begun:
            with self._lock:
                self._check_writable()
                if self._is_muted:
                    return None
                if not isinstance(record, records.Hparams):  # Hyperparameters may yet be refused.
                    self._begin()
        path = _HANDLERS[type(record)](self, record)
        if self._inbox.has_pending:
            self._inbox.deliver()
        return path

    def _take_scalar(self, record: records.Scalar) -> None:
        name, value, step, options = record
        if options:
            _refuse_unknown(options)
        if self._axes.is_used:
            self._log_scalars({name: value}, step)
            return
        with self._lock:
            points = [(name, float(value), self._default_steps.take("scalars", name, step))]
            self._folder.add_points(points)
            self._forward(self.write_scalars, points)

    def _take_metrics(self, record: records.Metrics) -> None:
        flat, step, options = record
        if options:
            _refuse_unknown(options)
        scalars: Any = flat
        if not _NUMBERS.issuperset(map(type, flat.values())):
            scalars = {name: flat[name] for name in flat if not isinstance(flat[name], Histogram)}
        if self._is_written_for_torchrl:
            for name, value in scalars.items():
                self.log_scalar(name, value, step=step)
        elif scalars:
            self._log_scalars(scalars, step)
        if len(scalars) < len(flat):
            for name, metric in flat.items():
                if isinstance(metric, Histogram):
                    self.log_histogram(name, metric, step=step)

    @property
    def _is_written_for_torchrl(self) -> bool:
        """Whether a subclass implements ``log_scalar``, as for TorchRL, and not our hook."""
        return type(self).write_scalars is Logger.write_scalars

    def _log_scalars(self, scalars: dict[str, float], step: int | None) -> None:
        with self._lock:
            extra: list[Point] = []
            if self._axes.is_used:
                step, extra = self._axes.place(scalars, step)
            points = self._default_steps.points(scalars, step) + extra
            self._folder.add_points(points)
            self._forward(self.write_scalars, points)

    def _take_series(self, record: records.Series) -> None:
        if self._axes.is_used or self._is_written_for_torchrl:
            for row in record.rows():
                self._take_metrics(row)
            return
        with self._lock:
            for name in record.values:
                self._default_steps.take("scalars", name, max(record.steps))
            self._folder.add_series(*record)
            self._forward(self._send_series, record)

    def _send_series(self, series: records.Series) -> None:
        points = [
            (name, float(column[row]), step)
            for row, step in enumerate(series.steps)
            for name, column in series.values.items()
        ]
        self.write_scalars(points)

    def _take_distribution(self, record: records.Distribution) -> None:
        _refuse_unknown(record.options)
        with self._lock:
            step = self._step_of("histograms", record.name, record.step)
            self._folder.add_histogram(record.name, record.histogram, step)
            self._forward(self.write_histogram, record.name, record.histogram, step)

    def _take_video(self, record: records.Video) -> Path:
        clip = record.footage.clip(self._video_intake(), record.options)
        with self._lock:
            step = self._step_of("videos", record.name, record.step)
            return self._store_clip(record.name, clip, step)

    def _store_clip(self, name: str, clip: Clip, step: int) -> Path:
        info = clip.info | {"fps": clip.fps}
        may_link = not isinstance(clip, UsersClip)
        path = self._folder.store("videos", name, step, clip.path, may_link=may_link, info=info)
        self._forward(self.write_file, "videos", name, path, step)
        return path

    def _take_image(self, record: records.Image) -> Path:
        from PIL import Image

        picture = Image.fromarray(np.ascontiguousarray(record.pixels))
        return self._log_file("images", record.name, record.step, ".png", picture.save)

    def _take_array(self, record: records.WholeArray) -> Path:
        name, array, step = record
        return self._log_file("arrays", name, step, ".npy", lambda path: np.save(path, array))

    def _log_file(
        self, kind: str, name: str, step: int | None, suffix: str, save: Callable[[Path], object]
    ) -> Path:
        with self._lock:
            step = self._step_of(kind, name, step)
            with scratch_file(self.run_dir, name, suffix) as scratch:
                save(scratch)
                path = self._folder.store(kind, name, step, scratch)
            self._forward(self.write_file, kind, name, path, step)
        return path

    def _take_text(self, record: records.Text) -> None:
        _refuse_unknown(record.options)
        with self._lock:
            step = self._store_text(record.name, record.text, record.step)
            self._forward(self.write_text, record.name, record.text, step)

    def _store_text(self, name: str, text: str, step: int | None) -> int:
        step = self._step_of("texts", name, step)
        with scratch_file(self.run_dir, name, ".txt") as scratch:
            scratch.write_bytes(text.encode(errors="backslashreplace"))
            self._folder.store("texts", name, step, scratch)
        return step

    def _take_hparams(self, record: records.Hparams) -> None:
        as_json = json.loads(json.dumps(record.values))
        with self._lock:
            self._admit(Claim(as_facts(as_json), is_resume=self._is_copy), is_final=True)
            merged = values.merged(read_json(self.run_dir / HPARAMS), as_json)
            write_json(self.run_dir / HPARAMS, merged)
            lines = (f"{key}: {value}" for key, value in sorted(record.values.items()))
            self._store_text("hparams", "\n".join(lines), None)
            self._forward(self.write_hparams, merged)

    def _take_upload(self, record: records.Upload) -> None:
        folder = recording_folder(self.run_dir, record.name)
        if not folder.is_dir():
            raise InputError(
                f"Nothing has been recorded under the tag {record.name!r}: no {folder}."
            )
        with self._lock:
            self._forward(self.write_recording, record.name, folder)

    @contextmanager
    def _skipping_in_folder(self, names: Collection[str]) -> Iterator[None]:
        """Within this block, pass these scalars and histograms to the backend only.

        Another logger that shares the run folder has just written them there.
        """
        if not names:  # Another thread may be in such a block, whose names must stay.
            yield
            return
        with self._lock:
            self._folder.written_already = names
            try:
                yield
            finally:
                self._folder.written_already = ()

    def _forward(self, hook: Callable[..., object], *args: object) -> None:
        """Call a ``write_*`` hook, with what the run folder has already."""
        hook(*args)

    def _step_of(self, kind: str, name: str, step: int | None) -> int:
        return self._default_steps.take(kind, name, self._axes.place({}, step)[0])

    def _video_intake(self) -> VideoIntake:
        if self._is_copy:
            self._check_writable()
        return VideoIntake(self.run_dir / "videos", self._keeps_raw_video, self.video_fps)

    # The logger's part in the run.

    def _open_folder(self) -> None:
        self._folder = RunFolder(self.run_dir)
        self._default_steps = Steps(self._folder.next_steps, self._first_step, self._inbox)

    def _first_step(self, kind: str, name: str) -> int:
        """The step after a name's last row. A killed run, or TorchRL's, has not saved it."""
        last = self._folder.last_step(kind, name) if self._is_resumed or self._is_copy else None
        return 0 if last is None else last + 1

    def _check_writable(self) -> None:
        self._check_open()
        if self._is_copy and not self._is_portable:
            raise ClosedError(
                f"{self!r} belongs to another process. Create it with "
                'service_backend="process", and give the workers logger.client().'
            )

    def _set_writer(self, writer: Writer | None) -> None:
        self._writer = self._folder.writer = self._default_steps.writer = writer
        self._has_begun = False

    def _begin(self) -> Writer:
        """Join the run's writers, for the first time or after leaving, and return the lease."""
        with self._lock:
            if (writer := self._writer) is None:
                role = "copy" if self._is_copy else self._entry.role
                writer = Writer(self.run_dir, replace(self._entry, id=Entry().id, role=role))
                self._set_writer(writer)
            if not self._has_begun:
                status.begin(writer, self._may_restart)
                self._has_begun, self._may_restart = True, False
            return writer

    def _admit(self, claim: Claim, is_final: bool) -> None:
        """Raise if the run holds another experiment. A final claim is also added to the run."""
        with self._lock:
            self._is_told_to_resume |= claim.is_resume and claim.tag is not None
            claim = claim._replace(is_resume=claim.is_resume or self._is_told_to_resume)
            experiment = Experiment(self.run_dir, self._token, self._made_at)
            experiment.check(claim, status.next_start(self.run_dir)[0])
            if is_final:
                experiment.note(claim, self._begin().entry.start or 0)

    def _leave(self, outcome: Outcome) -> None:
        if (writer := self._writer) is not None:
            # Copies in other processes may have begun a start, which needs this logger as owner.
            if self._may_restart and not self._is_copy and status.is_orphaned(self.run_dir):
                self._may_restart = False
                self._begin()
            self._set_writer(None)
            status.leave(writer, outcome)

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

    def _finish(self, timeout: float | None) -> None:
        close_backend = [] if self._is_muted or self._is_copy else [self.close_backend]
        with self._lock:
            leave = functools.partial(self._leave, self._outcome or "finished")
            run_all([*close_backend, leave, self._inbox.deliver])

    def _save_state(self) -> None:
        self._default_steps.publish_highest()
        if self._has_begun and not self._is_copy and self.run_dir.exists():
            self._remember()

    def _remember(self, **entries: object) -> None:
        """Save the default steps in ``run.json``, with entries such as the SDK's id."""

        def changes(state: dict[str, Any]) -> dict[str, Any]:
            steps = dict(state.get("steps", {}))
            for name, step in self._default_steps.save().items():
                steps[name] = max(step, steps.get(name, step))
            return entries | {"steps": steps}

        self._run_state = self._run_state | entries
        self.run_dir.mkdir(parents=True, exist_ok=True)
        update_state(self.run_dir, changes)

    def state_dict(self) -> dict[str, Any]:
        """The run's identity and step counters, for a checkpoint. It holds no logged values."""
        self.flush()
        with self._lock:
            local = copy.deepcopy(self._checkpoint_state()) | {"steps": self._default_steps.save()}
        root = str(Path(self.log_dir).expanduser().absolute())
        return {"exp_name": self.exp_name, "log_dir": root, "local": local}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from the step counters in a checkpoint's ``state_dict``. No counter goes back.

        From then on the run is resumed whatever has changed, as with ``if_exists="resume"``.
        """
        local = dict(state_dict.get("local", {}))
        with self._lock:
            self._default_steps.load(local.pop("steps", {}))
            self._load_checkpoint_state(local)
            self._is_told_to_resume = True

    def _checkpoint_state(self) -> dict[str, Any]:
        return {}

    def _load_checkpoint_state(self, state_dict: Mapping[str, Any]) -> None: ...

    def _run_dir(self) -> RunDir:
        return RunDir(self.run_dir, self._admit)

    def _after_fork(self) -> None:
        self._lock, self._is_copy = threading.RLock(), True
        self._set_writer(None)

    def __reduce__(self) -> tuple[object, ...]:
        # The copy may be for a RayCollector's worker, which TorchRL kills with no clean-up.
        ray_collector.guard()
        kept = ["exp_name", "log_dir", "run_dir", "video_fps", "_token", "_is_closed", "_is_muted"]
        kept += ["_entry", "_may_restart", "_is_told_to_resume", "_made_at"]
        per_process = ["_lock", "_inbox", "_folder", "_default_steps", "_writer", "_has_begun"]
        per_process += ["experiment"]
        state = {
            key: value
            for key, value in self.__dict__.items()
            if key in kept or (self._is_portable and key not in per_process)
        }
        return _revive, (type(self), state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.exp_name!r}, log_dir={self.log_dir!r})"


_HANDLERS: dict[type, Callable[[Logger, Any], Path | None]] = {
    records.Scalar: Logger._take_scalar,
    records.Metrics: Logger._take_metrics,
    records.Series: Logger._take_series,
    records.Distribution: Logger._take_distribution,
    records.Video: Logger._take_video,
    records.Image: Logger._take_image,
    records.WholeArray: Logger._take_array,
    records.Text: Logger._take_text,
    records.Hparams: Logger._take_hparams,
    records.Upload: Logger._take_upload,
}


def _refuse_unknown(options: Options) -> None:
    if unknown := options.keys() - IGNORED_OPTIONS:
        raise TypeError(f"Unknown argument(s): {', '.join(sorted(unknown))}.")


def take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Pop the keyword arguments of ``Logger``, leaving those that are meant for an SDK."""
    return {
        name: kwargs.pop(name) for name in Logger.__init__.__kwdefaults__ or () if name in kwargs
    }


def _revive(cls: type[Logger], state: dict[str, Any]) -> Logger:
    """Unpickle a logger. A process has one object for each logger, however often it is sent."""
    logger = _loggers.get(state["_token"])
    if logger is None:
        logger = _loggers[state["_token"]] = object.__new__(cls)
        logger.__dict__.update(state, _lock=threading.RLock(), _inbox=Inbox(), _is_copy=True)
        logger._open_folder()
        lifecycle.register(logger, lifecycle.Stage.LOGGER)
    return logger
