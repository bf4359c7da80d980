"""Follows an env's starts and poses, so that its episodes can be made again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, stack
from recordkit._base.dtypes import Array, Key
from recordkit._base.values import is_instance, is_tensor
from recordkit.errors import InputError
from recordkit.simulation import recipes, trees
from recordkit.simulation.layers import base_of, is_gymnasium, is_vector
from recordkit.simulation.poses import Poses, State, UsersPoses, poses_of, remember_state
from recordkit.simulation.starts import Watch, has_start
from recordkit.store.format import POSE
from recordkit.tape.rows import extended
from recordkit.tape.source import Row

_POSE_KEYS = (POSE,)
_NO_POSE: Row = ((), ())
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
    seeds_apart: bool = False,
) -> Callable[[State | None], EnvTracker]:
    """A ``Source.track`` that doesn't keep the env alive."""
    reference = weakref.ref(env)
    return lambda state: EnvTracker(find(reference()), batch, state, seeds_apart)


def _is_in_other_processes(base: Any) -> bool:
    is_pool = not {"parent_pipes", "remotes"}.isdisjoint(getattr(base, "__dict__", ()))
    return is_pool or is_instance(base, "torchrl.envs", "ParallelEnv")


def _renders(base: Any) -> bool:
    """Whether a Gymnasium env gives pictures once it is made with ``render_mode="rgb_array"``."""
    if not (is_gymnasium(base) or is_vector(base)):
        return False
    return "rgb_array" in (base.metadata.get("render_modes") or ())


class EnvTracker:
    """A ``Tracker`` of the simulators that are in this process.

    ``seeds_apart`` is for TorchRL, whose ``set_seed`` is a reset of its own.
    """

    def __init__(
        self,
        simulators: Sequence[WrappedSimulator],
        batch: tuple[int, ...],
        state: State | None,
        seeds_apart: bool = False,
    ) -> None:
        bases = [base_of(each.env) for each in simulators]
        self._batch, self._seeds_apart = batch, seeds_apart
        self._bases = [weakref.ref(each) for each in bases]
        self._is_by_lane = len(bases) == np.prod(batch) and all(map(has_start, bases))
        self._watches = [Watch.of(each) for each in bases] if self._is_by_lane else []
        self._poses = self._choose_poses(bases, state)
        # Each sub-env has its own, since it holds views of that env's arrays.
        self._readers: list[Any] = [self._poses if state else each.poses for each in self._watches]
        self._is_lone_array = bool(self._poses and not state and len(bases) == 1)
        self._size: tuple[int, ...] | None = None
        # For each lane: the count of its env's resets when its episode began, and that start.
        self._counts = [-1] * len(self._watches)
        self.starts = np.full(batch, b"{}", object) if self._watches else None
        self._flat_starts: Any = None if self.starts is None else self.starts.reshape(-1)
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
        self.pose_is_observed = bool(self._poses and self._poses.is_observed and is_plain)
        self.description: dict[str, Any] = {
            "recipes": found[:1] if found[1:] == found[:-1] else found,
            "pose": self._poses and self._poses.name,
            "in_other_processes": is_apart,
        }

    def can_be_drawn(self, has_actions: bool) -> bool:
        can_be_made_again = self._poses is not None or (self.starts is not None and has_actions)
        is_described = bool(self.description["recipes"])
        return can_be_made_again and is_described and all(_renders(it()) for it in self._bases)

    # Starts.

    def on_resets(self, mask: Value | None) -> None:
        if not self._watches:
            return
        lanes = range(len(self._watches)) if mask is None else as_numpy(mask).nonzero()[0].tolist()
        for lane in lanes:
            watch, before = self._watches[lane], self._counts[lane]
            # A wrapper may begin an episode without a reset of the base env.
            start = watch.start if watch.count != before else b""
            if self._seeds_apart and start and watch.count - before > 1:
                seed, earlier_seed = watch.seeds
                if seed is None and earlier_seed is not None:
                    start += b',"set_seed":%d' % earlier_seed
            scene = watch.scene_entry()
            self._flat_starts[lane] = b"{%s,%s}" % (start, scene) if start and scene else (
                b"{%s}" % (start or scene)
            )  # fmt: skip
            self._counts[lane] = watch.count

    def on_joining(self) -> None:
        self.on_resets(np.array(self._counts) < 0)

    # Poses.

    def pose(self) -> Row:
        poses = self._poses
        if poses is None:
            return _NO_POSE
        if self._batch and self._is_by_lane:
            return self._stacked(self._each_pose())
        pose = poses.read(self._bases[0]() if self._bases else None)
        if self._is_lone_array and pose.shape == self._size:
            return _POSE_KEYS, (pose,)
        return self._row(pose)

    def _each_pose(self) -> list[Any]:
        return [each.read(base()) for each, base in zip(self._readers, self._bases, strict=True)]

    def keep_last_poses(self) -> None:
        if self._batch and self._poses is not None:
            for watch, reader in zip(self._watches, self._readers, strict=True):
                watch.reads_last_pose = reader

    def last_pose(self, hidden: Value) -> tuple[Row, Value | None]:
        poses = self._poses
        if poses is None or not (self._batch and self._is_by_lane):
            return self.pose(), hidden
        found, unseen = self._each_pose(), as_numpy(hidden).copy()
        for lane in unseen.nonzero()[0].tolist():
            watch = self._watches[lane]
            if (
                watch.count == self._counts[lane] + 1
                and watch.reads_last_pose is self._readers[lane]
            ):
                found[lane], unseen[lane] = watch.last_pose, False
        return self._stacked(found), unseen

    def _stacked(self, found: list[Any]) -> Row:
        if isinstance(self._poses, UsersPoses):
            rows = [self._leaves(each) for each in found]
            columns = zip(*(values for _, values in rows), strict=True)
            joined = [stack(list(each)) for each in columns]
            return rows[0][0], [each.reshape(*self._batch, *each.shape[1:]) for each in joined]
        try:
            return self._row(np.array(found).reshape(*self._batch, -1))
        except ValueError:  # The sub-envs have different bodies.
            return _NO_POSE

    def _row(self, pose: Any) -> Row:
        if isinstance(self._poses, UsersPoses):
            return self._leaves(pose)
        if pose.shape != self._size:
            # An env may load another model at a reset, but a column has one shape.
            if self._size is not None or not pose.ndim:
                return _NO_POSE
            self._size = pose.shape
        return _POSE_KEYS, (pose,)

    def _leaves(self, state: Any) -> Row:
        leaves: dict[Key, Array] = {}
        for key, leaf in trees.leaves(state, POSE):
            leaves[key] = leaf if is_tensor(leaf) else np.asarray(leaf)
            if not is_tensor(leaf) and leaves[key].dtype.kind not in "biuf":
                raise InputError(
                    f"The first function of state= returned a {type(leaf).__name__}. It must "
                    "return numbers, arrays or tensors, or dicts or tuples of them."
                )
        return extended((), tuple(leaves)), list(leaves.values())
