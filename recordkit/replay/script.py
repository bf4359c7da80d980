"""Reads back what a recording has for making an episode again."""

from __future__ import annotations

import base64
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from recordkit._base.dtypes import Array, Key, without_next
from recordkit.errors import ReplayError
from recordkit.reading.cameras import follows_step, positions_in_steps
from recordkit.reading.meanings import mentions_reward
from recordkit.replay.models import Fields, changed_fields, read_file
from recordkit.replay.recipes import ADVICE, Recipe, is_well_formed
from recordkit.replay.worlds import Changes, as_json
from recordkit.store.format import CHANGES, POSE

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode
    from recordkit.replay.poses import State

Values = Mapping[Key, Array]
# A step's *note* is a list: the world's changes before and after the step, and the pose that the
# step found if someone had moved the env.
_BEFORE, _AFTER, _MOVED_TO = range(3)


def recipe_of(episode: Episode) -> Recipe | None:
    """How the episode's env was built, or None if its header has no well-formed recipe."""
    replay, env = episode.provenance.get("replay"), episode.env
    recipes = replay.get("recipes") if isinstance(replay, dict) else None
    if not isinstance(recipes, list) or not recipes:
        return None
    recipe = recipes[env if env < len(recipes) else 0]
    return recipe if is_well_formed(recipe) else None


