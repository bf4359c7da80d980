"""Logs the return, length and success of finished episodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from recordkit._base.dtypes import SUCCESS_KEYS, Array, Key, as_keys, key_name
from recordkit._base.worker import Worker
from recordkit.errors import InputError, whole_number
from recordkit.loggers import records
from recordkit.store.format import CUT
from recordkit.tape.batch import Batch
from recordkit.tape.recorder import Recorder
from recordkit.tape.selection import Selection, as_info_keys
from recordkit.tape.source import Row
from recordkit.tape.tape import Sink, Tape

RATES = ("success_rate", "success_once_rate")
_RECENT_EPISODES = 100
# With more sub-envs than this, one point per episode would swamp any logger.
_MANY_ENVS = 64
_MAX_QUEUED_BYTES = 4 << 20
_BYTES_PER_POINT = 32
_CAUSE = "termination/"

Series = dict[str, Array]
Log = Callable[[dict[str, list[float]], list[int]], None]


class Successes:
    """The success rates of episodes. A step that reports no success counts as having none.

    With a ``window`` of 1, each episode gives the rates over the latest episodes.
    """

    def __init__(self, window: int) -> None:
        self._is_running_mean = window == 1
        self._is_reported = False
        # Each has a row for each of RATES: over the lanes' latest episodes, and over finished ones.
        self._carried = self._recent = np.zeros((2, 0))

    def rates(self, batch: Batch, finished: Array) -> dict[str, Array]:
        """Return the rates of the ``finished`` episodes, or none until the env reports any."""
        steps, active = batch.steps, batch.active
        outcomes = np.zeros((2, len(batch.episodes.id)))
        keys = [
            key
            for key in SUCCESS_KEYS
            if (value := steps.values.get(key)) is not None
            if value.size == active.size and value.dtype.kind in "biuf"
        ]
        self._is_reported |= bool(keys)
        if self._is_reported:
            is_success = np.zeros(active.shape, bool)
            for key in reversed(keys):
                value = steps.values[key].reshape(active.shape)
                is_true = (value != 0) & (value == value)  # NaN is no success.
                is_success = np.where(steps.present.get(key, True), is_true, is_success)
            outcomes[:, : self._carried.shape[1]] = self._carried
            outcomes[0, batch.episode[active]] = is_success[active]  # The last of an episode wins.
            outcomes[1, batch.episode[active & is_success]] = 1
            self._carried = outcomes[:, batch.latest_episodes()]
        rates = outcomes[:, finished]
        if self._is_running_mean:
            recent = np.append(self._recent, rates, 1)
            self._recent = recent[:, -_RECENT_EPISODES:]
            if self._is_reported:
                stops = np.arange(recent.shape[1] - len(finished), recent.shape[1]) + 1
                starts = np.maximum(stops - _RECENT_EPISODES, 0)
                sums = np.append(np.zeros((2, 1)), recent.cumsum(1), 1)
                rates = (sums[:, stops] - sums[:, starts]) / (stops - starts)
        return dict(zip(RATES, rates, strict=True)) if self._is_reported else {}


@dataclass(frozen=True)
class StatsOptions:
    """``EpisodeStats``'s own options, which check themselves."""

    tag: str
    reward_keys: object = None
    window: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.tag, str) and self.tag):
            raise InputError(
                f"tag must be a non-empty string that prefixes the names, got {self.tag!r}."
            )
        if self.window is not None:
            whole_number("window", self.window)
        as_keys(self.reward_keys)


class _Curves:
    """The curves under one prefix, with a point for each episode or for each window of them."""

    def __init__(self, prefix: str, window: int, log: Log) -> None:
        self._prefix = prefix
        self._window = window
        self._log = log
        # The episodes that don't fill a window yet.
        self._pending: Series = {}

    def add(self, series: Series, position: Array, steps: Array) -> None:
        """Add finished episodes. ``position`` is where each ended, as an index into ``steps``."""
        if self._window == 1:
            self._send(series, steps[position])
            return
        if self._pending:  # An env may report a success only when it has one.
            none = np.zeros(len(self._pending["return"]))
            self._pending = {name: none for name in RATES if name in series} | self._pending
        if self._pending.keys() != series.keys():
            self.flush(int(steps[-1]))
        pending = len(self._pending.get("return", ()))
        if pending:
            series = {name: _joined(self._pending[name], array) for name, array in series.items()}
        # Episodes that end at one step share a window.
        last_of_step = np.append((position[1:] != position[:-1]).nonzero()[0], len(position) - 1)
        cuts, edges = pending + 1 + last_of_step, [0]
        while (index := cuts.searchsorted(edges[-1] + self._window)) < len(cuts):
            edges.append(int(cuts[index]))
        self._pending = {name: values[edges[-1] :] for name, values in series.items()}
        if len(edges) > 1:
            self._send(_spreads(series, edges), steps[position[np.array(edges[1:]) - pending - 1]])

    def flush(self, step: int) -> None:
        pending, self._pending = self._pending, {}
        if count := len(pending.get("return", ())):
            self._send(_spreads(pending, [0, count]), np.array([step]))

    def _send(self, series: Series, steps: Array) -> None:
        whole = {}
        for name, values in series.items():
            name = f"{self._prefix}/{name}"
            if not np.ma.is_masked(values):
                whole[name] = values.tolist()
            elif (is_known := ~np.ma.getmaskarray(values)).any():
                self._log({name: values[is_known].tolist()}, steps[is_known].tolist())
        self._log(whole, steps.tolist())


