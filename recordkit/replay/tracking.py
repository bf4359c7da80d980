"""Follows an env's starts and poses, so that its episodes can be made again."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, stack
from recordkit._base.dtypes import Array, Key
from recordkit._base.values import is_instance, is_tensor
from recordkit.errors import InputError
from recordkit.replay import recipes, trees
from recordkit.replay.layers import base_of, is_gymnasium, is_vector, layers
from recordkit.replay.poses import (
    DmControl,
    Mujoco,
    Poses,
    State,
    UsersPoses,
    poses_of,
    remember_state,
)
from recordkit.replay.starts import UNKNOWN_START, Watch, beginning_of, has_start
from recordkit.store.format import POSE

Pose = dict[Key, Value]
# The wrappers under which an observation is still the base env's.
_KEEP_OBSERVATIONS = ("TimeLimit", "ClipAction", "RescaleAction", "ClipReward", "NormalizeReward")


@dataclass(frozen=True)
class WrappedSimulator:
    """One sub-env, or a whole batch that cannot be taken apart, with what is around it."""

    env: Any
    outer: Sequence[Any] = ()
    repeat: int = 1


def simulators_of(env: Any, outer: Sequence[Any] = (), repeat: int = 1) -> list[WrappedSimulator]:
    """The sub-envs of a Gymnasium or Stable-Baselines3 batch in this process, or else the env."""
    base = base_of(env)
    is_batch = is_vector(base) or is_instance(base, "stable_baselines3.common.vec_env", "VecEnv")
    subs = vars(base).get("envs") if is_batch else None
    if not isinstance(subs, list | tuple):
        return [WrappedSimulator(env, outer, repeat)]
    around = [*recipes.wrappers_of(env), *outer]
    return [WrappedSimulator(each, around, repeat) for each in subs]


def tracker_for(
    env: Any,
    batch: tuple[int, ...],
    find: Callable[[Any], list[WrappedSimulator]] = simulators_of,
    **traits: bool,
) -> Callable[[State | None], Tracker]:
    """A ``Source.track`` that doesn't keep the env alive."""
    reference = weakref.ref(env)
    return lambda state: Tracker(find(reference()), batch, state, **traits)


def _is_in_other_processes(base: Any) -> bool:
    is_pool = not {"parent_pipes", "remotes"}.isdisjoint(getattr(base, "__dict__", ()))
    return is_pool or is_instance(base, "torchrl.envs", "ParallelEnv")


def _renders(base: Any) -> bool:
    """Whether a Gymnasium env gives pictures once it is made with ``render_mode="rgb_array"``."""
    if not (is_gymnasium(base) or is_vector(base)):
        return False
    return "rgb_array" in (base.metadata.get("render_modes") or ())


def _passes_resets_on(env: Any) -> bool:
    """Whether each reset of a Gymnasium env is one of its base env, with the same arguments."""
    if not is_gymnasium(env):
        return False
    gymnasium, base = sys.modules["gymnasium"], base_of(env)
    plain = (gymnasium.Wrapper.reset, gymnasium.ObservationWrapper.reset)
    for layer in layers(env):
        if layer is base:
            return True
        kind = type(layer)
        is_known = kind.__module__.startswith(
            ("gymnasium.wrappers.", "stable_baselines3.common.mon")
        )
        if hasattr(kind, "_recorders") or getattr(kind, "reset", None) in plain:
            continue
        if not is_known or kind.__name__ in ("AtariPreprocessing", "Autoreset"):
            return False
    return False


