"""Adds to an episode's rows what is needed to make it again. Readers don't list those keys."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordkit._base.arrays import as_value
from recordkit._base.dtypes import Array
from recordkit.store.format import START, is_hidden
from recordkit.tape.batch import ABSENT, FRAME, Batch
from recordkit.tape.copiers import SomeLanes
from recordkit.tape.rows import extended
from recordkit.tape.source import Keys, Row, Source, Tracker

_HIDDEN_FRAME = (*ABSENT, *FRAME)
_START_KEYS = (START,)
_WORTH_PICKING = 512
_UNKNOWN = b"{}"


@functools.lru_cache(64)
def _outputs(keys: Keys) -> Keys:
    return tuple(("next", *key) for key in keys)


class ReplayRows:
    """The starts and poses that the env's thread adds to each reset and step.

    Where the stored observation is the pose, no step's pose is stored. Then a reset's is, with all
    its digits, only if there is no start from which it follows.
    """

    def __init__(self, tracker: Tracker, source: Source, stores_observation: bool) -> None:
        self.tracker = tracker
        self.skips_poses = tracker.pose_is_observed and stores_observation
        self.description = tracker.description | {"pose_is_observation": self.skips_poses}
        # Whether a step carries the pose of just those sub-envs that it resets.
        is_wide = math.prod(source.batch) >= _WORTH_PICKING
        self.picks_lanes = self.skips_poses and tracker.starts is None and is_wide
        self._source = source
        if not self.skips_poses:
            tracker.keep_last_poses()
        # The latest step's keys, and where among them the sub-envs are that have reset within it.
        self._given: tuple[Keys | None, int | None] = (None, None)
        # The latest step's and reset's keys, the keys that were added, and both together.
        self._of_step: tuple[Keys | None, Keys | None, Keys] = (None, None, ())
        self._of_reset: tuple[Keys | None, Keys | None, Keys] = (None, None, ())

    def _at_reset(self) -> Row:
        starts = self.tracker.starts
        if starts is not None and self.skips_poses:
            return _START_KEYS, (starts,)
        keys, poses = self.tracker.pose()
        return (keys, poses) if starts is None else (extended(keys, _START_KEYS), (*poses, starts))

    def of_reset(self, keys: Keys, values: Sequence[Any]) -> Row:
        more, added = self._at_reset()
        known, known_more, joined = self._of_reset
        if known is not keys or known_more is not more:
            joined = extended(keys, more)
            self._of_reset = (keys, more, joined)
        return joined, (*values, *added)

    def of_restart(self, keys: Keys, values: Sequence[Any], restarted: Array) -> Row:
        """A step in which some sub-envs do their reset, so that it has a reset's values too."""
        more, added = self._at_reset()
        if self.picks_lanes:
            added = [SomeLanes(each, restarted.nonzero()[0]) for each in added]
        return self._with(keys, values, more, added)

    def of_step(self, given: Row, row: Row) -> Row:
        """``given`` is the whole step, of which ``row`` was chosen."""
        keys, values = row
        if self._given[0] is not given[0]:
            self._given = (given[0], self._place_of_hidden(given[0]))
        if (place := self._given[1]) is None:
            more, poses = self.tracker.pose()
            known, known_more, joined = self._of_step
            if known is keys and known_more is more:  # As at nearly every step.
                return joined, (*values, *poses)
            return self._with(keys, values, more, poses)
        (more, poses), unseen = self.tracker.last_pose(as_value(given[1][place]).reshape(-1))
        marks = tuple((*ABSENT, *key) for key in _outputs(more))
        keys, values = self._with(keys, values, more, poses)
        return extended(marks, keys), [*[unseen] * len(marks), *values]

    def _place_of_hidden(self, keys: Keys) -> int | None:
        source = self._source
        marks = (_HIDDEN_FRAME, *(source.done_keys[:1] if source.autoreset == "same_step" else ()))
        return next((keys.index(key) for key in marks if key in keys), None)

    def _with(self, keys: Keys, values: Sequence[Any], more: Keys, poses: Sequence[Any]) -> Row:
        known, known_more, joined = self._of_step
        if known is not keys or known_more is not more:
            joined = extended(keys, _outputs(more))
            self._of_step = (keys, more, joined)
        return joined, (*values, *poses)


class Starts:
    """Each lane's latest start, which its episode takes along into a later batch or shard."""

    def __init__(self, count: int, rows: ReplayRows) -> None:
        self._skips_poses = rows.skips_poses
        self._latest = None if rows.tracker.starts is None else np.full(count, _UNKNOWN, object)

    def take_from(self, batch: Batch) -> None:
        batch.steps = batch.steps.only(
            lambda key: not is_hidden(key) or not (self._skips_poses or key[-2:] == START)
        )
        if self._latest is None:
            return
        begun = len(batch.episodes.id) - len(self._latest)
        starts = batch.firsts.values.pop(START, np.full(begun, _UNKNOWN, object))
        starts[~batch.firsts.present.pop(START, np.ones(begun, bool))] = _UNKNOWN
        batch.episodes.start = np.concatenate([self._latest, starts])
        self._latest = batch.episodes.start[batch.latest_episodes()]
