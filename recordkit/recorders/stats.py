"""Logs the return and length of finished episodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from recordkit._util.dtypes import Array, Key, as_keys, key_name
from recordkit.errors import InputError, whole_number
from recordkit.loggers.access import as_client
from recordkit.pipeline.events import End, Event, Span
from recordkit.pipeline.rows import Row
from recordkit.pipeline.selection import Selection
from recordkit.pipeline.session import Sink
from recordkit.pipeline.source import Moment
from recordkit.recorders.base import Recorder
from recordkit.store.format import CUT

# With more sub-envs than this, one point per episode would swamp any logger.
_MANY_ENVS = 64


@dataclass(frozen=True)
class StatsOptions:
    tag: str
    reward_keys: tuple[Key, ...]
    window: int | None


def stats_recorder(
    logger: Any,
    tag: str,
    selection: Selection,
    reward_keys: Sequence[Any] | None,
    window: int | None,
) -> Callable[[], StatsRecorder]:
    if not (isinstance(tag, str) and tag):
        raise InputError(f"tag must be a non-empty string that prefixes the names, got {tag!r}.")
    window = None if window is None else whole_number("window", window)
    options = StatsOptions(tag, as_keys(reward_keys), window)
    return functools.partial(StatsRecorder, selection, as_client(logger, "log_scalar"), options)


class StatsSink(Sink):
    def __init__(self, recorder: StatsRecorder) -> None:
        count = recorder.lanes.count
        self._logger = recorder.logger
        self._tag = recorder.options.tag
        self._window = recorder.options.window or (count if count > _MANY_ENVS else 1)
        self._reward_keys = recorder.source.reward_keys
        self._sources = dict(zip(recorder.summed_keys, recorder.options.reward_keys, strict=True))
        # The default step counts frames, and a span's own steps come on top of its first.
        self._frames_per_step = (
            0 if callable(recorder.selection.global_step) else recorder.lanes.total
        )
        self._step = 0
        self._pending: list[dict[str, Array]] = []
        self._pending_count = 0

    def take(self, found: list[Event]) -> None:
        for event in found:
            if isinstance(event, Span):
                self._step = event.global_steps[-1] + self._frames_per_step
            elif isinstance(event, End):
                self._add(event)

    def _add(self, end: End) -> None:
        # An episode that was joined late, or that merely stopped being watched, has no true return.
        counted = end.starts["whole"] & ((end.endings != CUT) | end.by_reset)
        if not counted.any():
            return
        series = {"return": end.totals, "length": end.lengths}
        for key, sums in end.sums.items():
            sums = sums.reshape(len(sums), -1)
            if key in self._sources:
                series[f"reward/{key_name(self._sources[key])}"] = sums.sum(1)
            if key in self._reward_keys and (sums.shape[1] > 1 or len(self._reward_keys) > 1):
                group = key_name(key[1:-1] or key[1:])
                series |= {f"return/{group}/{i}": sums[:, i] for i in range(sums.shape[1])}
        self._pending.append({name: values[counted] for name, values in series.items()})
        self._pending_count += int(counted.sum())
        if self._pending_count >= self._window:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._pending_count = self._pending, [], 0
        series = {
            f"{self._tag}/{name}": np.concatenate([part[name] for part in pending if name in part])
            for name in (pending[-1] if pending else ())
        }
        if self._window == 1:
            for values in zip(*(each.tolist() for each in series.values()), strict=True):
                self._log(dict(zip(series, values, strict=True)))
        elif series:
            spreads: dict[str, Any] = {"": np.mean, "_min": np.min, "_max": np.max, "_std": np.std}
            with np.errstate(all="ignore"):
                metrics = {
                    n + s: float(f(v)) for n, v in series.items() for s, f in spreads.items()
                }
            self._log(metrics | {f"{self._tag}/episodes": len(series[f"{self._tag}/return"])})

    def _log(self, metrics: dict[str, float]) -> None:
        if hasattr(self._logger, "log_metrics"):
            self._logger.log_metrics(metrics, step=self._step)
        else:
            for name, value in metrics.items():
                self._logger.log_scalar(name, value, step=self._step)

    def close(self) -> None:
        self.flush()


class StatsRecorder(Recorder[StatsSink]):
    advice = "The logger is what slows it: pass a larger window=."

    def __init__(self, selection: Selection, logger: Any, options: StatsOptions) -> None:
        super().__init__(selection, logger)
        self.options = options
        self.summed_keys = tuple(k if k[0] == "next" else ("next", *k) for k in options.reward_keys)
        self._has_checked_names = False

    def _make_sink(self) -> StatsSink:
        return StatsSink(self)

    def _begin_row(self, moment: Moment, mask: torch.Tensor | None) -> Row:
        return {}

    def _step_row(self, moment: Moment) -> Row:
        row = self._flags(moment, self.summed_keys)
        if not self._has_checked_names:
            self._has_checked_names = True
            for key in set(self.summed_keys) - set(row):
                present = ", ".join(key_name(k[1:]) for k in moment.leaves() if k[0] == "next")
                self.inbox.warn_once(
                    str(key),
                    f"reward_keys names {key_name(key[1:])!r}, which the first step doesn't have. "
                    f"The keys present are: {present}. For a GymEnv's info, call "
                    "auto_register_info_dict() on it.",
                )
        return row

    def dump(self) -> None:
        """Log every episode that has finished, even if the window is not full."""
        with self.exclusive():
            if self._session is not None:
                self._session.catch_up(self._session.sink.flush)
        self.inbox.deliver()