class Tracker:
    """The follower of an env's starts and poses, for the simulators that are in this process.

    Masks are flat, over all sub-envs. ``seeds_apart`` is for TorchRL, whose ``set_seed`` is a reset
    of its own. With ``sees_resets`` the adapter calls ``before_reset`` for every reset.
    """

    def __init__(
        self,
        simulators: Sequence[WrappedSimulator],
        batch: tuple[int, ...],
        state: State | None,
        seeds_apart: bool = False,
        sees_resets: bool = False,
    ) -> None:
        bases = [base_of(each.env) for each in simulators]
        self._batch, self._seeds_apart = batch, seeds_apart
        self._bases = [weakref.ref(base) for base in bases]
        self._is_by_lane = len(bases) == np.prod(batch) and all(map(has_start, bases))
        self._watches = [Watch.of(base) for base in bases] if self._is_by_lane else []
        are_plain = all(_passes_resets_on(each.env) for each in simulators)
        self._needs_hooks = bool(batch) or not (sees_resets and are_plain)
        self._poses = self._choose_poses(bases, state)
        # Each sub-env has its own, since it holds views of that env's arrays.
        self._readers: list[Any] = [self._poses if state else each.poses for each in self._watches]
        # How each sub-env's episode began, as JSON, if that can be seen.
        self.starts: Array | None = np.full(batch, UNKNOWN_START, object) if self._watches else None
        self._flat_starts: Any = None if self.starts is None else self.starts.reshape(-1)
        # For each lane, the count of its simulator's resets when its start was taken.
        self._counts = np.full(len(self._watches), -1)
        # For each lane, a count that goes up when a step resets its simulator. Resets from outside
        # are left out, since one would be taken for that of the step after it.
        self._self_resets = np.full(len(self._watches), -1)
        # The same, where a wrapper may keep a reset from the simulator.
        may_hide_resets = bool(self._watches) and not are_plain
        self.reset_counts = self._self_resets.reshape(batch) if may_hide_resets else None
        # The lanes whose simulator has been reset since.
        self.pending: set[int] = set()
        # The poses that the simulators had before they were reset within the latest step.
        self._last_poses: dict[int, Any] = {}
        self._taken: tuple[int, list[int]] = (-1, [])
        self._seen_beginning: tuple[int, bytes] | None = None
        is_known = self._is_by_lane or (len(bases) == 1 and (self._poses or is_vector(bases[0])))
        is_apart = any(map(_is_in_other_processes, bases))
        self._describe(simulators if is_known and not is_apart else (), is_apart)

    def _choose_poses(self, bases: Sequence[Any], state: State | None) -> Poses | None:
        if len(bases) > 1 and not self._is_by_lane:
            return None
        if state is not None:
            for base in bases:
                remember_state(base, state)
            return UsersPoses(state)
        is_alike = len(set(map(type, bases))) == 1
        return poses_of(bases[0]) if is_alike else None

    def _describe(self, simulators: Sequence[WrappedSimulator], is_apart: bool) -> None:
        found = [recipes.describe(each.env, each.outer, each.repeat) for each in simulators]
        names = [wrapper["name"] for each in found for wrapper in each["wrappers"]]
        is_plain = not self._seeds_apart and all(name in _KEEP_OBSERVATIONS for name in names)
        # Whether the key "observation" holds the pose too.
        self.pose_is_observed = bool(self._poses and self._poses.is_observed and is_plain)
        # For the recording's header.
        self.description: dict[str, Any] = {
            "recipes": found[:1] if found[1:] == found[:-1] else found,
            "pose": self._poses and self._poses.name,
            "in_other_processes": is_apart,
        }

    def can_be_drawn(self, has_actions: bool) -> bool:
        """Whether the env has pictures, and these starts and poses are enough to draw them."""
        can_be_made_again = self._poses is not None or (self.starts is not None and has_actions)
        is_described = bool(self.description["recipes"])
        return can_be_made_again and is_described and all(_renders(it()) for it in self._bases)

    # Starts.

    def watch(self) -> None:
        """From now on, see the resets that the adapter cannot."""
        for lane, watch in enumerate(self._watches) if self._needs_hooks else ():
            watch.hold(self, partial(self.pending.add, lane))

    def stop_watching(self) -> None:
        for watch in self._watches:
            watch.let_go(self)

    def before_reset(self, seed: Any, options: Any) -> None:
        if self._watches and not self._needs_hooks:
            watch = self._watches[0]
            self._seen_beginning = watch.count, beginning_of(watch.base(), seed, options)

    def on_resets(self, mask: Value | None) -> None:
        """The sub-envs in the mask, or all, have just begun an episode."""
        if self._watches:
            every = range(len(self._watches))
            self._take_starts(every if mask is None else as_numpy(mask).nonzero()[0].tolist())

    def _take_starts(self, lanes: Sequence[int], is_in_step: bool = False) -> None:
        for lane in lanes:
            watch, beginning = self._watches[lane], b""
            resets = watch.count - self._counts.item(lane)
            if self._seen_beginning is not None:
                (count, beginning), self._seen_beginning = self._seen_beginning, None
                resets = watch.count - count
            if resets:  # Else a wrapper has begun an episode without a reset of the simulator.
                beginning = watch.beginning
                if is_in_step and self.reset_counts is not None:
                    self._self_resets[lane] += 1
            if self._seeds_apart and beginning and resets > 1:
                seed, set_seed = watch.seeds  # TorchRL's set_seed is a reset of its own.
                if seed is None and set_seed is not None:
                    beginning += b',"set_seed":%d' % set_seed
            scene = watch.scene_entry()
            comma = b"," if beginning and scene else b""
            self._flat_starts[lane] = b"{%s%s%s}" % (beginning, comma, scene)
            self._counts[lane] = watch.count
            self.pending.discard(lane)

    def on_step(self, env_step: int, begins: Array | None) -> None:
        """The env has stepped, and the sub-envs in ``begins``, if known, have reset themselves."""
        if not self._watches:
            return
        self._last_poses = {
            lane: watch.last_pose
            for lane in self.pending
            if (watch := self._watches[lane]).count == self._counts[lane] + 1
            and watch.reads_last_pose is self._readers[lane] is not None
        }
        if begins is not None:
            taken = self._taken[1] if self._taken[0] == env_step else ()
            lanes = [lane for lane in begins.nonzero()[0].tolist() if lane not in taken]
            self._take_starts(lanes, is_in_step=True)

    def on_made_step(self, env_step: int) -> None:
        """The same for a made step, which may yet leave the step to the general path."""
        self._taken = env_step, [*self.pending]
        self._take_starts(self._taken[1], is_in_step=True)

    def on_joining(self) -> None:
        """Recording begins, perhaps in the middle of episodes."""
        self.on_resets(self._counts < 0)

    # Poses.

    def pose(self) -> Pose:
        """The sub-envs as they are now."""
        poses = self._poses
        if poses is None:
            return {}
        if self._batch and self._is_by_lane:
            return self._stacked(self._each_pose())
        pose = poses.read(self._bases[0]() if self._bases else None)
        return self._leaves(pose) if isinstance(poses, UsersPoses) else {POSE: pose}

    def pose_reader(
        self, may_be_bytes: bool
    ) -> tuple[Callable[[], Any], dict[Key, tuple[Any, ...]]]:
        """A quick function that does as ``pose``, and the path to each key within its result."""
        pose = self.pose()
        if not pose or isinstance(self._poses, UsersPoses | DmControl):
            return self.pose, {key: (key,) for key in pose}
        assert self._poses is not None
        bases = [weakref.proxy(base()) for base in self._bases]
        if may_be_bytes and isinstance(self._poses, Mujoco):
            return partial(self._poses.read_bytes, *bases), {POSE: ()}
        read = partial(self._poses.read, *bases)
        by_lane = operator.methodcaller("reshape", pose[POSE].shape)
        return read, {POSE: (by_lane,) if self._batch and self._is_by_lane else ()}

    def _each_pose(self) -> list[Any]:
        return [each.read(base()) for each, base in zip(self._readers, self._bases, strict=True)]

    @property
    def keeps_last_poses(self) -> bool:
        return any(watch.reads_last_pose is not None for watch in self._watches)

    def keep_last_poses(self) -> None:
        """From now on, read each sub-env's pose before it is reset, for ``last_pose``."""
        if self._batch and self._poses is not None:
            for watch, reader in zip(self._watches, self._readers, strict=True):
                watch.reads_last_pose = reader

    def last_pose(self) -> tuple[Pose, Array] | None:
        """The poses from before the resets within the latest step, and the lanes that have one."""
        if not self._last_poses:
            return None
        model = next(iter(self._last_poses.values()))
        lanes = range(len(self._watches))
        poses = self._stacked([self._last_poses.get(lane, model) for lane in lanes])
        return poses, np.isin(lanes, list(self._last_poses)).reshape(self._batch)

    def _stacked(self, poses: list[Any]) -> Pose:
        if isinstance(self._poses, UsersPoses):
            rows = [self._leaves(pose) for pose in poses]
            joined = {key: stack([row[key] for row in rows]) for key in rows[0]}
            return {key: it.reshape(*self._batch, *it.shape[1:]) for key, it in joined.items()}
        try:
            return {POSE: np.array(poses).reshape(*self._batch, -1)}
        except ValueError:  # The sub-envs have different bodies.
            return {}

    def _leaves(self, state: Any) -> Pose:
        leaves: Pose = {}
        for key, leaf in trees.leaves(state, POSE):
            leaves[key] = leaf if is_tensor(leaf) else np.asarray(leaf)
            if not is_tensor(leaf) and leaves[key].dtype.kind not in "biuf":
                raise InputError(
                    f"The first function of state= returned a {type(leaf).__name__}. It must "
                    "return numbers, arrays or tensors, or dicts or tuples of them."
                )
        return leaves
