"""Reads from an episode what is needed to make it again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from recordkit._base.dtypes import Array, Key
from recordkit.errors import InputError, whole_number
from recordkit.reading.cameras import follows_step, positions_in_steps
from recordkit.reading.meanings import mentions_reward
from recordkit.simulation.layers import base_of
from recordkit.simulation.player import Player
from recordkit.simulation.poses import State, checked_state, remembered_state
from recordkit.simulation.recipes import is_sound
from recordkit.simulation.script import Script, Values
from recordkit.store.format import POSE, START

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode


def start_of(episode: Episode) -> dict[str, Any]:
    """How the latest reset of the episode's env began. Empty if that was not stored."""
    episode._follow_if_spared()
    shard, rows = episode._shard, np.array([episode._index])
    column = shard.columns.get(("starts", START))
    if column is None or not shard.present(column, rows)[0]:
        return {}
    start = shard.read(column, rows)[0]
    if not isinstance(start, dict) or not isinstance(start.get("seed", 0), int):
        raise shard.damaged(column.data_file, "an episode's start is malformed")
    return start


def restore(episode: Episode, env: Any, step: int, state: State | None) -> Any:
    script, state = StoredScript(episode), checked_state(state) or remembered_state(base_of(env))
    script.require_steps(state)
    step = whole_number("step", step, least=-episode.length)
    step += episode.length if step < 0 else 0
    position = int(np.searchsorted(script.steps, step))
    if step not in script.steps:
        near = " and ".join(map(str, script.steps[max(position - 1, 0) : position + 1]))
        raise InputError(f"Episode {episode.id} has no stored step {step}. The nearest: {near}.")
    player = Player(env, script, state)
    player.go_to(position)
    return player.driver.result


def recipe_of(episode: Episode) -> dict[str, Any] | None:
    """How the episode's env was built, if its header says so in a sound form."""
    replay, env = episode.provenance.get("replay"), episode.env
    recipes = replay.get("recipes") if isinstance(replay, dict) else None
    if not isinstance(recipes, list) or not recipes:
        return None
    recipe = recipes[env if env < len(recipes) else 0]
    return recipe if is_sound(recipe) else None


class StoredScript(Script):
    """A script read from a recording, a few steps at a time.

    ``steps`` has the steps that the episode had taken at each position, as a camera's does.
    """

    def __init__(
        self, episode: Episode, steps: Array | None = None, follows: Array | None = None
    ) -> None:
        self._episode, self.name = episode, episode.id
        replay = episode.provenance.get("replay")
        self.replay = replay if isinstance(replay, dict) or replay is False else None
        self.recipe, self.start = recipe_of(episode), start_of(episode)
        self.steps = positions_in_steps(episode) if steps is None else steps
        self._follows_step = follows_step(episode, self.steps) if follows is None else follows
        self.starts_at_reset = episode.from_reset
        self.is_whole = episode.from_reset and not episode.thinned
        self._actions = episode.action_keys
        self.rewards = {key[1:] for key in episode.reward_keys}
        outputs = {key[1:] for key in episode.schema if key[0] == "next"}
        self.reward_details = set(filter(mentions_reward, outputs - self.rewards))
        keys = episode._shard.whole_schema
        poses = [key for key in keys if key[key[0] == "next" :][: len(POSE)] == POSE]
        self._pose_is_observation = (self.replay or {}).get("pose_is_observation")
        has_poses = ("next", "observation") in episode if self._pose_is_observation else poses
        self.pose_kind = (self.replay or {}).get("pose") if has_poses else None
        # What was given before a step, and what the step gave, each by its key without "next".
        exact = (key for key, info in episode.schema.items() if not info.is_lossy)
        own = [key for key in exact if key not in self._actions]
        self._inputs = {key: key for key in own + poses if key[0] != "next"}
        self._outputs = {key[1:]: key for key in own + poses if key[0] == "next"}
        self._piece_steps = (
            max(min(episode.pieces()[0].stop, 1024), 1) if len(self.steps) > 1 else 1
        )
        self._piece: tuple[int, dict[Key, Array]] = (-1, {})

    def __reduce__(self) -> tuple[Any, ...]:
        # An episode that is running may have more steps by the time that it is unpickled.
        return StoredScript, (self._episode, self.steps, self._follows_step)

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
        if key not in (held := self._piece[1]):
            rows = slice(number * self._piece_steps, (number + 1) * self._piece_steps)
            held[key] = self._view(key, rows)
        return held[key][row : row + 1]

    def _at(self, position: int, is_pose: bool) -> dict[Key, Array]:
        is_result = bool(self._follows_step[position])
        keys = self._outputs if is_result else self._inputs
        found = {
            name: self._value(key, position - is_result)
            for name, key in keys.items()
            if (name[: len(POSE)] == POSE) == is_pose
        }
        return {name: value for name, value in found.items() if value is not None}

    def observed(self, position: int) -> Values:
        return self._at(position, is_pose=False)

    def actions(self, index: int) -> Values:
        found = {key: self._value(key, index) for key in self._actions}
        return {key: value for key, value in found.items() if value is not None}

    def pose(self, position: int) -> Values:
        if self.pose_kind is None:
            return {}
        found = {key[len(POSE) :]: each for key, each in self._at(position, is_pose=True).items()}
        if found or not self._pose_is_observation:
            return found
        observation = self.observed(position).get(("observation",))
        return {} if observation is None else {(): observation}
