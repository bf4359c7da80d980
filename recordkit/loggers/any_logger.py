"""The base class of every logger. Each logging call is checked and converted here, once."""

from __future__ import annotations

import functools
import itertools
import sys
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, Self

from recordkit._base import lifecycle, values
from recordkit._base.lifecycle import Outcome
from recordkit._base.worker import Inbox, Job, Worker, run_all
from recordkit._secrets import without_secrets
from recordkit.errors import ClosedError, InputError, warn
from recordkit.loggers import records
from recordkit.loggers.media import Footage, VideoIntake, as_image
from recordkit.loggers.records import as_metrics
from recordkit.loggers.run_dir import RunDir
from recordkit.runs.histogram import Histogram

# An exception that was being handled when a logger was made is no failure of that logger's run.
# The exception lists such loggers' tokens in this attribute. A logger cannot note the exception
# instead: a reference would keep its frames' tensors alive, and its id may go to a later exception.
_MADE_WHILE_HANDLED = "_recordkit_loggers"


class Feeder(Protocol):
    """Something that logs to a logger, such as a recorder. One that buffers also has ``commit``."""

    def close(self) -> None: ...


# What feeds each logger, by the logger's token. Feeders close first, so that they lose nothing.
_feeders: dict[str, weakref.WeakSet[Feeder]] = defaultdict(weakref.WeakSet)


def feeders_of(*tokens: str) -> list[Feeder]:
    feeders = (feeder for token in tokens for feeder in _feeders.get(token, ()))
    return list(dict.fromkeys(feeders))