class Script:
    """One episode as it is needed to make it again: its recipe, start, actions, poses and worlds.

    They are read a few steps at a time, by *position*. Position 0 is before the first stored step,
    and position ``i`` is after the ``i``-th.
    """

    # The episode's id.
    name: str
    # The header's entry: None in an earlier release, False if switched off, empty for batches.
    replay: dict[str, Any] | Literal[False] | None
    recipe: Recipe | None
    # The start of the env's latest reset, even if recording joined the episode later.
    start: Mapping[str, Any]
    # The `Poses.name` of its poses, if it has any.
    pose_kind: str | None
    # How many steps the episode had taken at each position.
    steps: Array
    # Whether it was seen from its reset, and whether every step since is stored.
    starts_at_reset: bool
    is_whole: bool
    # The keys of its rewards, and those of their terms and sums, each without "next".
    rewards: Collection[Key]
    reward_details: Collection[Key]

    def __init__(
        self, episode: Episode, steps: Array | None = None, follows: Array | None = None
    ) -> None:
        self._episode, self.name = episode, episode.id
        replay = episode.provenance.get("replay")
        self.replay = replay if isinstance(replay, dict) or replay is False else None
        self.recipe, self.start = recipe_of(episode), episode._stored_start()
        self.steps = positions_in_steps(episode) if steps is None else steps
        self._follows_step = follows_step(episode, self.steps) if follows is None else follows
        self.starts_at_reset = episode.from_reset
        self.is_whole = episode.from_reset and not episode.thinned
        self._actions = episode.action_keys
        self.rewards = {key[1:] for key in episode.reward_keys}
        outputs = {key[1:] for key in episode.schema if key[0] == "next"}
        self.reward_details = set(filter(mentions_reward, outputs - self.rewards))
        keys = episode._shard.whole_schema
        poses = [key for key in keys if without_next(key)[: len(POSE)] == POSE]
        self._pose_is_observation = (self.replay or {}).get("pose_is_observation")
        has_poses = ("next", "observation") in episode if self._pose_is_observation else poses
        self.pose_kind = (self.replay or {}).get("pose") if has_poses else None
        # What was given before a step, and what the step gave, each by its key without "next".
        exact = (key for key, info in episode.schema.items() if not info.is_lossy)
        values = [key for key in exact if key not in self._actions]
        self._inputs = {key: key for key in values + poses if key[0] != "next"}
        self._outputs = {key[1:]: key for key in values + poses if key[0] == "next"}
        first_piece = episode.pieces()[0].stop if len(self.steps) > 1 else 1
        self._piece_steps = max(min(first_piece, 1024), 1)
        self._has_notes = ("next", *CHANGES) in keys
        # Caches: the latest few models by their changes, and one piece's number and columns.
        self._fields: dict[bytes, Fields] = {}
        self._piece: tuple[int, dict[Key, Array]] = (-1, {})

    def __reduce__(self) -> tuple[object, ...]:
        # An episode that is running may have more steps by the time that it is unpickled.
        return Script, (self._episode, self.steps, self._follows_step)

    def _value(self, key: Key, index: int) -> Array | None:
        if key in self._episode._shard.changing_keys:  # Each step's value keeps its own form.
            value = self._view(key, slice(index, index + 1))
        else:
            value = self._from_piece(key, index)
        return None if np.ma.is_masked(value) else np.ma.getdata(value)[0, ...]

    def _view(self, key: Key, rows: slice) -> Array:
        steps = self._episode._steps(rows)
        return steps.view(key, steps.info(key))

    def _from_piece(self, key: Key, index: int) -> Array:
        number, row = divmod(index, self._piece_steps)
        if self._piece[0] != number:
            self._piece = (number, {})
        if key not in (columns := self._piece[1]):
            rows = slice(number * self._piece_steps, (number + 1) * self._piece_steps)
            columns[key] = self._view(key, rows)
        return columns[key][row : row + 1]

    def _at(self, position: int, is_pose: bool) -> dict[Key, Array]:
        is_result = bool(self._follows_step[position])
        keys = self._outputs if is_result else self._inputs
        values = {
            name: self._value(key, position - is_result)
            for name, key in keys.items()
            if (name[: len(POSE)] == POSE) == is_pose
        }
        return {name: value for name, value in values.items() if value is not None}

    def observed(self, position: int) -> Values:
        """What the env gave at a position, by key without ``"next"``, unless it is missing."""
        return self._at(position, is_pose=False)

    def actions(self, index: int) -> Values:
        values = {key: self._value(key, index) for key in self._actions}
        return {key: value for key, value in values.items() if value is not None}

    def pose(self, position: int) -> Values:
        """The pose's parts by path, which is ``()`` for one array. Empty if it is missing."""
        if self.pose_kind is None:
            return {}
        parts = {key[len(POSE) :]: value for key, value in self._at(position, is_pose=True).items()}
        if parts or not self._pose_is_observation:
            return parts
        observation = self.observed(position).get(("observation",))
        return {} if observation is None else {(): observation}

    @property
    def is_mujoco(self) -> bool:
        return self.pose_kind in ("mujoco", "dm_control", "mjlab")

    def has_class_of(self, base: object) -> bool:
        """Whether a base env has the class of the one that was recorded."""
        return type(base).__name__ == (self.recipe or {}).get("class")

    # The world.

    @property
    def view(self) -> Mapping[str, Any] | None:
        """The camera settings for drawing from the stored model. None if drawing takes an env."""
        view = (self.recipe or {}).get("view")
        return view if isinstance(view, dict) and self.pose_kind not in (None, "state") else None

    def _note(self, index: int, part: int) -> Any:
        """A part of a stored step's note, or None where there was nothing to note."""
        note = self._value(("next", *CHANGES), index) if self._has_notes else None
        parts = None if note is None else note.item()
        return parts[part] if isinstance(parts, list) and part < len(parts) else None

    def _has_step_from(self, position: int) -> bool:
        steps = self._episode.steps
        return bool(position < len(self.steps) - 1 and steps[position] == self.steps[position])

    def moved_pose(self, position: int) -> Array | None:
        """The pose that the next step found, if someone had set it since the env did."""
        moved = self._note(position, _MOVED_TO) if self._has_step_from(position) else None
        if moved is None or (pose := self.pose(position).get(())) is None:
            return None
        try:
            return np.frombuffer(bytearray(base64.b64decode(moved))).reshape(pose.shape)
        except (ValueError, TypeError) as error:
            raise ReplayError(f"A pose of episode {self.name} is damaged: {error}.") from error

    def _checked(self, changes: object) -> Changes:
        if not isinstance(changes, dict):
            raise ReplayError(f"The world of episode {self.name} is damaged.")
        # A change to a texture or mesh is seen a while after it was made.
        lost = changes.get("lost") or (self._note(len(self.steps) - 2, _AFTER) or {}).get("lost")
        if lost:
            raise ReplayError(
                f"Episode {self.name} cannot be made again: its env's {', '.join(map(str, lost))} "
                "changed in a way that is not kept. Change textures, meshes and terrain only at a "
                "reset, or film such episodes as they run."
            )
        return changes

    @property
    def changes_at_reset(self) -> Changes:
        return self._checked(self.start.get("world", {}))

    def _changes_in_step(self, index: int, side: int) -> Changes:
        """The world's changes before or after a stored step. With no note, they are the start's."""
        first = self.start.get("then", self.start.get("world", {}))
        if isinstance(first, dict) and (index or side) and "edits" in first:
            first = {}  # The start's edits were made once, before the first step.
        note = self._note(index, side)
        return self._checked(first if note is None else note)

    def changes(self, position: int) -> Changes:
        """How the world differed from its baseline at a position, as the next step found it."""
        if self._has_step_from(position):
            return self._changes_in_step(position, _BEFORE)
        return self._changes_in_step(position - 1, _AFTER)

    def changes_up_to(self, position: int) -> list[Changes]:
        """The distinct changes that the world had since the position before, the latest first."""
        history = [self.changes(position)]
        if self._follows_step[position]:
            history += [self._changes_in_step(position - 1, side) for side in (_AFTER, _BEFORE)]
        elif not self.steps[position]:
            history.append(self.changes_at_reset)
        return [changes for index, changes in enumerate(history) if changes not in history[:index]]

    def attributes(self, changes: Changes) -> dict[str, object]:
        """The env's plain attributes: the baseline's, with those of ``changes`` or of a start."""
        parts = ((self.recipe or {}).get("attributes"), changes.get("attributes"))
        return dict(entry for part in parts if isinstance(part, dict) for entry in part.items())

    def fields(self, changes: Changes) -> Fields | None:
        """The fields of its MuJoCo model with these changes, if the model is stored."""
        if not (names := changes.get("model") or (self.recipe or {}).get("model")):
            return None
        if (key := as_json(changes)) not in self._fields:
            files = (read_file(self._episode.path, str(name)) for name in names)
            baseline = {name: array for file in files for name, array in file.items()}
            self._fields = dict([*self._fields.items()][-2:])
            self._fields[key] = changed_fields(baseline, changes.get("fields", {}))
        return self._fields[key]

    def is_same(self, other: Script) -> bool:
        return self.name == other.name and np.array_equal(self.steps, other.steps)

    @property
    def has_origin(self) -> bool:
        """Whether the episode's reset can be repeated, from its seed or its random state."""
        return self.starts_at_reset and ("seed" in self.start or "random" in self.start)

    def has_poses(self, state: State | None) -> bool:
        """Whether it has poses that can be set. Those kept with ``state=`` need ``state`` again."""
        return self.pose_kind is not None and (self.pose_kind != "state" or state is not None)

    def require_steps(self, state: State | None) -> None:
        """Raise, with the reason, if the episode can be neither posed nor replayed."""
        if len(self.steps) < 2:
            raise ReplayError(f"Episode {self.name} has no stored steps.")
        if not self.has_poses(state) and (reason := self.why_no_replay()):
            raise ReplayError(f"Episode {self.name} cannot be made again: {reason}")

    def require_recipe(self) -> Recipe:
        if self.recipe is None:
            raise ReplayError(f"Nothing says how the env of {self.name} was built. {ADVICE}")
        return self.recipe

    def why_no_replay(self) -> str | None:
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
                "its env ran in another process that could not be reached. Record each sub-env in "
                "its own process, or use a batch that stays in this one."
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