class StatsSink(Sink):
    """The sink that logs the episodes which end in each batch.

    An episode that a reset has cut short has no true return, so it goes under ``<tag>/cut``.
    ``names`` has the name of each key in ``reward_keys``.
    """

    def __init__(self, tape: Tape, options: StatsOptions, names: dict[Key, str], log: Log) -> None:
        tag, count, selection = options.tag, tape.lanes.count, tape.recorder.selection
        window = options.window or (count if count > _MANY_ENVS else 1)
        self._finished, self._cut = _Curves(tag, window, log), _Curves(f"{tag}/cut", window, log)
        self._names = names
        self._source = tape.source
        self._is_info = selection.is_info
        # A point is logged after its step, so this is added to a row's global step.
        self._offset = 0 if selection.asks_step else tape.lanes.total
        self._step = 0
        self._successes = Successes(window)
        # The last value of each followed key, in each lane's latest episode.
        self._carried: dict[Key, np.ma.MaskedArray] = {}

    def take(self, batch: Batch) -> None:
        episodes, latest = batch.episodes, self._last_values(batch)
        steps = np.append(self._step, batch.global_step + self._offset)
        self._step = int(steps[-1])
        # An episode that was joined late, or that merely stopped being watched, is in neither.
        ends = batch.ends[episodes.whole[batch.ends]]
        is_cut = episodes.ending[ends] == CUT
        finished, cut = ends[~is_cut], ends[is_cut & episodes.by_reset[ends]]
        rates = self._successes.rates(batch, finished)
        for curves, ends in ((self._finished, finished), (self._cut, cut)):
            if len(ends):
                series = self._series(batch, ends, latest)
                series |= rates if curves is self._finished else {}
                curves.add(series, episodes.end_position[ends], steps)

    def _is_followed(self, key: Key) -> bool:
        """Whether it matters what value an episode last had under the key, or that it had one."""
        source = self._source
        is_agent_reward = len(key) > 2 and key in source.scalar_keys and key in source.reward_keys
        return is_agent_reward or key in source.cause_keys or self._is_info(key)

    def _last_values(self, batch: Batch) -> dict[Key, np.ma.MaskedArray]:
        """Return each episode's last number under each followed key, masked if it had none."""
        steps, last_values = batch.steps, {}
        numbers = {
            key: value.reshape(batch.active.shape)
            for key, value in steps.values.items()
            if self._is_followed(key) and value.size == batch.active.size
            if value.dtype.kind in "biuf"
        }
        for key in self._carried | numbers:
            values = last_values[key] = np.ma.array(np.zeros(len(batch.episodes.id)), mask=True)
            if key in self._carried:
                values[: len(self._carried[key])] = self._carried[key]
            if key in numbers:
                cells = batch.active & steps.present.get(key, True)
                values[batch.episode[cells]] = numbers[key][cells]  # The last of an episode wins.
        if last_values:
            latest = batch.latest_episodes()
            self._carried = {key: values[latest] for key, values in last_values.items()}
        return last_values

    def _series(self, batch: Batch, ends: Array, latest: dict[Key, np.ma.MaskedArray]) -> Series:
        episodes, names = batch.episodes, self._names
        rewards = self._source.reward_keys
        series = {"return": episodes.total[ends], "length": episodes.length[ends]}
        for key, sums in episodes.sums.items():
            sums = sums[ends].reshape(len(ends), -1)
            if key in names or self._source.is_term(key):
                series[f"reward/{names.get(key, key[-1])}"] = sums.sum(1)
            group = key_name(key[1:-1] or key[1:])
            if key in rewards and key in latest:  # One agent's own, who may not have taken part.
                is_absent = np.ma.getmaskarray(latest[key])[ends]
                series[f"return/{group}"] = np.ma.array(sums.sum(1), mask=is_absent)
            elif key in rewards and (sums.shape[1] > 1 or len(rewards) > 1):
                series |= {f"return/{group}/{i}": sums[:, i] for i in range(sums.shape[1])}
        for key, values in latest.items():
            if self._is_info(key):
                series[f"last/{key_name(key[1:])}"] = values[ends]
            if key in self._source.cause_keys:
                series[f"{_CAUSE}{key[-1]}"] = values[ends]
        return series

    def flush(self) -> None:
        self._finished.flush(self._step)
        self._cut.flush(self._step)

    def close(self) -> None:
        self.flush()


