"""What is known of an episode for making it again."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.errors import ReplayError
from recordkit.simulation.poses import State
from recordkit.simulation.recipes import ADVICE, Recipe

Values = Mapping[Key, Array]


class Script(abc.ABC):
    """All that a recording knows for making one episode again.

    Position 0 is before the first stored step, and position ``i`` after the ``i``-th.
    """

    # The episode's id.
    name: str
    # The header's entry: None in an earlier release, False if switched off, empty for batches.
    replay: Any
    recipe: Recipe | None
    # That of its env's latest reset, even if recording joined the episode later.
    start: Mapping[str, Any]
    # The name of the kind of its poses, if it has any.
    pose_kind: str | None
    # How many steps the episode had taken at each position.
    steps: Array
    # Whether it was seen from its reset, and whether every step since is stored.
    starts_at_reset: bool
    is_whole: bool
    # The keys of its rewards, and those of their terms and sums, each without "next".
    rewards: Collection[Key]
    reward_details: Collection[Key]

    @abc.abstractmethod
    def observed(self, position: int) -> Values:
        """What the env gave there, without ``"next"``. What is missing is left out."""

    @abc.abstractmethod
    def actions(self, index: int) -> Values:
        """Those of one stored step."""

    @abc.abstractmethod
    def pose(self, position: int) -> Values:
        """By its path within the pose, which is ``()`` for one array. Empty if it is missing."""

    def is_same(self, other: Script) -> bool:
        return self.name == other.name and np.array_equal(self.steps, other.steps)

    @property
    def has_origin(self) -> bool:
        """Whether its reset can be repeated."""
        return self.starts_at_reset and ("seed" in self.start or "random" in self.start)

    def has_poses(self, state: State | None) -> bool:
        """Whether it has poses that can be set. The user's own take the user's function."""
        return self.pose_kind is not None and (self.pose_kind != "state" or state is not None)

    def require_steps(self, state: State | None) -> None:
        """Raise the true reason if the episode can be neither posed nor replayed."""
        if len(self.steps) < 2:
            raise ReplayError(f"Episode {self.name} has no stored steps.")
        if not self.has_poses(state) and (reason := self._why_no_replay()):
            raise ReplayError(f"Episode {self.name} cannot be made again: {reason}")

    def require_recipe(self) -> Recipe:
        if self.recipe is None:
            raise ReplayError(f"Nothing says how the env of {self.name} was built. {ADVICE}")
        return self.recipe

    def _why_no_replay(self) -> str | None:
        if self.replay is None:
            return "the release that recorded it kept no random state or pose."
        if self.replay is False:
            return "it was recorded with replay=False."
        if not self.replay:
            return "it was added in batches, which show nothing of how the env was reset."
        if self.has_origin and self.is_whole:
            return None if self.actions(0) else "its actions were not stored."
        if self.replay.get("imported"):
            return "it was imported from a dataset that gives no seed for it."
        if self.pose_kind == "state":
            return (
                "its states were kept with state=(get, set), and only those functions can put them "
                "back. Pass the same state= here, or --state module:name."
            )
        if self.replay.get("in_other_processes"):
            return (
                "its env ran in another process, where no reset can be seen. Record each sub-env "
                "in its own process, or use a batch that stays in this one."
            )
        if not self.is_whole:
            return (
                "a replay needs every step since the reset, and some were not stored. Record with "
                "state=(get, set) to keep the simulator's state at each step."
            )
        return (
            "nothing shows how its env was reset, which is seen only on Gymnasium and dm_env. "
            "Record with state=(get, set) to keep the simulator's state at each step."
        )
