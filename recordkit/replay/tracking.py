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
_KNOWN_WRAPPER_MODULES = ("gymnasium.wrappers.", "stable_baselines3.common.mon")
# The most bytes of a world's changes in a start, and in a step's note, which each step repeats.
_MAX_START_BYTES, _MAX_STEP_BYTES = 2 << 20, 4 << 10


@dataclass(frozen=True)
class WrappedSimulator:
    """One sub-env, or a whole batch that cannot be taken apart, with what is around it.

    ``outer`` has the wrappers of its batch, innermost first, and ``repeat`` is their frame skip.
    """

    env: Any
    outer: Sequence[object] = ()
    repeat: int = 1

    @property
    def base(self) -> Any:
        return base_of(self.env)


# A function that reads the poses, and the path to each key's value within its result.
PoseReader = tuple[Callable[[], object], dict[Key, tuple[object, ...]]]
# Given an env, it gives the simulators within.
FindSimulators = Callable[[Any], list[WrappedSimulator]]


def simulators_of(
    env: object, outer: Sequence[object] = (), repeat: int = 1
) -> list[WrappedSimulator]:
    """The sub-envs of a Gymnasium or Stable-Baselines3 batch in this process, or else the env."""
    base = base_of(env)
    if not (is_vector(base) or is_instance(base, "stable_baselines3.common.vec_env", "VecEnv")):
        return [WrappedSimulator(env, outer, repeat)]
    sub_envs, around = vars(base).get("envs"), [*recipes.wrappers_of(env), *outer]
    sub_envs = sub_envs if isinstance(sub_envs, list | tuple) else [base]
    return [WrappedSimulator(sub_env, around, repeat) for sub_env in sub_envs]


def _renders(base: Any) -> bool:
    """Whether a Gymnasium env gives pictures once it is made with ``render_mode="rgb_array"``."""
    if not (is_gymnasium(base) or is_vector(base)):
        return False
    return "rgb_array" in (base.metadata.get("render_modes") or ())


def _passes_resets_on(env: object) -> bool:
    """Whether each reset of a Gymnasium env is one of its base env, with the same arguments."""
    if not is_gymnasium(env):
        return False
    gymnasium, base = sys.modules["gymnasium"], base_of(env)
    passing_resets = (gymnasium.Wrapper.reset, gymnasium.ObservationWrapper.reset)
    for layer in layers(env):
        if layer is base:
            return True
        kind = type(layer)
        if hasattr(kind, "_recorders") or getattr(kind, "reset", None) in passing_resets:
            continue
        is_known = kind.__module__.startswith(_KNOWN_WRAPPER_MODULES)
        if not is_known or kind.__name__ in ("AtariPreprocessing", "Autoreset"):
            return False
    return False


class Tracker:
    """Follows an env's starts, poses and worlds for a recorder, which tells it of each call.

    ``starts``, ``amended`` and ``notes`` hold JSON for each sub-env, and change only in place, so
    that a made step can hold them. Masks are flat, over all sub-envs.
    """

    # Whether `after_step` has anything to do. `before_step` has if there are `worlds`.
    is_checked_after_steps = False
    # Whether the key "observation" holds the pose too, whether the env can give pictures, and
    # whether `keep_last_poses` is in force.
    pose_is_observed = renders = keeps_last_poses = False

    def __init__(self, batch: tuple[int, ...]) -> None:
        self._batch = batch
        # How each episode began, if that can be seen.
        self.starts: Array | None = None
        # The start again, with the world that its first step found, if that was not the reset's.
        self.amended: Array = np.full(batch, b"", object)
        # The worlds before and after the latest step, if either was not that of the start.
        self.notes: Array = np.full(batch, b"", object)
        # Whether `amended` or `notes` has ever held anything.
        self.has_notes = False
        # Counts that go up when a step resets a simulator, if a wrapper may keep resets from it.
        # Resets from outside are left out, since one would be taken for that of the step after it.
        self.reset_counts: Array | None = None
        # The lanes whose simulator has been reset since their start was taken.
        self.pending: set[int] = set()
        self.models = ModelFiles()
        # The world of each simulator, if they are in this process and are followed.
        self.worlds: list[World] = []

    @property
    def notes_may_come(self) -> bool:
        return not self.has_notes and (bool(self.worlds) or self.is_checked_after_steps)

    def _keep_starts(self, may_hide_resets: bool) -> None:
        self.starts = np.full(self._batch, UNKNOWN_START, object)
        self.reset_counts = np.full(self._batch, -1) if may_hide_resets else None

    def _describe(
        self, env_recipes: list[recipes.Recipe], pose: str | None, names: Mapping[str, list[str]]
    ) -> None:
        # For the recording's header.
        self.description: dict[str, Any] = {
            "recipes": env_recipes[:1] if env_recipes[1:] == env_recipes[:-1] else env_recipes,
            "pose": pose,
        }
        self.names = names if all(map(recipes.keeps_layout, env_recipes)) else {}

    def obstacle(self, has_actions: bool) -> str | None:
        """Why the env's episodes cannot be drawn later, and what to pass. None if they can."""
        env_recipes, pose = self.description["recipes"], self.description["pose"]
        if env_recipes and all("view" in recipe for recipe in env_recipes):
            return None
        if pose is None and (self.starts is None or not has_actions):
            lack = "its resets are hidden" if self.starts is None else "its actions are not stored"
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

    def before_reset(self, seed: object, options: object) -> None:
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
        """Take the ``pending`` starts within a made step. ``on_step`` may follow for that step."""

    def after_step(self) -> bool:
        """Check the worlds after a step. Returns whether the step needs the general path."""
        return False

    def lines_after_step(self, bind: Callable[[object], str]) -> list[str]:
        """``after_step`` as lines of a made step. ``bind`` gives a variable for an object."""
        return [f"if {bind(self.after_step)}(): return False"]

    def pose(self) -> Pose:
        """The present poses of all sub-envs, by key. Empty if they have none."""
        return {}

    def pose_reader(self, may_be_bytes: bool) -> PoseReader:
        """A quicker ``pose`` for a made step. With ``may_be_bytes``, it may give raw bytes."""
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
        return {key: rows.reshape(*self._batch, *rows.shape[1:]) for key, rows in joined.items()}


