"""Adds to an episode's rows what is needed to make it again. Readers don't list those keys."""

from __future__ import annotations

import numpy as np

from recordkit._base.dtypes import Key
from recordkit.replay.starts import UNKNOWN_START
from recordkit.replay.tracking import Tracker
from recordkit.store.format import CHANGES, START, is_hidden
from recordkit.tape.batch import FINAL, GIVEN, Batch
from recordkit.tape.maker import Leaf, Own
from recordkit.tape.source import Row, Source

_NOTE = ("next", *CHANGES)


class ReplayRows:
    """The starts and poses that the env's thread adds to each reset and step.

    Where the stored observation is the pose, no step's pose is stored. A reset's pose is then
    stored, with all its digits, only if there is no start from which it follows. ``takes_all`` says
    whether every sub-env is recorded.
    """

    def __init__(
        self, tracker: Tracker, source: Source, stores_observation: bool, takes_all: bool
    ) -> None:
        self.tracker = tracker
        self.skips_poses = tracker.pose_is_observed and stores_observation
        self.description = tracker.description | {"pose_is_observation": self.skips_poses}
        self._source = source
        self._takes_all = takes_all
        if not self.skips_poses and source.hides_terminal_pose:
            tracker.keep_last_poses()

    def _has_starts_and_poses(self, is_reset: bool) -> tuple[bool, bool]:
        """Whether a row has starts, and poses. A step that may be a reset is treated as one."""
        may_be_reset = is_reset or self._source.autoreset in ("same_step", "next_step")
        has_starts = may_be_reset and self.tracker.starts is not None
        return has_starts, not self.skips_poses or (may_be_reset and not has_starts)

    def values(self, is_reset: bool) -> Row:
        has_starts, has_poses = self._has_starts_and_poses(is_reset)
        prefix = () if is_reset else ("next",)
        values = self.tracker.pose() if has_poses else {}
        if has_starts:
            values[START] = self.tracker.starts
        row = {(*prefix, *key): value for key, value in values.items()} | self._notes(is_reset)
        if not is_reset and self._source.hides_terminal_pose and (last := self.tracker.last_pose()):
            poses, lanes = last
            for key, pose in poses.items():
                row[(*FINAL, "next", *key)] = pose
                if lanes is not None:
                    row[(*GIVEN, *FINAL, "next", *key)] = lanes
        return row

    def _notes(self, is_reset: bool) -> Row:
        """Return a step's notes on changes to its world. Most envs change that only at a reset."""
        tracker = self.tracker
        is_noted = tracker.has_notes and not is_reset
        return {START: tracker.amended, _NOTE: tracker.notes} if is_noted else {}

    def leaves(self, is_reset: bool) -> dict[Key, Leaf]:
        """Return where a made function finds what ``values`` returns."""
        has_starts, has_poses = self._has_starts_and_poses(is_reset)
        prefix, leaves = () if is_reset else ("next",), {}
        if has_poses:
            read, paths = self.tracker.pose_reader(may_be_bytes=self._takes_all)
            leaves = {key: Leaf(read, path) for key, path in paths.items()}
        if has_starts and self.tracker.starts is not None:
            leaves[START] = Leaf(Own(self.tracker.starts))
        notes = {key: Leaf(Own(array)) for key, array in self._notes(is_reset).items()}
        return {(*prefix, *key): leaf for key, leaf in leaves.items()} | notes


class Starts:
    """Each lane's latest start, which its episode takes along into a later batch or shard."""

    def __init__(self, count: int, rows: ReplayRows) -> None:
        self._skips_poses = rows.skips_poses
        self.models = rows.tracker.models
        has_starts = rows.tracker.starts is not None
        self._latest = np.full(count, UNKNOWN_START, object) if has_starts else None

    def take_from(self, batch: Batch) -> None:
        amended, notes = batch.steps.filled(START), batch.steps.filled(_NOTE)
        keeps_poses = not self._skips_poses
        batch.steps = batch.steps.only(
            lambda key: not is_hidden(key) or (keeps_poses and key[-2:] not in (START, CHANGES))
        )
        if notes is not None:
            batch.steps.put(_NOTE, notes, notes.astype(bool))
        if self._latest is None:
            return
        begun = len(batch.episodes.id) - len(self._latest)
        starts = batch.firsts.values.pop(START, np.full(begun, UNKNOWN_START, object))
        starts[~batch.firsts.present.pop(START, np.ones(begun, bool))] = UNKNOWN_START
        if amended is not None:
            count = len(self._latest)
            firsts = amended[batch.episodes.first_row[count:], batch.episodes.lane[count:]]
            starts = np.where(firsts.astype(bool), firsts, starts)
        batch.episodes.start = np.concatenate([self._latest, starts])
        self._latest = batch.episodes.start[batch.latest_episodes()]
