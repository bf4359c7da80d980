"""What an adapter tells a recorder about its env."""

from __future__ import annotations

import os
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

from recordkit._util.dtypes import Key

# How a batched env that resets itself treats the observation of a terminal step:
#   "native"     it holds the next episode's first observation (Isaac Lab)
#   "same_step"  it is blanked, and render() already shows the next episode
#   "next_step"  it is blanked and comes with the reset instead; the real first one comes as a step
Autoreset = Literal["none", "native", "same_step", "next_step"]


class Clock:
    """Names one env, and keeps the step counts of its recorders equal.

    That links clips to episodes.
    """

    _of_env: ClassVar[dict[int, Clock]] = {}

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex[:16]
        self.readers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pid = os.getpid()

    @classmethod
    def of(cls, env: object) -> Clock:
        clock = cls._of_env.get(id(env))
        if clock is None or clock._pid != os.getpid():
            clock = cls._of_env[id(env)] = cls()
            weakref.finalize(env, cls._of_env.pop, id(env), None)
        return clock


@dataclass(frozen=True)
class Source:
    """An env, as far as recording goes. The flag and reward keys start with ``"next"``."""

    batch: tuple[int, ...] = ()
    done_keys: tuple[Key, ...] = ()
    terminated_keys: tuple[Key, ...] = ()
    reward_keys: tuple[Key, ...] = ()
    # Keys that the policy may write even though the env also returns them.
    input_keys: frozenset[Key] = frozenset()
    autoreset: Autoreset = "none"
    fps: float | None = None
    resets_on_host: bool = True
    clock: Clock = field(default_factory=Clock)
    description: dict[str, Any] = field(default_factory=dict)


class Moment(Protocol):
    """The data of one reset, or of one step, in which the env's outputs are under ``"next"``.

    A value is a tensor ``[*batch, ...]``, or a list with one Python object per sub-env.
    """

    # False if the step's inputs may differ from the previous step's outputs.
    continues: bool
    # True for a reset that the env did within its step, so that it looks as it did after the step.
    is_autoreset: bool

    def get(self, key: Key) -> Any | None: ...

    def leaves(self) -> dict[Key, Any]: ...

    def groups(self) -> dict[Key, dict[str, Any]]:
        """The nested groups that have batch axes of their own, such as one entry per agent."""

    def tensordict(self) -> Any:
        """The step as a user's ``trigger`` gets it."""

    def renderer(self) -> Callable[[Sequence[int]], Any] | None:
        """A function that draws the given sub-envs as they are now, if the env can."""


def _named(keys: Sequence[Key], name: str) -> tuple[Key, ...]:
    return tuple(("next", *key) for key in keys if key[-1] == name)


def flag_keys(done_keys: Sequence[Key], reward_keys: Sequence[Key]) -> dict[str, Any]:
    """Done flags at the root outrank nested ones, as they do for TorchRL's resets."""
    if ("done",) in done_keys:
        done_keys = [key for key in done_keys if len(key) == 1]
    return {
        "done_keys": _named(done_keys, "done"),
        "terminated_keys": _named(done_keys, "terminated"),
        "reward_keys": _named(reward_keys, "reward")
        or tuple(("next", *key) for key in reward_keys),
    }