class LocalTracker(Tracker):
    """The tracker of simulators that are in this process.

    Without ``keeps_replay`` it only counts resets. ``seeding_resets`` is for TorchRL, whose
    ``set_seed`` is a reset of its own. With ``sees_resets`` the adapter calls ``before_reset`` for
    every reset. ``in_other_processes`` says that the simulators are in workers that could not be
    reached.
    """

    def __init__(
        self,
        simulators: Sequence[WrappedSimulator],
        batch: tuple[int, ...],
        state: State | None,
        keeps_replay: bool = True,
        seeding_resets: bool = False,
        sees_resets: bool = False,
        in_other_processes: bool = False,
    ) -> None:
        super().__init__(batch)
        bases = [simulator.base for simulator in simulators]
        self._seeding_resets = seeding_resets
        self._bases = [weakref.ref(base) for base in bases]
        self._envs = [weakref.ref(simulator.env) for simulator in simulators]
        # Whether each sub-env is a simulator of its own, as opposed to a row of a batched one.
        self._is_by_lane = len(bases) == np.prod(batch) and all(map(has_start, bases))
        self._watches = [Watch.of(base) for base in bases] if self._is_by_lane else []
        are_plain = all(_passes_resets_on(simulator.env) for simulator in simulators)
        self._needs_hooks = bool(batch) or not (sees_resets and are_plain)
        is_followed = keeps_replay and not in_other_processes
        self._poses = self._choose_poses(bases, state) if is_followed else None
        # Each sub-env has its own `Poses`, since that holds views of the env's arrays.
        self._lane_poses: list[Any] = [self._poses if state else poses_of(base) for base in bases]
        if self._watches:
            self._keep_starts(may_hide_resets=not are_plain)
        self._flat_starts: Any = None if self.starts is None else self.starts.reshape(-1)
        # For each lane, the count of its simulator's resets when its start was taken.
        self._counts = np.full(len(self._watches), -1)
        # By lane: the pose from before a reset within the running step, and within the latest step.
        self._poses_before_reset: dict[int, object] = {}
        self._last_poses: dict[int, object] = {}
        self._unhooks: list[Callable[[], object]] = []
        # The latest made step that took starts, and the lanes of those.
        self._taken_in_made_step: tuple[int, list[int]] = (-1, [])
        # From `before_reset`: the count of resets by then, and how the coming one begins.
        self._announced_reset: tuple[int, Beginnings] | None = None
        is_known = self._is_by_lane or (len(bases) == 1 and (self._poses or is_vector(bases[0])))
        self._follow(simulators if is_known and is_followed else ())
        self.description["in_other_processes"] = in_other_processes
        self.renders = bool(bases) and all(map(_renders, bases))

    def _choose_poses(self, bases: Sequence[object], state: State | None) -> Poses | None:
        if len(bases) > 1 and not self._is_by_lane:
            return None
        if state is not None:
            for base in bases:
                remember_state(base, state)
            return UsersPoses(state)
        is_alike = len(set(map(type, bases))) == 1
        return poses_of(bases[0]) if is_alike else None

    def _follow(self, simulators: Sequence[WrappedSimulator]) -> None:
        """Describe each simulator in a recipe, and take the baseline of its world."""
        env_recipes, worlds = [], []
        for lane, simulator in enumerate(simulators):
            base, poses = simulator.base, self._poses and self._lane_poses[lane]
            ignored = poses.ignored_attributes if poses else () if self._watches else None
            attributes = None if ignored is None else Attributes(base, ignored)
            recipe = recipes.describe(simulator.env)
            recipe = recipes.wrapped_in(recipe, simulator.outer, simulator.repeat)
            if poses:
                world, entries = poses.follow(base, attributes, self.models)
                worlds.append(world)
                recipe |= entries
            elif attributes is not None:
                worlds.append(Edits(base, attributes))
            if attributes is not None:
                recipe["attributes"] = attributes.baseline
                if self._watches and (not poses or poses.has_own_settings):
                    self._watches[lane].attributes[id(self)] = attributes
                    weakref.finalize(self, self._watches[lane].attributes.pop, id(self))
            env_recipes.append(recipe)
        self.worlds = worlds if all(worlds) else []
        self.is_checked_after_steps = any(world.is_checked_after_steps for world in self.worlds)
        poses = self._poses
        library_poses = poses_of(simulators[0].base) if simulators else None
        names = library_poses.names(simulators[0].base) if library_poses else {}
        self._describe(env_recipes, poses.name if poses else None, names)
        wrappers = {wrapper["name"] for recipe in env_recipes for wrapper in recipe["wrappers"]}
        is_plain = not self._seeding_resets and wrappers.issubset(_KEEP_OBSERVATIONS)
        self.pose_is_observed = bool(poses and poses.is_observed and is_plain)

    # Starts.

    def watch(self) -> None:
        for lane, watch in enumerate(self._watches) if self._needs_hooks else ():
            watch.hold(self, partial(self._on_simulator_reset, lane))
        if not self.keeps_last_poses or self._unhooks:
            return
        if isinstance(self._poses, Mjlab):
            take = partial(self._poses_before_reset.__setitem__, 0)
            self._unhooks.append(self._poses.before_own_resets(self._bases[0](), take))
        for lane in range(len(self._watches)):
            intercept = partial(self._intercept_reset, lane)
            self._unhooks.append(hook(self._envs[lane](), "reset", intercept))

    def stop_watching(self) -> None:
        for watch in self._watches:
            watch.release(self)
        while self._unhooks:
            self._unhooks.pop()()

    def _on_simulator_reset(self, lane: int) -> None:
        self.pending.add(lane)
        if self.worlds:
            self.worlds[lane].settle()

    def _intercept_reset(
        self, lane: int, reset: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        """Keep an episode's last pose and world, before the sub-env's wrappers can change them."""
        if self._watches[lane].count == self._counts[lane] > 0:
            self._poses_before_reset[lane] = self._lane_poses[lane].read(self._bases[lane]())
            if self.worlds and not self.worlds[lane].is_fresh:
                self._note_after(lane)
        return reset(*args, **kwargs)

    @property
    def simulator_resets(self) -> int:
        return sum(watch.count for watch in self._watches)

    def before_reset(self, seed: object, options: object) -> None:
        if self._watches and not self._needs_hooks:
            watch = self._watches[0]
            self._announced_reset = watch.count, watch.beginnings_for(seed, options)

    def on_resets(self, mask: Value | None) -> None:
        self._poses_before_reset.clear()
        if self._watches:
            all_lanes = range(len(self._watches))
            self._take_starts(all_lanes if mask is None else as_numpy(mask).nonzero()[0].tolist())

    def _take_starts(self, lanes: Sequence[int], is_in_step: bool = False) -> None:
        """Put together the start of the episode that each of these lanes has just begun."""
        for lane in lanes:
            watch, beginnings = self._watches[lane], None
            resets = watch.count - self._counts.item(lane)
            if self._announced_reset is not None:
                (count, beginnings), self._announced_reset = self._announced_reset, None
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
            if self._seeding_resets and entries and resets > 1:
                seed, set_seed = watch.seeds  # TorchRL's set_seed is a reset of its own.
                if seed is None and set_seed is not None:
                    entries.append(b'"set_seed":%d' % set_seed)
            if self.worlds:
                world = self.worlds[lane]
                world.at_start, world.needs_look, world.is_fresh = world.all_changes(), True, True
                if world.at_start != UNCHANGED:
                    entries.append(b'"world":' + _limited(world.at_start, _MAX_START_BYTES))
            self._flat_starts[lane] = b"{%s}" % b",".join(filter(None, entries))
            self._counts[lane] = watch.count
            self.pending.discard(lane)

    def on_step(self, env_step: int, begins: Array | None) -> None:
        self._last_poses = self._poses_before_reset.copy()
        self._poses_before_reset.clear()
        if self._watches and begins is not None:
            taken = self._taken_in_made_step[1] if self._taken_in_made_step[0] == env_step else ()
            lanes = [lane for lane in begins.nonzero()[0].tolist() if lane not in taken]
            self._take_starts(lanes, is_in_step=True)
        self.after_step()

    def on_made_step(self, env_step: int) -> None:
        self._taken_in_made_step = env_step, [*self.pending]
        self._take_starts(self._taken_in_made_step[1], is_in_step=True)

    def on_joining(self) -> None:
        if self._watches:
            self._take_starts((self._counts < 0).nonzero()[0].tolist())

    # Worlds.

    def before_step(self) -> None:
        for world in self.worlds:
            if world.needs_look or not world.is_untouched():
                self._note_before(self.worlds.index(world))

    def _note_before(self, lane: int) -> None:
        """Note what was changed in a lane's world, or its pose, before the coming step."""
        world = self.worlds[lane]
        world.moved_to = b""
        if world.is_moved():
            pose = self._lane_poses[lane].read(self._bases[lane]())
            world.moved_to = b',"%s"' % base64.b64encode(pose.tobytes())
        if world.is_fresh:
            # A wrapper outside the recorder may have randomised it since the reset.
            changes, amended = world.all_changes(), b""
            if changes != world.at_start:
                start = self._flat_starts[lane][1:-1]
                entries = (start, b'"then":' + _limited(changes, _MAX_START_BYTES))
                amended = self._flat_starts[lane] = b"{%s}" % b",".join(filter(None, entries))
                self.has_notes = True
            self.amended.flat[lane], world.is_fresh = amended, False
            world.before = world.at_start = changes if world.is_lasting else UNCHANGED
        else:
            world.before = world.changes()
        self._note(lane, world.before if world.is_lasting else UNCHANGED)

    def after_step(self) -> bool:
        for world in self.worlds:
            if not world.is_fresh and (not world.is_unchanged_by_step() or world.needs_look):
                self._note_after(self.worlds.index(world))
        return bool(self._poses_before_reset)

    def lines_after_step(self, bind: Callable[[object], str]) -> list[str]:
        """The lines make no Python call while no world changes."""
        if self.has_notes or len(set(map(type, self.worlds))) != 1:
            return super().lines_after_step(bind)
        return [
            "is_changed = True",
            f"for world in {bind(self.worlds)}:",
            "    if world.is_fresh: continue",
            *(f"    {line}" for line in self.worlds[0].lines_after_step),
            "else: is_changed = False",
            f"if is_changed: {bind(self.after_step)}()",
            f"if {bind(self._poses_before_reset)}: return False",
        ]

    def _note_after(self, lane: int) -> None:
        if (world := self.worlds[lane]).is_lasting:
            self._note(lane, world.changes())
            world.settle()

    def _note(self, lane: int, after: bytes) -> None:
        """Write a lane's note, which is empty while its world is as at the start of the episode."""
        world, note = self.worlds[lane], b""
        if world.before == after == world.at_start and not world.moved_to:
            world.needs_look = False
        else:
            sides = (
                b"null" if side == world.at_start else _limited(side, _MAX_STEP_BYTES)
                for side in (world.before, after)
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
            pairs = zip(self._lane_poses, self._bases, strict=True)
            return self._stacked([self._as_pose(reader.read(base())) for reader, base in pairs])
        return self._as_pose(poses.read(self._bases[0]() if self._bases else None))

    def bytes_reader(self) -> Callable[[], bytes] | None:
        """A quick function that gives the bytes of one env's pose, unless that is the user's."""
        if isinstance(self._poses, UsersPoses):
            return None
        if type(self._poses) is Mujoco:
            return partial(self._poses.read_bytes, weakref.proxy(self._bases[0]()))
        return lambda: b"".join(leaf.tobytes() for leaf in self.pose().values())

    def pose_reader(self, may_be_bytes: bool) -> PoseReader:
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
        poses = [self._as_pose(self._last_poses.get(lane, any_pose)) for lane in lanes]
        return self._stacked(poses), np.isin(lanes, list(self._last_poses)).reshape(self._batch)

    def _as_pose(self, state: object) -> Pose:
        leaves: Pose = {}
        for key, leaf in trees.leaves(state, POSE):
            leaves[key] = leaf if is_tensor(leaf) else np.asarray(leaf)
            if not is_tensor(leaf) and leaves[key].dtype.kind not in "biuf":
                raise InputError(
                    f"The first function of state= returned a {type(leaf).__name__}. It must "
                    "return numbers, arrays or tensors, or dicts or tuples of them."
                )
        return leaves


def _limited(changes: bytes, limit: int) -> bytes:
    """The changes, or if they exceed ``limit`` bytes, only their names, marked as lost."""
    if len(changes) <= limit:
        return changes
    parts = [part for part in json.loads(changes).values() if isinstance(part, dict)]
    return as_json({"lost": sorted(name for part in parts for name in part)})
