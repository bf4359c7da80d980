"""Follows an env's starts, poses and worlds, so that its episodes can be made again."""

from __future__ import annotations

import base64
import json
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, as_numpy, stack
from recordkit._base.dtypes import Array, Key
from recordkit._base.values import is_instance, is_tensor
from recordkit.errors import InputError, ReplayError
from recordkit.replay import recipes, trees
from recordkit.replay.layers import base_of, is_gymnasium, is_vector, layers
from recordkit.replay.libraries import poses_of
from recordkit.replay.libraries.mjlab import Mjlab
from recordkit.replay.libraries.mujoco import Mujoco
from recordkit.replay.models import ModelFiles
from recordkit.replay.poses import Poses, State, UsersPoses, remember_state
from recordkit.replay.starts import UNKNOWN_START, Beginnings, Watch, has_start, hook
from recordkit.replay.worlds import UNCHANGED, Attributes, Edits, World, as_json
from recordkit.store.format import POSE

Pose = dict[Key, Value]
# The wrappers under which an observation is still the base env's.
_KEEP_OBSERVATIONS = ("TimeLimit", "ClipAction", "RescaleAction", "ClipReward", "NormalizeReward")
# The changes to a world that one start may hold, and those that are repeated with every step.
_MAX_START_BYTES, _MAX_STEP_BYTES = 2 << 20, 4 << 10


@dataclass(frozen=True)
class WrappedSimulator:
    """One sub-env, or a whole batch that cannot be taken apart, with what is around it."""

    env: Any
    outer: Sequence[Any] = ()
    repeat: int = 1

    @property
    def base(self) -> Any:
        return base_of(self.env)


Find = Callable[[Any], list[WrappedSimulator]]


