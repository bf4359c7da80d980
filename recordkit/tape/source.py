"""What an adapter tells a recorder about its env."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from recordkit._base.dtypes import Array, Key

# How a batched env that resets itself treats the observation of a terminal step:
#   "native"     it holds the next episode's first observation (Isaac Lab)
#   "same_step"  it is blanked, and render() already shows the next episode
#   "next_step"  it is blanked and comes with the reset instead; the real first one comes as a step
# For rollouts the last two mean what they do in Gymnasium, and "unknown" leaves it to the data.
Autoreset = Literal["none", "native", "same_step", "next_step", "unknown"]

# One reset or step, as keys and their values. In a step, the env's outputs are under "next". A
# value is an array or a tensor [*batch, ...], or Objects. Passing the same tuple of keys each time
# saves working out the copy plan again.
Keys = tuple[Key, ...]
Row = tuple[Keys, Sequence[Any]]


# The names of a step's own values. An entry of the same name gets a prefix.
RESERVED = frozenset(("action", "reward", "done", "terminated", "truncated", "next"))

TERMINAL_WARNING = (
    "The env resets within its step, before it shows how an episode ended. So rendered clips lack "
    "their terminal frames, and a terminal observation is marked missing unless the env gives it, "
    "as Stable-Baselines3's do. With a Gymnasium vector env, use autoreset_mode=DISABLED; on Isaac "
    "Lab 3, set compute_final_obs; to a LoopRecorder, pass final_observation=."
)
ROLLOUT_WARNING = (
    "In these rollouts an episode begins with the observation that the last one ended with, so "
    "terminal observations are marked missing. Say what the env does: autoreset='same_step' if it "
    "resets within its step, or 'next_step' if its next step is the reset, as in a Gymnasium "
    "vector env. Until then such a reset is stored as a step."
)


class Objects(list[Any]):
    """A value that is one Python object per sub-env."""


class Tracker(Protocol):
    """The source of what is needed to make an env's episodes again: their starts and poses.

    Masks are flat, over all sub-envs.
    """

    # For the recording's header.
    description: dict[str, Any]
    # How each sub-env's episode began, as JSON, if that can be seen.
    starts: Array | None
    # Whether the key "observation" holds the pose too.
    pose_is_observed: bool

    def can_be_drawn(self, has_actions: bool) -> bool:
        """Whether the env has pictures, and these starts and poses are enough to draw them."""

    def on_resets(self, mask: Any) -> None:
        """The sub-envs in the mask, or all, have just begun an episode."""

    def on_joining(self) -> None:
        """Recording begins, perhaps in the middle of episodes."""

    def pose(self) -> Row:
        """The sub-envs as they are now."""

    def keep_last_poses(self) -> None:
        """From now on, read each sub-env's pose before it is reset, for ``last_pose``."""

    def last_pose(self, hidden: Any) -> tuple[Row, Any]:
        """The same, but for ``hidden`` as before their reset; and those where that wasn't seen."""


# Given the user's ``state=``, it starts to follow an env's starts and poses.
MakeTracker = Callable[[Any], Tracker]


@dataclass
class Source:
    """An env, as far as recording goes. The flag and reward keys start with ``"next"``.

    An adapter adds to the keys as it meets new ones, such as those of an agent that joins.
    """

    batch: tuple[int, ...] = ()
    done_keys: Keys = ()
    terminated_keys: Keys = ()
    reward_keys: Keys = ()
    action_keys: Keys = ()
    observation_keys: frozenset[Key] = frozenset()
    # The observations that can be filmed without being asked about, with their layouts.
    cameras: Mapping[Key, str] = field(default_factory=dict)
    # Keys that the policy may write even though the env also returns them.
    input_keys: frozenset[Key] = frozenset()
    # The dtypes that values are converted to, so that 1 and then 0.5 are one column.
    dtypes: Mapping[Key, Any] = field(default_factory=dict)
    # Keys that usually come as one number per sub-env, which is stored with a last axis of 1.
    scalar_keys: frozenset[Key] = frozenset()
    autoreset: Autoreset = "none"
    # Whether an episode's last observation may never be shown.
    may_lack_terminal: bool = False
    fps: float | None = None
    # False if reading a reset's mask would make the env wait for a device.
    resets_on_host: bool = True
    # True if the steps are a collector's batches or rollouts, which have no resets of their own.
    is_rollouts: bool = False
    # True if rollouts may fill a finished sub-env's rows by repeating its last step.
    may_be_padded: bool = False
    # Draws the given sub-envs as they are now.
    render: Callable[[Sequence[int]], Any] | None = None
    # Whether to film what ``render`` draws even if there are pictures among the observations.
    prefers_render: bool = False
    track: MakeTracker | None = None
    # The nested groups with batch axes of their own, such as agents. The adapter adds to it.
    groups: dict[Key, dict[str, Any]] = field(default_factory=dict)
    # What goes into a recording's header.
    description: dict[str, Any] = field(default_factory=dict)

    @property
    def flag_keys(self) -> Keys:
        """The keys from which episodes and their returns are worked out."""
        return (*self.done_keys, *self.terminated_keys, *self.reward_keys)


def _named(keys: Sequence[Key], name: str) -> Keys:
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
