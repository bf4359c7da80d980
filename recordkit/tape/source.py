"""What an adapter tells a recorder about its env, and which of its sub-envs are followed."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from recordkit._base.arrays import Value, as_tensor
from recordkit._base.dtypes import FLAGS, Key
from recordkit._base.values import is_tensor
from recordkit.errors import InputError
from recordkit.reading.meanings import is_gymnasium_term
from recordkit.replay.poses import State
from recordkit.replay.tracking import Tracker
from recordkit.store.format import POSE

# What an env does once an episode has ended:
#   "none"       it waits for a reset
#   "same_step"  it resets within that step, and returns the next episode's first observation
#   "next_step"  its next step is the reset
Autoreset = Literal["none", "same_step", "next_step"]
AUTORESETS = ("none", "same_step", "next_step")

Keys = tuple[Key, ...]
# One reset or step. In a step, the env's outputs are under "next". A value is anything that numpy
# takes for an array [*batch, ...], a tensor of that shape, or Objects.
Row = dict[Key, Any]

# The names of a step's own values. An entry of the same name gets a prefix.
RESERVED = frozenset(("action", "reward", "done", "terminated", "truncated", "next"))

FLAG_KEYS: Keys = tuple((name,) for name in FLAGS)
DONE, TERMINATED, TRUNCATED = (("next", name) for name in FLAGS)
REWARD: Key = ("next", "reward")

TERMINAL_WARNING = (
    "The env resets within its step, before it shows how an episode ended. So rendered clips lack "
    "their terminal frames, and a terminal observation is marked missing unless the env gives it, "
    "as Stable-Baselines3's do. With a Gymnasium vector env, use autoreset_mode=DISABLED; on Isaac "
    "Lab 3, set compute_final_obs; to a LoopRecorder, pass final_observation=."
)
AUTORESET_ADVICE = (
    "Say what the env does when an episode ends: autoreset='same_step' if it resets within that "
    "step, 'next_step' if its next step is the reset, or 'none' if it waits for a reset."
)


class Objects(list[Any]):
    """A value that is one Python object per sub-env."""


@dataclass
class Source:
    """An env, as far as recording goes. The flag and reward keys start with ``"next"``.

    An adapter adds to the keys as it meets new ones, such as those of an agent that joins.
    """

    batch: tuple[int, ...] = ()
    done_keys: Keys = ()
    terminated_keys: Keys = ()
    reward_keys: Keys = ()
    # The terms of the reward, if the env lists them.
    term_keys: Keys = ()
    # Flags that say why an episode ended, if the env lists those.
    cause_keys: Keys = ()
    action_keys: Keys = ()
    observation_keys: frozenset[Key] = frozenset()
    # The observations that can be filmed without being asked about, with their layouts.
    cameras: Mapping[Key, str] = field(default_factory=dict)
    # Keys that the policy may write even though the env also returns them.
    input_keys: frozenset[Key] = frozenset()
    # Keys whose values have no fixed shape, and are stored as JSON.
    object_keys: frozenset[Key] = frozenset()
    # Flags and rewards that come as one number per sub-env, which is stored with a last axis of 1.
    scalar_keys: frozenset[Key] = frozenset()
    # True if a step has only "terminated" and "truncated", and a reset no flags. The worker then
    # adds the others, as TorchRL has them.
    lacks_done: bool = False
    # None if neither the env nor its user has said.
    autoreset: Autoreset | None = "none"
    # False if "terminated" only reports a success, after which the episode may go on.
    ends_at_termination: bool = True
    # True if the adapter also tells of the env's own resets, as TorchRL's hooks do.
    announces_resets: bool = False
    # True if nothing obliges an env that resets within its step to give the final observation.
    may_lack_final: bool = False
    # Observations that a terminal step has only a stand-in for, although the env waits for a reset.
    blanked_keys: frozenset[Key] = frozenset()
    # True if the simulator has been reset by the end of a terminal step, whatever `autoreset` says.
    resets_early: bool = False
    # False where the user cannot help a missing terminal frame or observation, so none is reported.
    warns_of_terminal_frames: bool = True
    warns_of_terminal_observations: bool = True
    fps: float | None = None
    # False if reading a reset's mask would make the env wait for a device.
    resets_on_host: bool = True
    is_on_cuda: bool = False
    # True if the steps are a collector's batches or rollouts, which have no resets of their own.
    is_rollouts: bool = False
    # True for TorchRL's rollouts. One that doesn't go on from the one before begins at a reset, as
    # `rollout()` does, and a finished sub-env's rows may be filled by repeating its last step.
    is_torchrl_rollouts: bool = False
    # Draws the given sub-envs as they are now.
    render: Callable[[Sequence[int]], Any] | None = None
    # Whether to film what ``render`` draws even if there are pictures among the observations.
    prefers_render: bool = False
    # Makes the tracker of the env's starts and poses, from ``state=`` and ``replay=``.
    track: Callable[[State | None, bool], Tracker] | None = None
    # The nested groups with batch axes of their own, such as agents. The adapter adds to it.
    groups: dict[Key, dict[str, Any]] = field(default_factory=dict)
    # What goes into a recording's header.
    description: dict[str, Any] = field(default_factory=dict)

    @property
    def env_count(self) -> int:
        return math.prod(self.batch)

    @property
    def flag_keys(self) -> Keys:
        """The keys from which episodes and their returns are worked out."""
        truncated = (TRUNCATED,) if self.lacks_done else ()
        return (*self.done_keys, *self.terminated_keys, *truncated, *self.reward_keys)

    @property
    def ending_keys(self) -> Keys:
        """The flags that end an episode, as the env's thread has them."""
        is_either = self.lacks_done and self.ends_at_termination
        return (TERMINATED, TRUNCATED) if is_either else self.done_keys

    @property
    def known_keys(self) -> Keys:
        """The keys that a step is known to have before there has been one."""
        return (*self.observation_keys, *self.action_keys, *self.flag_keys)

    @property
    def hides_terminal_pose(self) -> bool:
        """Whether the simulator is in its next episode by the end of a terminal step."""
        return self.resets_early or self.autoreset == "same_step"

    @property
    def may_lack_terminal(self) -> bool:
        is_unsure = self.may_lack_final or self.announces_resets
        return (self.autoreset == "same_step" and is_unsure) or bool(self.blanked_keys)

    def is_term(self, key: Key) -> bool:
        """Whether a step's key is a term of the reward, by the env's list or Gymnasium's custom."""
        is_info = len(key) == 2 and key[0] == "next" and key[1:] not in self.observation_keys
        is_named = is_info and is_gymnasium_term(key[1]) and key not in self.reward_keys
        return is_named or key in self.term_keys

    def hides_terminal(self, key: Key) -> bool:
        """Whether a terminal step's output under this key is not the terminal value."""
        if key[: len(POSE)] == POSE:
            return self.hides_terminal_pose
        is_observed = key in self.observation_keys and key[-1] not in FLAGS
        return key in self.blanked_keys or (is_observed and self.autoreset == "same_step")