def _joined(first: Array, second: Array) -> Array:
    has_mask = np.ma.isMaskedArray(first) or np.ma.isMaskedArray(second)
    return np.ma.concatenate([first, second]) if has_mask else np.append(first, second)  # type: ignore[no-untyped-call]


def _spreads(series: Series, edges: list[int]) -> Series:
    """The mean and spread of each series between each edge and the next, masked values aside."""
    starts, lengths, spreads = edges[:-1], np.diff(edges), {}
    with np.errstate(all="ignore"):
        for name, values in series.items():
            values = values[: edges[-1]].astype(np.float64)
            is_masked = np.ma.is_masked(values)
            counts = np.add.reduceat(1 - np.ma.getmask(values), starts) if is_masked else lengths
            mean = np.add.reduceat(np.ma.filled(values, 0), starts) / counts
            squares = np.ma.filled((values - mean.repeat(lengths)) ** 2, 0)
            summary = {
                name: mean,
                f"{name}_min": np.minimum.reduceat(np.ma.filled(values, np.inf), starts),
                f"{name}_max": np.maximum.reduceat(np.ma.filled(values, -np.inf), starts),
                f"{name}_std": np.sqrt(np.add.reduceat(squares, starts) / counts),
            }
            is_share = name in RATES or name.startswith(_CAUSE)
            for label, array in [(name, mean)] if is_share else summary.items():
                spreads[label] = np.ma.array(array, mask=counts == 0) if is_masked else array
    return spreads | {"episodes": lengths}


class StatsTape(Tape):
    """A tape that logs statistics, for which it copies the flags and rewards.

    The tape of episodes is one too, so that those are copied once. Its ``statistics`` may be None.
    """

    advice = "The logger is what slows it: pass a larger window=."

    def __init__(
        self, recorder: Recorder, selection: Selection, statistics: StatsOptions | None
    ) -> None:
        super().__init__(recorder, selection)
        self._statistics = statistics
        self._stats_sink: StatsSink | None = None
        # The logger has a thread of its own, so that a slow one doesn't hold up the commits.
        self._sender = Worker("stats", self.inbox, _MAX_QUEUED_BYTES)

    @property
    def _reward_names(self) -> dict[Key, str]:
        """The keys of ``reward_keys`` in a step, with their names."""
        source, spelled = self.source, self._statistics and self._statistics.reward_keys
        # Outside TorchRL they are entries of the info.
        keys = as_info_keys(spelled) if source.lacks_done else as_keys(spelled, source.known_keys)
        return {key if key[0] == "next" else ("next", *key): key_name(key) for key in keys}

    def is_summed(self, key: Key) -> bool:
        return bool(self._statistics) and (self.source.is_term(key) or key in self._reward_names)

    def _make_sinks(self) -> Sequence[Sink]:
        if self._statistics is None:
            return []
        self._stats_sink = StatsSink(self, self._statistics, self._reward_names, self._log)
        return [self._stats_sink]

    def _log(self, series: dict[str, list[float]], steps: list[int]) -> None:
        assert self.recorder.logger is not None
        send = functools.partial(self.recorder.logger._submit, records.Series(series, steps))
        self._sender.submit(send, _BYTES_PER_POINT * len(series) * len(steps))

    def _choose_step_keys(self, step: Row) -> Sequence[Key]:
        if self._statistics is None:
            return []
        for key in self._reward_names:
            if key not in step and not self.frames:
                present = ", ".join(key_name(other[1:]) for other in step if other[0] == "next")
                self.inbox.warn_once(
                    str(key),
                    f"reward_keys names {key_name(key[1:])!r}, which the first step doesn't have. "
                    f"The keys present are: {present}. For a GymEnv's info, call "
                    "auto_register_info_dict() on it.",
                )
        needed = {*self.source.flag_keys, *self.source.cause_keys, *SUCCESS_KEYS}
        is_info = self.recorder.selection.is_info
        return [key for key in step if key in needed or is_info(key) or self.is_summed(key)]

    def dump(self, suffix: str | None, step: int | None) -> None:
        """Commit, and log every episode that has finished, even if its window is not full."""
        self.catch_up(*([self._stats_sink.flush] if self._stats_sink else []))

    def wait_for_logger(self) -> None:
        if self._statistics is not None:
            self._sender.wait()
