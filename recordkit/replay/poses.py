"""What recordkit needs to know of one kind of simulator. ``libraries`` has the kinds it knows.

A *pose* is the part of a simulator's state that changes with each step and that its picture depends
on, such as the angles of its joints.
"""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from recordkit._base.dtypes import Array
from recordkit.errors import InputError, ReplayError
from recordkit.replay import trees
from recordkit.replay.worlds import Attributes, Changes, World

if TYPE_CHECKING:
    from recordkit.replay.models import ModelFiles
    from recordkit.replay.script import Script, Values

# The user's ``state=(get, set)``.
State = tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]
# An env's world, if it is followed, and the entries that describe its baseline in the recipe.
Followed = tuple[World | None, Mapping[str, object]]

# By the id of the base env.
_STATES: dict[int, State] = {}


class Poses(abc.ABC):
    """How the poses and the world of one kind of simulator are kept. Methods take the base env."""

    name: str
    # Whether the base env's observation is its pose, rounded to float32.
    is_observed = False
    # Whether an env that is set to a pose steps on as it did from there.
    is_state = True
    # The env's attributes that are not settings, and so are not kept. With None, none is kept.
    ignored_attributes: Collection[str] | None = None
    # Whether a reset depends on attributes that its world doesn't follow.
    has_own_settings = True

    @abc.abstractmethod
    def read(self, *bases: Any) -> Any:
        """An env's pose. The built-in kinds take several envs too, and join theirs end to end."""

    @abc.abstractmethod
    def put(self, base: Any, pose: Any) -> Any:
        """Set the pose. Returns the base env's observation there, if that can be worked out."""

    def shaped(self, base: Any, stored: Values) -> Any:
        """The stored pose in the structure and dtypes that ``put`` takes."""
        template = self.read(base)
        try:
            if {path for path, _ in trees.leaves(template)} != set(stored):
                raise ValueError("it has other parts")
            return trees.filled(template, stored.get)
        except ValueError as error:
            raise ReplayError(
                f"The stored pose does not fit this env ({error}). Pass the env that was recorded."
            ) from error

    def state_in(self, base: Any, pose: Array) -> Array:
        """The part of a pose that a replay must reproduce."""
        return pose

    def move(self, base: Any, pose: Array, earlier: Array) -> None:
        """Set the pose as someone did between two steps, where the env had left ``earlier``."""
        self.put(base, pose)

    def put_for_picture(self, base: Any, script: Script, position: int) -> None:
        self.put_world(base, script, script.changes(position))
        moved = script.moved_pose(position)
        self.put(base, self.shaped(base, script.pose(position) if moved is None else {(): moved}))

    def follow(self, base: Any, attributes: Attributes | None, files: ModelFiles) -> Followed:
        """Begin to follow the env's world, and add the files of its model to ``files``."""
        return None, {}

    def put_world(self, base: Any, script: Script, changes: Changes) -> None:  # noqa: B027
        """Set the env's world to the script's baseline with these changes."""

    def put_scene(self, base: Any, scene: Any) -> None:  # noqa: B027 - optional
        """Set the ``scene``, which an earlier release stored in a start in place of a world."""

    def names(self, base: Any) -> Mapping[str, list[str]]:
        """What the entries of the base env's observations are called, by key."""
        return {}


@dataclass(frozen=True)
class UsersPoses(Poses):
    """The poses that the user's own ``state=(get, set)`` reads and sets."""

    state: State
    name = "state"

    def read(self, *bases: Any) -> Any:
        return self.state[0](*bases)

    def put(self, base: Any, pose: Any) -> Any:
        return self.state[1](base, pose)


def remember_state(base: object, state: State) -> None:
    """Keep the ``state=`` of an env that is recorded, so that ``restore`` need not be given it."""
    if id(base) not in _STATES:
        weakref.finalize(base, _STATES.pop, id(base), None)
    _STATES[id(base)] = state


def remembered_state(base: object) -> State | None:
    return _STATES.get(id(base))


def checked_state(state: object) -> State | None:
    if state is None:
        return None
    if not (isinstance(state, tuple | list) and len(state) == 2 and all(map(callable, state))):
        raise InputError(
            f"state must be a pair of functions, get(env) and set(env, state), got {state!r:.100}."
        )
    return state[0], state[1]