def _named(keys: Sequence[Key], name: str) -> Keys:
    return tuple(("next", *key) for key in keys if key[-1] == name)


def name_flags(done_keys: Sequence[Key], reward_keys: Sequence[Key]) -> dict[str, Any]:
    """Return a source's flag and reward keys. As in TorchRL, root flags outrank nested ones."""
    if ("done",) in done_keys:
        done_keys = [key for key in done_keys if len(key) == 1]
    return {
        "done_keys": _named(done_keys, "done"),
        "terminated_keys": _named(done_keys, "terminated"),
        "reward_keys": _named(reward_keys, "reward")
        or tuple(("next", *key) for key in reward_keys),
    }


class Lanes:
    """The sub-envs that a recorder follows. Each is a lane, numbered in the order of ``envs``."""

    def __init__(self, batch: tuple[int, ...], envs: Sequence[int] | None) -> None:
        self.batch = batch
        self.total = math.prod(batch)
        if envs is not None and max(envs) >= self.total:
            raise InputError(
                f"envs={list(envs)} is out of range: the env has {self.total} sub-env(s), "
                "numbered from 0. The same holds for episode_envs."
            )
        self.envs = tuple(range(self.total) if envs is None else envs)
        self.count = len(self.envs)
        self.is_everything = self.envs == tuple(range(self.total))
        first, stop = self.envs[0], self.envs[0] + self.count
        # Neighbouring sub-envs are picked as a view, which launches nothing on a device.
        self.span = slice(first, stop) if self.envs == tuple(range(first, stop)) else None
        self._indices: dict[object, Value] = {}  # `envs` as a tensor, by device.

    def pick(self, value: Value) -> Value:
        """Return the lanes of ``[*batch, ...]`` as ``[count, ...]``, on the value's own device."""
        if len(self.batch) != 1:
            value = value.reshape(self.total, *value.shape[len(self.batch) :])
        return self.pick_flat(value)

    def pick_flat(self, value: Value) -> Value:
        """Return the lanes of ``[total, ...]`` as ``[count, ...]``."""
        if self.is_everything:
            return value
        if self.span is not None:
            return value[self.span]
        if not is_tensor(value):
            return value[list(self.envs)]
        if value.device not in self._indices:
            self._indices[value.device] = as_tensor(self.envs).to(value.device, non_blocking=True)
        return value.detach()[self._indices[value.device]]