def simulators_of(env: Any, outer: Sequence[Any] = (), repeat: int = 1) -> list[WrappedSimulator]:
    """The sub-envs of a Gymnasium or Stable-Baselines3 batch in this process, or else the env."""
    base = base_of(env)
    if not (is_vector(base) or is_instance(base, "stable_baselines3.common.vec_env", "VecEnv")):
        return [WrappedSimulator(env, outer, repeat)]
    subs, around = vars(base).get("envs"), [*recipes.wrappers_of(env), *outer]
    return [
        WrappedSimulator(it, around, repeat)
        for it in (subs if isinstance(subs, list | tuple) else [base])
    ]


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
    """The follower of an env's starts, poses and worlds. Masks are flat, over all sub-envs.

    Its arrays have JSON for each sub-env, and change only in place.
    """

    # Whether `after_step` has anything to do. `before_step` has if there are `worlds`.
    is_checked_after_steps = False
    # Whether the key "observation" holds the pose too, and whether the env can give pictures.
    pose_is_observed = renders = keeps_last_poses = False

    def __init__(self, batch: tuple[int, ...]) -> None:
        self._batch = batch
        # How each episode began, if that can be seen.
        self.starts: Array | None = None
        # The same with the world that its first step found, if that was another.
        self.amended: Array = np.full(batch, b"", object)
        # The worlds before and after the latest step, if either was not that of the start.
        self.notes: Array = np.full(batch, b"", object)
        # Whether those two have ever had anything.
        self.has_notes = False
        # Counts that go up when a step resets a simulator, if a wrapper may keep resets from it.
        # Resets from outside are left out, since one would be taken for that of the step after it.
        self.reset_counts: Array | None = None
        # The lanes whose simulator has been reset since their start was taken.
        self.pending: set[int] = set()
        self.models = ModelFiles()
        # Each simulator's, if it is in this process and is followed.
        self.worlds: list[World] = []

    @property
    def notes_may_come(self) -> bool:
        return not self.has_notes and (bool(self.worlds) or self.is_checked_after_steps)

    def _keep_starts(self, may_hide_resets: bool) -> None:
        self.starts = np.full(self._batch, UNKNOWN_START, object)
        self.reset_counts = np.full(self._batch, -1) if may_hide_resets else None

    def _describe(
        self, found: list[recipes.Recipe], pose: str | None, names: Mapping[str, list[str]]
    ) -> None:
        # For the recording's header.
        self.description: dict[str, Any] = {
            "recipes": found[:1] if found[1:] == found[:-1] else found,
            "pose": pose,
        }
        self.names = names if all(map(recipes.keeps_layout, found)) else {}

    def obstacle(self, has_actions: bool) -> str | None:
        """Why its episodes cannot be drawn later, and what to pass, if they cannot."""
        found, pose = self.description["recipes"], self.description["pose"]
        if found and all("view" in recipe for recipe in found):
            return None
        if pose is None and (self.starts is None or not has_actions):
            lack = (
                "its actions are not stored" if self.starts is not None else "its resets are hidden"
            )
            return f"{lack}. Pass state=(get, set) to keep the simulator's state"
        if not self.renders and pose != "state":
            return "the env has no render mode 'rgb_array'. Give it one"
        return None

    @property
    def needs_env(self) -> bool:
        """Whether drawing takes the user's ``make_env``."""
        recipe, pose = (self.description["recipes"] or [{}])[0], self.description["pose"]
        try:
            if "view" not in recipe:
                recipes.check(recipe, recipes.registered_spec(recipe), not pose, {})
        except ReplayError:
            return True
        return False

    def watch(self) -> None:
        """From now on, see the resets that the adapter cannot."""

    def stop_watching(self) -> None:
        """Leave the env's classes as they were."""

    def before_reset(self, seed: Any, options: Any) -> None:
        """The adapter is about to make this reset."""

    def on_resets(self, mask: Value | None) -> None:
        """The sub-envs in the mask, or all, have just begun an episode."""

    def on_joining(self) -> None:
        """Recording begins, perhaps in the middle of episodes."""

    def before_step(self) -> None:
        """The env is about to step."""

    def on_step(self, env_step: int, begins: Array | None) -> None:
        """The env has stepped, and the sub-envs in ``begins``, if known, have reset themselves."""

    def on_made_step(self, env_step: int) -> None:
        """Take the ``pending`` starts in a made step, which the general path may yet take."""

    def after_step(self) -> bool:
        """The rest of ``on_step``, for a made step. Returns whether the general path is needed."""
        return False

    def lines_after_step(self, bind: Callable[[Any], str]) -> list[str]:
        """That as lines for a made step, which ``bind`` gives the variables of."""
        return [f"if {bind(self.after_step)}(): return False"]

    def pose(self) -> Pose:
        """The sub-envs as they are now."""
        return {}

    def pose_reader(
        self, may_be_bytes: bool
    ) -> tuple[Callable[[], Any], dict[Key, tuple[Any, ...]]]:
        """A quick function that does as ``pose``, and the path to each key within its result."""
        return self.pose, {key: (key,) for key in self.pose()}

    def keep_last_poses(self) -> None:
        """From now on, read each sub-env's pose before a step resets it, for ``last_pose``."""

    def last_pose(self) -> tuple[Pose, Array | None] | None:
        """The poses from before the resets within the latest step, and the lanes that have one."""
        return None

    def _stacked(self, poses: Sequence[Pose]) -> Pose:
        try:
            joined = {key: stack([pose[key] for pose in poses]) for key in poses[0]}
        except ValueError:  # The sub-envs have different bodies.
            return {}
        return {key: it.reshape(*self._batch, *it.shape[1:]) for key, it in joined.items()}