class AnyLogger:
    """The type of every logger: a backend, a ``MultiLogger``, a prefixed view, or a client.

    To add a backend, subclass ``Logger``.
    """

    # True on the ranks of a distributed job that leave the user's own calls to rank 0.
    _is_muted = False
    # The metrics that have been None, each of which gets one warning.
    _warned_of_none: frozenset[str] = frozenset()
    _is_closed = False
    # How the run has ended. It is set when the logger begins to close.
    _outcome: Outcome | None = None

    def __init__(self) -> None:
        self._token = uuid.uuid4().hex
        if (error := sys.exception()) is not None:
            vars(error).setdefault(_MADE_WHILE_HANDLED, []).append(self._token)

    def _submit(self, record: records.Record) -> Path | None:
        """Log a record, and return where its file is kept, if it has one."""
        raise NotImplementedError

    def log_scalar(
        self, name: str, value: float, step: int | None = None, **options: object
    ) -> None:
        """Log one real number.

        Args:
            name: the curve's name. ``/`` makes groups.
            value: a number, or a tensor or array of one element. It may be NaN or infinite.
            step: by default the one after the highest so far under this name.
            options: for another library's logger. Ours ignore ``commit``, ``format``,
                ``override_global_step`` and ``walltime``, and refuse any other.
        """
        if type(name) is not str or not name:
            name = values.as_name(name)
        if type(value) is not float:
            value = values.as_scalar(name, value)
        # A named tuple's own constructor costs a tenth of the whole call.
        self._submit(tuple.__new__(records.Scalar, (name, value, values.as_step(step), options)))

    def log_metrics(
        self, metrics: Any, step: int | None = None, *, keys_sep: str = "/", **options: object
    ) -> dict[str, Any]:
        """Log several values, and return them as a flat dict. If one is bad, none is logged.

        Args:
            metrics: a nested dict or a TensorDict. A vector of up to 1,024 numbers gives a curve
                for each, and a ``Histogram`` a histogram. None is left out, with one warning.
            step: by default, for each name, the one after its highest so far.
            keys_sep: what joins nested names.
            options: as for ``log_scalar``.
        """
        flat, none_names = as_metrics(metrics, keys_sep)
        self._submit(records.Metrics(flat, values.as_step(step), options))
        if none_names and (unwarned := sorted(set(none_names) - self._warned_of_none)):
            self._warned_of_none = self._warned_of_none.union(unwarned)
            warn(f"log_metrics leaves out {', '.join(map(repr, unwarned))} whenever it is None.")
        return self._as_logged(flat)

    def log_histogram(
        self, name: str, data: Any, step: int | None = None, *, bins: Any = None, **options: object
    ) -> None:
        """Log a histogram.

        Args:
            name: the histogram's name.
            data: samples, a ``scipy.stats`` or torch distribution, or a ``Histogram``.
            step: by default the one after the highest so far under this name.
            bins: a number of bins, up to 512, or their edges. A ``Histogram`` keeps its own.
            options: as for ``log_scalar``.
        """
        name, step = values.as_name(name), values.as_step(step)
        histogram = data if isinstance(data, Histogram) else Histogram(data, bins)
        self._submit(records.Distribution(name, histogram, step, options, data, bins))

    def log_video(
        self, name: str, video: Any, step: int | None = None, **options: object
    ) -> Path | None:
        """Log a clip, and return where it is kept, or None if the logger does not say.

        Args:
            name: the clip's name.
            video: a tensor or array (``[N, T, C, H, W]``, ``[T, C, H, W]`` or ``[T, H, W, C]``,
                where N becomes a grid), a file's path, an ``Episode`` or a moviepy clip.
            step: by default the one after the highest so far under this name.
            options: ``fps``, ``codec``, ``crf``, ``preset`` and ``lossless``. They don't apply to
                an MP4 file, which a logger that keeps MP4 copies as it is.
        """
        name, step = values.as_name(name), values.as_step(step)
        with Footage(name, video) as footage:
            return self._submit(records.Video(name, footage, step, options, options))

    def log_image(self, name: str, image: Any, step: int | None = None) -> Path | None:
        """Log a picture as a PNG file, and return where it is kept.

        Args:
            name: the picture's name.
            image: a tensor or array (HW, HWC or CHW), a Pillow image or a matplotlib figure.
            step: by default the one after the highest so far under this name.
        """
        name, step = values.as_name(name), values.as_step(step)
        return self._submit(records.Image(name, as_image(name, image), step))

    def log_array(self, name: str, array: Any, step: int | None = None) -> Path | None:
        """Keep an array whole, as a ``.npy`` file, and return where it is.

        Args:
            name: the array's name.
            array: a numeric tensor, array or list. bfloat16 and float8 become float32.
            step: by default the one after the highest so far under this name.
        """
        name, step = values.as_name(name), values.as_step(step)
        return self._submit(records.WholeArray(name, values.as_array(name, array), step))

    def log_str(self, name: str, value: str, step: int | None = None, **options: object) -> None:
        """Log a text.

        Args:
            name: the text's name.
            value: the text.
            step: by default the one after the highest so far under this name.
            options: as for ``log_scalar``.
        """
        if not isinstance(value, str):
            raise InputError(f"The text {name!r} must be a string, got {type(value).__name__}.")
        text = without_secrets(value)
        self._submit(records.Text(values.as_name(name), text, values.as_step(step), options))

    def log_hparams(self, cfg: Any) -> None:
        """Log hyperparameters, and merge them with those of earlier calls.

        ``cfg`` is a dict, a dataclass, an argparse Namespace or an OmegaConf config.
        """
        self._submit(records.Hparams(values.as_hparams(cfg)))

    def log_recording(self, name: str = "episodes") -> None:
        """Upload the recording whose tag is ``name`` to W&B or MLflow, as an artifact.

        On other backends it stays where it is. This process's recorders commit their steps first.
        """
        feeders = feeders_of(*self._tokens())
        run_all(feeder.commit for feeder in feeders if hasattr(feeder, "commit"))
        self._submit(records.Upload(values.as_name(name)))

    def with_prefix(self, prefix: str) -> Any:
        """A view that logs ``name`` as ``prefix/name``."""
        if prefix == "":
            return self
        if not isinstance(prefix, str) or not prefix.strip("/"):
            raise InputError(f"A prefix must be a string with more than slashes, got {prefix!r}.")
        return View(self, prefix.strip("/"))

    # Flushing and ending.

    def _sync(self, timeout: float | None) -> None:
        """Do the work of ``flush``."""
        raise NotImplementedError

    def _finish(self, timeout: float | None) -> None:
        """End the run, after the last flush. ``_outcome`` has been set."""
        raise NotImplementedError

    def _check_open(self) -> None:
        if self._is_closed:
            raise ClosedError(f"{self!r} has been shut down. Make a new logger to log more.")

    @property
    def is_alive(self) -> bool:
        """Whether the logger can still log, because it has not been shut down."""
        return not self._is_closed

    def start(self) -> Self:
        """Return the logger, which started when it was made. Raises if it has been shut down."""
        self._check_open()
        return self

    def flush(self, timeout: float | None = None) -> None:
        """Return once everything logged so far is with the backend, or raise what went wrong.

        After ``timeout`` seconds it raises ``TimeoutError``, and the flush goes on by itself.
        """
        if not self._is_closed:
            self._run_within(timeout, functools.partial(self._sync, timeout))

    def shutdown(self, timeout: float | None = None) -> None:
        """Collect what this process's recorders still hold, flush, and end the run.

        If an exception is on its way, the run is marked as failed. ``timeout`` is as for ``flush``.
        """
        self._end(timeout, self._outcome or self._outcome_now())

    def _outcome_now(self) -> Outcome:
        error = sys.exception()
        if self._token in getattr(error, _MADE_WHILE_HANDLED, ()):
            error = None
        return lifecycle.ending or lifecycle.outcome_of(error)

    def _end(self, timeout: float | None, outcome: Outcome) -> None:
        def finish() -> None:
            self._outcome = outcome
            self._finish(timeout)

        def end() -> None:
            if self._is_closed:
                return
            # Twice, because closing a recorder may put calls into a client's batch.
            closers = (feeder.close for _ in range(2) for feeder in feeders_of(self._token))
            try:
                run_all(itertools.chain(closers, (self.flush, finish)))
            finally:
                self._is_closed = True

        try:
            self._run_within(timeout, end)
        finally:
            lifecycle.unregister(self)

    def _run_within(self, timeout: float | None, job: Job) -> None:
        if timeout is None:
            job()
            return
        inbox = Inbox()
        worker = Worker("wait", inbox)
        worker.submit(job)
        try:
            worker.wait(timeout)
        except TimeoutError:
            raise self._too_slow(timeout) from None
        inbox.deliver()

    def _too_slow(self, timeout: float) -> Exception:
        return TimeoutError(f"{self!r} has not finished within {timeout:g} s.")

    def close(self, timeout: float | None = None) -> None:
        """The same as ``shutdown(timeout)``."""
        self.shutdown(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def _at_exit(self) -> None:
        self.close()

    def _after_fork(self) -> None: ...

    # What recorders need to know of a logger.

    def _full_name(self, name: str) -> str:
        """What a name or a tag is called in the run."""
        return name

    def _as_logged(self, flat: records.FlatMetrics) -> records.FlatMetrics:
        """The metrics under the names that they have in the run."""
        return flat

    def _offers(self, method: str) -> bool:
        """Whether the logger has this ``log_*`` method, which another library's may lack."""
        return True

    def _video_intake(self) -> VideoIntake | None:
        """How the logger wants its clips, or ``None`` if ``log_video`` takes tensors only."""
        raise NotImplementedError

    def _made_for_recorders(self) -> bool:
        """Whether recorders made the logger of a folder, so that no user has it."""
        return False

    def _run_dir(self) -> RunDir:
        """The folder that recorders write into."""
        raise NotImplementedError

    def _tokens(self) -> Iterable[str]:
        """The tokens that identify this logger and any that it passes records on to."""
        return (self._token,)

    def _attach(self, feeder: Feeder) -> None:
        """Have a feeder closed before this logger ends, or any that it passes records on to."""
        for token in self._tokens():
            _feeders[token].add(feeder)

    def _detach(self, feeder: Feeder) -> None:
        for token in self._tokens():
            _feeders[token].discard(feeder)
            if not _feeders[token]:
                del _feeders[token]

    def _class_names(self) -> list[str]:
        return [cls.__name__ for cls in type(self).__mro__]

    # For users of torchrl.record.
    @property
    def _logger_cls(self) -> type | None:
        """TorchRL's class of this name. Its ``isinstance`` checks look here, so ours pass them."""
        if (loggers := sys.modules.get("torchrl.record.loggers")) is None:  # It would load torch.
            return None
        for name in self._class_names():
            namesake = getattr(loggers, name, None)
            if isinstance(namesake, type) and issubclass(namesake, loggers.Logger):
                return namesake
        return getattr(loggers, "Logger", None)


def overridden_calls(logger: AnyLogger) -> set[str]:
    """The ``log_*`` methods that the logger's class has replaced with its own."""
    cls, methods = type(logger), records.METHODS.values()
    return {name for name in methods if getattr(cls, name) is not getattr(AnyLogger, name)}


class View(AnyLogger):
    """A view that passes records to a logger, with any ``prefix`` before their names.

    If the logger's class overrides a ``log_*`` method, such records go through that method.
    Whatever is not a logging call, such as ``flush`` or ``run_dir``, is the logger's own.
    """

    def __init__(self, logger: AnyLogger, prefix: str = "") -> None:
        self._logger, self.prefix = logger, prefix
        self._overridden = overridden_calls(logger)
        self._is_muted = logger._is_muted

    def _prefixed(self, name: str) -> str:
        return f"{self.prefix}/{name.lstrip('/')}" if self.prefix else name

    def _submit(self, record: records.Record) -> Path | None:
        if (named := records.renamed(record, self._prefixed) if self.prefix else record) is None:
            return None
        if records.METHODS[type(named)] in self._overridden:
            return records.call(self._logger, named)
        return self._logger._submit(named)

    def client(self, **options: object) -> View:
        client = self._logger.client(**options) if hasattr(self._logger, "client") else self._logger
        return self if client is self._logger else View(client, self.prefix)

    def start(self) -> Self:
        self._logger.start()
        return self

    def flush(self, timeout: float | None = None) -> None:
        self._logger.flush(timeout)

    def shutdown(self, timeout: float | None = None) -> None:
        if self._outcome is not None:  # A MultiLogger or a service has said how the run ended.
            self._logger._outcome = self._outcome
        self._logger.shutdown(timeout)

    @property
    def is_alive(self) -> bool:
        return self._logger.is_alive

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(self._logger, attribute)

    def _full_name(self, name: str) -> str:
        return self._logger._full_name(self._prefixed(name))

    def _as_logged(self, flat: records.FlatMetrics) -> records.FlatMetrics:
        return {self._full_name(name): value for name, value in flat.items()}

    def _video_intake(self) -> VideoIntake | None:
        return None if "log_video" in self._overridden else self._logger._video_intake()

    def _made_for_recorders(self) -> bool:
        return self._logger._made_for_recorders()

    def _run_dir(self) -> RunDir:
        return self._logger._run_dir()

    def _tokens(self) -> Iterable[str]:
        return self._logger._tokens()

    def _attach(self, feeder: Feeder) -> None:
        self._logger._attach(feeder)

    def _detach(self, feeder: Feeder) -> None:
        self._logger._detach(feeder)

    def __repr__(self) -> str:
        return repr(self._logger) + (f".with_prefix({self.prefix!r})" if self.prefix else "")
