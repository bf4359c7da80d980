"""Pulls ``stats()`` from collectors, replay buffers and recorders, and logs them with rates."""

from __future__ import annotations

import math
import numbers
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, Self

from recordkit._base import lifecycle
from recordkit._base.values import flatten, is_tensor, to_host
from recordkit._base.worker import Inbox, run_all
from recordkit.errors import InputError, one_of, warn
from recordkit.loggers.foreign import LoggerLike, as_client
from recordkit.schedules import Every

_RATE_NAMES = {"write_count": "writes", "sample_calls": "samples"}
_COUNTERS = (
    "frames",
    "batches",
    "write_count",
    "worker_frames",
    "sample_calls",
    "samples_returned",
)
_JOIN_SECONDS = 10.0


@dataclass
class _Watch:
    """One watched object: how to read and when to log it, and what was last seen."""

    name: str
    read: Callable[[], Mapping[str, object]]
    schedule: Every | None
    step_key: str | None
    rate_keys: Sequence[str]
    logs_on_start: bool
    logs_on_close: bool
    next_poll: float = 0.0
    last_counter: float | None = None
    # The stats, and the time, from which rates are measured.
    baseline: tuple[dict[str, float], float] | None = None
    logged: dict[str, float] | None = None
    has_warned: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class LoggerMonitor:
    """A thread that polls the ``stats()`` of collectors, buffers and recorders, and logs them.

    It adds nothing to their hot paths. Use it in a ``with`` block, or call ``start`` and ``stop``.

    Args:
        logger: where the values go.
        poll_interval: seconds between polls. A shorter ``Every.seconds`` is honoured.
        background: if false, nothing is polled until you call ``step()``.
        on_error: ``"warn"`` once per failing watch, ``"ignore"``, or ``"raise"``. An error in the
            background is raised by the next ``step()`` or ``stop()``.
    """

    def __init__(
        self,
        logger: LoggerLike,
        *,
        poll_interval: float = 1.0,
        background: bool = True,
        on_error: Literal["warn", "raise", "ignore"] = "warn",
    ) -> None:
        one_of("on_error", on_error, ("warn", "raise", "ignore"))
        if not poll_interval > 0:
            raise InputError(f"poll_interval must be positive, got {poll_interval!r}.")
        self._logger = as_client(logger, "log_metrics")
        self._poll_interval, self._background, self._on_error = poll_interval, background, on_error
        self._watches: dict[str, _Watch] = {}
        self._inbox = Inbox()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    def watch(
        self,
        target: object,
        *,
        name: str | None = None,
        schedule: Every | None = None,
        step: str | None = None,
        stats_fn: Callable[..., Mapping[str, object]] | None = None,
        stats_kwargs: Mapping[str, object] | None = None,
        rate_keys: tuple[str, ...] | None = None,
        log_on_start: bool = True,
        log_on_close: bool = True,
    ) -> str:
        """Log the finite numbers in ``target.stats()`` as ``<name>/<stat>``, and return the name.

        Args:
            target: what to poll.
            name: the prefix of the logged names. By default the target's class, in lower case.
            schedule: ``Every.seconds`` or ``Every.counter``. By default, at every poll.
            step: the stat to use as the step. By default the schedule's counter.
            stats_fn: a function to call in place of ``target.stats``.
            stats_kwargs: keyword arguments for that call.
            rate_keys: the counters to log per second. By default TorchRL's usual ones.
            log_on_start: log at the first poll, whatever the schedule says.
            log_on_close: log once more when the monitor stops.
        """
        read = stats_fn or getattr(target, "stats", None)
        if not callable(read):
            raise TypeError(f"{type(target).__name__} has no stats() method. Pass stats_fn=.")
        if schedule is not None and getattr(schedule, "kind", None) not in ("seconds", "counter"):
            raise InputError(
                f"schedule must be Every.seconds(n) or Every.counter(name, n), got {schedule!r}."
            )
        if name in self._watches:
            raise InputError(f"Something is already watched as {name!r}. Choose another name.")
        if name is None:
            base = type(target).__name__.lower()
            names = [base, *(f"{base}_{count + 1}" for count in range(len(self._watches)))]
            name = next(candidate for candidate in names if candidate not in self._watches)
        self._watches[name] = _Watch(
            name,
            partial(read, **stats_kwargs or {}),
            schedule,
            step or (schedule.key if schedule else None),
            _COUNTERS if rate_keys is None else rate_keys,
            log_on_start,
            log_on_close,
        )
        self._wake.set()
        return name

    def unwatch(self, name: str) -> None:
        """Stop polling what is watched as ``name``."""
        if self._watches.pop(name, None) is None:
            raise KeyError(f"Nothing is watched as {name!r}. The names are: {list(self._watches)}.")

    def step(self) -> dict[str, dict[str, float]]:
        """Poll every target now, and return the values that were logged, by its name."""
        polled = {watch.name: self._poll(watch) for watch in list(self._watches.values())}
        self._inbox.deliver()
        return {name: metrics for name, metrics in polled.items() if metrics is not None}

    def start(self) -> Self:
        """Start polling, unless ``background`` is false, and return the monitor."""
        self._is_stopped = False
        lifecycle.register(self, lifecycle.Stage.RECORDER)
        self._logger._attach(self)
        if self._background and self._thread is None:
            self._thread = threading.Thread(target=self._run, name="recordkit-monitor", daemon=True)
            self._thread.start()
        return self

    def stop(self, *, log_final: bool | None = None) -> None:
        """Stop polling, and log once more whatever has changed.

        ``log_final``, if given, overrides the ``log_on_close`` of every watch.
        """
        if self._is_stopped:
            return
        self._is_stopped = True
        lifecycle.unregister(self)
        thread, self._thread = self._thread, None
        self._wake.set()
        if thread is not None:
            thread.join(_JOIN_SECONDS)
            if thread.is_alive():
                warn("A stats() call is hanging, so the monitor's final values were not logged.")
                return
        final_polls = [
            partial(self._poll, watch, is_final=True)
            for watch in list(self._watches.values())
            if (watch.logs_on_close if log_final is None else log_final)
        ]
        run_all([*final_polls, self._inbox.deliver])

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def close(self) -> None:
        """The same as ``stop()``."""
        self.stop()

    _at_exit = close

    def _after_fork(self) -> None:
        self._thread, self._is_stopped = None, True

    def _run(self) -> None:
        while self._thread is threading.current_thread():
            self._wake.clear()
            for watch in list(self._watches.values()):
                if time.monotonic() >= watch.next_poll:
                    try:
                        self._poll(watch)
                    except Exception as error:
                        self._inbox.fail(error)
            next_polls = [watch.next_poll for watch in list(self._watches.values())]
            soonest = min(next_polls, default=math.inf)
            if not self._is_stopped:
                self._wake.wait(min(soonest - time.monotonic(), self._poll_interval))

    def _poll(self, watch: _Watch, *, is_final: bool = False) -> dict[str, float] | None:
        with watch.lock:
            watch.next_poll = time.monotonic() + self._poll_interval
            try:
                metrics = self._log_if_due(watch, is_final)
            except Exception as error:
                if self._on_error == "raise":
                    raise
                if isinstance(error, InputError):  # A mistake in the set-up will never heal.
                    self._inbox.fail(error)
                if self._on_error == "warn" and not watch.has_warned:
                    warn(f"The monitor could not poll or log {watch.name!r}: {error!r}")
                watch.has_warned = True
                return None
            watch.has_warned = False
            if watch.schedule and watch.schedule.kind == "seconds" and watch.baseline:
                watch.next_poll = watch.baseline[1] + watch.schedule.interval
            return metrics

    def _log_if_due(self, watch: _Watch, is_final: bool) -> dict[str, float] | None:
        stats, now = _numbers(watch.read()), time.monotonic()
        for key in (watch.step_key, watch.schedule and watch.schedule.key):
            if key is not None and key not in stats:
                raise InputError(
                    f"{watch.name!r} has no stat called {key!r}. It has: "
                    f"{', '.join(sorted(stats))}."
                )
        is_due = self._is_due(watch, stats, now)
        if is_final and watch.logged is not None:
            # Just after a poll there is nothing new: that would repeat a step, with a rate of 0.
            keys = [watch.step_key] if watch.step_key else list(stats)
            is_due = any(stats[key] != watch.logged.get(key) for key in keys)
        elif is_final:
            is_due = True
        before, since = watch.baseline = watch.baseline or (stats, now)
        if not is_due:
            return None
        metrics = dict(stats)
        for key in watch.rate_keys:
            gain = stats.get(key, math.nan) - before.get(key, math.nan)
            if now > since and (gain > 0 or (gain == 0 and not is_final)):
                metrics[f"{_RATE_NAMES.get(key, key)}_per_second"] = gain / (now - since)
        metrics = {f"{watch.name}/{key}": value for key, value in metrics.items()}
        step = int(stats[watch.step_key]) if watch.step_key else None
        self._logger.log_metrics(metrics, step=step)
        watch.baseline, watch.logged = (stats, now), stats
        return metrics

    def _is_due(self, watch: _Watch, stats: dict[str, float], now: float) -> bool:
        schedule, last = watch.schedule, watch.last_counter
        if schedule is not None and schedule.key is not None:
            watch.last_counter = stats[schedule.key]
        if watch.baseline is None:
            return watch.logs_on_start
        if schedule is None:
            return True
        if last is None or watch.last_counter is None:
            return now - watch.baseline[1] >= schedule.interval
        if watch.last_counter < last:  # The counter was reset.
            watch.baseline = (stats, now)
        return watch.last_counter // schedule.interval > last // schedule.interval


def _numbers(stats: Mapping[str, object]) -> dict[str, float]:
    finite = {}
    for name, value in to_host(flatten(stats, "/")).items():
        if (value.numel() if is_tensor(value) else getattr(value, "size", 0)) == 1:
            value = value.item()
        if isinstance(value, numbers.Real) and math.isfinite(value):
            finite[name] = float(value)
    return finite