class LocalTracker(Tracker):
    """The tracker of simulators that are in this process.

    Without ``keeps_replay`` it only counts resets. ``seeds_apart`` is for TorchRL, whose
    ``set_seed`` is a reset of its own. With ``sees_resets`` the adapter calls ``before_reset`` for
    every reset. ``is_apart`` says that the simulators are in workers that could not be reached.
    """

    def __init__(
        self,
        simulators: Sequence[WrappedSimulator],
        batch: tuple[int, ...],
        state: State | None,
        keeps_replay: bool = True,
        seeds_apart: bool = False,
        sees_resets: bool = False,
        is_apart: bool = False,
    ) -> None:
        super().__init__(batch)
        bases = [simulator.base for simulator in simulators]
        self._seeds_apart = seeds_apart
        self._bases = [weakref.ref(base) for base in bases]
        self._envs = [weakref.ref(simulator.env) for simulator in simulators]
        self._is_by_lane = len(bases) == np.prod(batch) and all(map(has_start, bases))
        self._watches = [Watch.of(base) for base in bases] if self._is_by_lane else []
        are_plain = all(_passes_resets_on(simulator.env) for simulator in simulators)
        self._needs_hooks = bool(batch) or not (sees_resets and are_plain)
        self._poses = self._choose_poses(bases, state) if keeps_replay and not is_apart else None
        # Each sub-env has its own, since it holds views of that env's arrays.
        self._readers: list[Any] = [self._poses if state else poses_of(base) for base in bases]
        if self._watches:
            self._keep_starts(may_hide_resets=not are_plain)
        self._flat_starts: Any = None if self.starts is None else self.starts.reshape(-1)
        # For each lane, the count of its simulator's resets when its start was taken.
        self._counts = np.full(len(self._watches), -1)
        # The poses that the simulators had before they were reset, and those of the latest step.
        self._coming_poses: dict[int, Any] = {}
        self._last_poses: dict[int, Any] = {}
        self._unhooks: list[Callable[[], object]] = []
        self._taken: tuple[int, list[int]] = (-1, [])
        self._seen_beginning: tuple[int, Beginnings] | None = None
        is_known = self._is_by_lane or (len(bases) == 1 and (self._poses or is_vector(bases[0])))
        is_described = is_known and keeps_replay and not is_apart
        self._follow(simulators if is_described else ())
        self.description["in_other_processes"] = is_apart
        self.renders = bool(bases) and all(map(_renders, bases))

    def _choose_poses(self, bases: Sequence[Any], state: State | None) -> Poses | None:
        if len(bases) > 1 and not self._is_by_lane:
            return None
        if state is not None:
            for base in bases:
                remember_state(base, state)
            return UsersPoses(state)
        is_alike = len(set(map(type, bases))) == 1
        return poses_of(bases[0]) if is_alike else None

    def _follow(self, simulators: Sequence[WrappedSimulator]) -> None:
        """Take the baseline of each simulator's world."""
        found, worlds = [], []
        for lane, simulator in enumerate(simulators):
            base, poses = simulator.base, self._poses and self._readers[lane]
            ignored = poses.ignored_attributes if poses else () if self._watches else None
            attributes = None if ignored is None else Attributes(base, ignored)
            recipe = recipes.within(
                recipes.describe(simulator.env), simulator.outer, simulator.repeat
            )
            if poses:
                worlds.append(poses.follow(base, attributes, self.models))
                recipe |= poses.describe(base, worlds[-1])
            elif attributes is not None:
                worlds.append(Edits(base, attributes))
            if attributes is not None:
                recipe["attributes"] = attributes.baseline
                if self._watches and (not poses or poses.has_own_settings):
                    self._watches[lane].attributes[id(self)] = attributes
                    weakref.finalize(self, self._watches[lane].attributes.pop, id(self))
            found.append(recipe)
        self.worlds = worlds if all(worlds) else []
        self.is_checked_after_steps = any(world.is_checked_after_steps for world in self.worlds)
        poses = self._poses
        names = poses_of(simulators[0].base) if simulators else None
        self._describe(
            found, poses.name if poses else None, names.names(simulators[0].base) if names else {}
        )
        wrappers = {wrapper["name"] for recipe in found for wrapper in recipe["wrappers"]}
        is_plain = not self._seeds_apart and wrappers.issubset(_KEEP_OBSERVATIONS)
        self.pose_is_observed = bool(poses and poses.is_observed and is_plain)

    # Starts.

    def watch(self) -> None:
        for lane, watch in enumerate(self._watches) if self._needs_hooks else ():
            watch.hold(self, partial(self._on_simulator_reset, lane))
        if not self.keeps_last_poses or self._unhooks:
            return
        if isinstance(self._poses, Mjlab):
            take = partial(self._coming_poses.__setitem__, 0)
            self._unhooks.append(self._poses.before_own_resets(self._bases[0](), take))
        for lane in range(len(self._watches)):
            self._unhooks.append(hook(self._envs[lane](), "reset", partial(self._take_reset, lane)))

    def stop_watching(self) -> None:
        for watch in self._watches:
            watch.let_go(self)
        while self._unhooks:
            self._unhooks.pop()()

    def _on_simulator_reset(self, lane: int) -> None:
        self.pending.add(lane)
        if self.worlds:
            self.worlds[lane].settle()

    def _take_reset(self, lane: int, reset: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Outside the sub-env's wrappers, which may change its world for the coming episode."""
        if self._watches[lane].count == self._counts[lane] > 0:
            self._coming_poses[lane] = self._readers[lane].read(self._bases[lane]())
            if self.worlds and not self.worlds[lane].is_fresh:
                self._note_after(lane)
        return reset(*args, **kwargs)

    @property
    def simulator_resets(self) -> int:
        return sum(watch.count for watch in self._watches)

    def before_reset(self, seed: Any, options: Any) -> None:
        if self._watches and not self._needs_hooks:
            watch = self._watches[0]
            self._seen_beginning = watch.count, watch.beginnings_for(seed, options)

    def on_resets(self, mask: Value | None) -> None:
        self._coming_poses.clear()
        if self._watches:
            every = range(len(self._watches))
            self._take_starts(every if mask is None else as_numpy(mask).nonzero()[0].tolist())

    def _take_starts(self, lanes: Sequence[int], is_in_step: bool = False) -> None:
        for lane in lanes:
            watch, beginnings = self._watches[lane], None
            resets = watch.count - self._counts.item(lane)
            if self._seen_beginning is not None:
                (count, beginnings), self._seen_beginning = self._seen_beginning, None
                resets = watch.count - count
                if self.worlds:
                    self.worlds[lane].settle()
            elif self.worlds and self.worlds[lane].is_lasting:
                self.worlds[lane].settle()  # The pose is read now, after any wrapper has set it.
            if resets:  # Else a wrapper has begun an episode without a reset of the simulator.
                beginnings = watch.beginnings
                if is_in_step and self.reset_counts is not None:
                    self.reset_counts.flat[lane] += 1
            entries = [beginnings[0], beginnings[1].get(id(self))] if beginnings else []
            if self._seeds_apart and entries and resets > 1:
                seed, set_seed = watch.seeds  # TorchRL's set_seed is a reset of its own.
                if seed is None and set_seed is not None:
                    entries.append(b'"set_seed":%d' % set_seed)
            if self.worlds:
                world = self.worlds[lane]
                world.at_start, world.needs_look, world.is_fresh = world.all_changes(), True, True
                if world.at_start != UNCHANGED:
                    entries.append(b'"world":' + _within(world.at_start, _MAX_START_BYTES))
            self._flat_starts[lane] = b"{%s}" % b",".join(filter(None, entries))
            self._counts[lane] = watch.count
            self.pending.discard(lane)

    def on_step(self, env_step: int, begins: Array | None) -> None:
        self._last_poses = self._coming_poses.copy()
        self._coming_poses.clear()
        if self._watches and begins is not None:
            taken = self._taken[1] if self._taken[0] == env_step else ()
            lanes = [lane for lane in begins.nonzero()[0].tolist() if lane not in taken]
            self._take_starts(lanes, is_in_step=True)
        self.after_step()

    def on_made_step(self, env_step: int) -> None:
        self._taken = env_step, [*self.pending]
        self._take_starts(self._taken[1], is_in_step=True)

    def on_joining(self) -> None:
        if self._watches:
            self._take_starts((self._counts < 0).nonzero()[0].tolist())

    # Worlds.

    def before_step(self) -> None:
        for world in self.worlds:
            if world.needs_look or not world.is_untouched():
                self._note_before(self.worlds.index(world))

    def _note_before(self, lane: int) -> None:
        world = self.worlds[lane]
        world.moved_to = b""
        if world.is_moved():
            pose = self._readers[lane].read(self._bases[lane]())
            world.moved_to = b',"%s"' % base64.b64encode(pose.tobytes())
        if world.is_fresh:
            # A wrapper outside the recorder may have randomised it since the reset.
            found, amended = world.all_changes(), b""
            if found != world.at_start:
                start = self._flat_starts[lane][1:-1]
                entries = (start, b'"then":' + _within(found, _MAX_START_BYTES))
                amended = self._flat_starts[lane] = b"{%s}" % b",".join(filter(None, entries))
                self.has_notes = True
            self.amended.flat[lane], world.is_fresh = amended, False
            world.before = world.at_start = found if world.is_lasting else UNCHANGED
        else:
            world.before = world.changes()
        self._note(lane, world.before if world.is_lasting else UNCHANGED)

    def after_step(self) -> bool:
        for world in self.worlds:
            if not world.is_fresh and (not world.is_unchanged_by_step() or world.needs_look):
                self._note_after(self.worlds.index(world))
        return bool(self._coming_poses)

    def lines_after_step(self, bind: Callable[[Any], str]) -> list[str]:
        """While no world changes, they make no call."""
        if self.has_notes or len(set(map(type, self.worlds))) != 1:
            return super().lines_after_step(bind)
        return [
            "is_changed = True",
            f"for world in {bind(self.worlds)}:",
            "    if world.is_fresh: continue",
            *(f"    {line}" for line in self.worlds[0].lines_after_step),
            "else: is_changed = False",
            f"if is_changed: {bind(self.after_step)}()",
            f"if {bind(self._coming_poses)}: return False",
        ]

    def _note_after(self, lane: int) -> None:
        if (world := self.worlds[lane]).is_lasting:
            self._note(lane, world.changes())
            world.settle()

    def _note(self, lane: int, after: bytes) -> None:
        world, note = self.worlds[lane], b""
        if world.before == after == world.at_start and not world.moved_to:
            world.needs_look = False
        else:
            sides = (
                b"null" if it == world.at_start else _within(it, _MAX_STEP_BYTES)
                for it in (world.before, after)
            )
            note = b"[%s,%s%s]" % (*sides, world.moved_to)
            world.needs_look = self.has_notes = True
        self.notes.flat[lane if self._is_by_lane else slice(None)] = note

    # Poses.

    def pose(self) -> Pose:
        poses = self._poses
        if poses is None:
            return {}
        if self._batch and self._is_by_lane:
            pairs = zip(self._readers, self._bases, strict=True)
            return self._stacked([self._leaves(reader.read(base())) for reader, base in pairs])
        return self._leaves(poses.read(self._bases[0]() if self._bases else None))

    def bytes_reader(self) -> Callable[[], bytes] | None:
        """A quick function that gives the bytes of one env's pose, unless that is the user's."""
        if isinstance(self._poses, UsersPoses):
            return None
        if type(self._poses) is Mujoco:
            return partial(self._poses.read_bytes, weakref.proxy(self._bases[0]()))
        return lambda: b"".join(leaf.tobytes() for leaf in self.pose().values())

    def pose_reader(
        self, may_be_bytes: bool
    ) -> tuple[Callable[[], Any], dict[Key, tuple[Any, ...]]]:
        pose = self.pose()
        if not pose or self._poses is None or isinstance(self._poses, UsersPoses):
            return super().pose_reader(may_be_bytes)
        bases = [weakref.proxy(base()) for base in self._bases]
        if may_be_bytes and type(self._poses) is Mujoco:
            return partial(self._poses.read_bytes, *bases), {POSE: ()}
        read = partial(self._poses.read, *bases)
        by_lane = operator.methodcaller("reshape", pose[POSE].shape)
        return read, {POSE: (by_lane,) if self._batch and self._is_by_lane else ()}

    def keep_last_poses(self) -> None:
        is_hidden = self._is_by_lane or isinstance(self._poses, Mjlab)
        self.keeps_last_poses = bool(self._batch and self._poses and is_hidden)
        self.is_checked_after_steps |= self.keeps_last_poses

    def last_pose(self) -> tuple[Pose, Array | None] | None:
        if not self._last_poses:
            return None
        if not self._is_by_lane:
            return {POSE: self._last_poses[0]}, None
        lanes, any_pose = range(len(self._watches)), next(iter(self._last_poses.values()))
        poses = self._stacked([self._leaves(self._last_poses.get(it, any_pose)) for it in lanes])
        return poses, np.isin(lanes, list(self._last_poses)).reshape(self._batch)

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


def _within(changes: bytes, limit: int) -> bytes:
    """The changes, or if they are too large, their names as what has been lost."""
    if len(changes) <= limit:
        return changes
    parts = [part for part in json.loads(changes).values() if isinstance(part, dict)]
    return as_json({"lost": sorted(name for part in parts for name in part)})
