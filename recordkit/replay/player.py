"""Takes a live env through an episode, and compares what it gives with what was recorded."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import zstandard

from recordkit._base.arrays import Value, as_tensor
from recordkit._base.dtypes import FLAGS, Array, Key, as_key, is_float, key_name, spelled, standard
from recordkit.errors import InputError, ReplayError, warn, whole_number
from recordkit.replay import plain, recipes, trees
from recordkit.replay.drivers import Driver, driver_for, in_form_of, stored_key
from recordkit.replay.layers import (
    base_of,
    is_dm_env,
    is_gymnasium,
    is_torchrl,
    layers,
    recording_layers,
)
from recordkit.replay.libraries import poses_of
from recordkit.replay.libraries.mujoco import Mujoco
from recordkit.replay.poses import Poses, State, UsersPoses, checked_state, remembered_state
from recordkit.replay.script import Script, Values
from recordkit.replay.starts import Finish, Watch
from recordkit.replay.worlds import Changes, put_attributes

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode

# Above the rounding of another machine, and too small to see in a picture.
_ROUNDING = 1e-4
_TRIES_OF_A_STEP, _SHOWN_ENTRIES = 3, 8
_POSE: Key = ("pose",)
# Wrappers and transforms whose statistics go on from episode to episode, and are not recorded.
_NORMALISES = re.compile("NormalizeObservation|ObservationNorm|VecNorm")
_CHANGES_REWARD = re.compile("Reward|VecNorm")


class Departure(ReplayError):
    """The error for a replay that gave ``actual`` where ``recorded`` was stored."""

    recorded: Array
    actual: Array


@dataclass(frozen=True)
class Tolerance:
    """The differences that ``find_divergence`` allows.

    A player that has a tolerance compares every key, and never corrects the env.
    """

    atol: float
    rtol: float


def matching_poses(script: Script, base: object, state: State | None) -> Poses | None:
    """The ``Poses`` that set the script's poses in this base env, or None if they don't fit it."""
    if script.pose_kind == "state":
        return None if state is None else UsersPoses(state)
    poses = poses_of(base)
    if poses is None or poses.name != script.pose_kind:
        return None
    recorded = str((script.recipe or {}).get("class")).replace("Vector", "")
    return poses if isinstance(poses, Mujoco) or type(base).__name__ == recorded else None


def reset_as(
    driver: Driver,
    script: Script,
    poses: Poses | None,
    finish: Finish | None = None,
    sets_world: bool = True,
) -> None:
    """Reset the env as the episode began. Without ``sets_world``, its settings stay its own."""
    start, base = dict(script.start), driver.base
    if not plain.is_plain(start.get("options")):
        del start["options"]
    is_same_class = script.has_class_of(base)
    if is_same_class and start.get("attributes") and not (watch := Watch.of(base)).count:
        # An attribute may say that something has been built, which an env's first reset does.
        with watch.imitating({}):
            driver.reset(start)

    def put_world() -> None:
        if poses is not None and sets_world:
            try:
                if "scene" in start:
                    poses.put_scene(base, start["scene"])
            except (ValueError, TypeError, zstandard.ZstdError) as error:
                raise ReplayError(
                    f"This env is not the one that was recorded: {error}. Its version may differ."
                ) from error
            poses.put_world(base, script, script.changes_at_reset)

    def prepare() -> None:
        if is_same_class:
            attributes = script.attributes(start) if sets_world else start.get("attributes")
            put_attributes(base, attributes)
        put_world()

    def mend(result: object) -> object:
        put_world()
        return result if finish is None else finish(result)

    with Watch.of(base).imitating(start, prepare, mend):
        driver.reset(start)
    put_world()  # A wrapper may have changed it since.
    if is_same_class:
        put_attributes(base, script.changes_at_reset.get("edits"))


@contextmanager
def _unrecorded(env: object) -> Iterator[None]:
    recording = [layer for layer in recording_layers(env) if not layer._is_paused()]
    try:
        for layer in recording:
            layer.pause()
        yield
    finally:
        for layer in recording:
            layer.resume()


class Player:
    """Takes a live env through a script, and raises a ``Departure`` where the two differ.

    Where the episode has poses, rounding is corrected after each step, so nothing drifts.
    """

    def __init__(
        self, env: object, script: Script, state: State | None, tolerance: Tolerance | None = None
    ) -> None:
        self.driver, self.position = driver_for(env), -1
        self._script, self._tolerance = script, tolerance
        self._base = self.driver.base
        self._poses = matching_poses(script, self._base, state)
        self._can_pose = self._poses is not None and self._poses.is_state
        self._was_corrected = self._has_stepped = False
        self._changes: Changes = {}
        recorded = [wrapper["name"] for wrapper in (script.recipe or {}).get("wrappers", ())]
        self._wrappers = [name for name in recorded if name != "TimeLimit"]
        self._normalisers = [name for name in recorded if _NORMALISES.search(name)]
        self._checks_reward = not any(map(_CHANGES_REWARD.search, recorded))

    def go_to(self, position: int, looks_ahead: bool = True) -> None:
        """Bring the env to a position, by replaying if possible, which restores its wrappers too.

        With ``looks_ahead`` the step from there is tried first, to catch a difference that no
        observation has shown yet.
        """
        script, is_users = self._script, isinstance(self._poses, UsersPoses)
        can_step = script.is_whole and not self.driver.is_batch and bool(script.actions(0))
        if script.pose_kind == "mjlab":
            raise ReplayError(
                f"Episode {script.name} is of mjlab, whose poses are only for pictures. To restore "
                "its episodes, record with state=(get, set)."
            )
        if self.driver.is_batch and not is_users:
            raise ReplayError("An episode is one sub-env's. Pass a single env, not a batch.")
        if not self._can_pose and not (can_step and script.has_origin):
            script.require_steps(None)
            if self._poses is not None:
                raise ReplayError(
                    f"Episode {script.name} cannot be restored: {script.why_no_replay()}"
                )
            raise ReplayError(
                f"Episode {script.name} can only be restored from its poses, which don't fit a "
                f"{type(self._base).__name__}. Pass the env that was recorded."
            )
        try:
            if can_step:
                if looks_ahead and not is_users and position < len(script.steps) - 1:
                    self._try_step_from(position)
                self._replay(position)
                return
        except Departure:
            if not is_users:  # The user's state is all that counts.
                raise
        self._jump(position)

    def _replay(self, position: int) -> None:
        self.begin()
        while self.position < position:
            self.step()

    def _try_step_from(self, position: int) -> None:
        """Raise if the step departs alike in each try. Otherwise the env merely has noise."""
        departures: list[Departure] = []
        with _unrecorded(self.driver.env):
            while len(departures) < _TRIES_OF_A_STEP:
                self._replay(position)
                try:
                    self.step()
                    return
                except Departure as departure:
                    departures.append(departure)
        outcomes = {departure.actual.tobytes() for departure in departures}
        if len(outcomes) == 1 and not self._is_sticky:
            raise departures[0]

    @property
    def _is_sticky(self) -> bool:
        ale = getattr(self._base, "ale", None)
        return ale is not None and ale.getFloat("repeat_action_probability") > 0

    def begin(self) -> None:
        """Reset the env as the episode began."""
        may_pose = self._can_pose and bool(self._script.pose(0))
        if self._script.has_origin or not may_pose:
            try:
                self._reset(0, is_posed=False)
                self._correct()
                self._put_world()
                return
            except Departure:
                if not may_pose or self._tolerance is not None:
                    raise
        self._reset(0, is_posed=True)
        self._put_world()

    def step(self) -> None:
        self.driver.step(self.driver.action(self._script.actions(self.position)))
        self.position, self._has_stepped = self.position + 1, True
        self.compare()
        self._correct()
        self._put_world()

    def _put_world(self) -> None:
        """Change the env as it was changed between its steps, or at random within one."""
        if self._tolerance is not None:
            return
        script = self._script
        changes = script.changes(self.position)
        if self._poses is not None and (changes or changes != self._changes):
            self._poses.put_world(self._base, script, changes)
        if script.has_class_of(self._base):
            put_attributes(self._base, changes.get("edits"))
        if self._poses is not None and (moved := script.moved_pose(self.position)) is not None:
            earlier = script.pose(self.position)[()]
            self._poses.move(self._base, self._poses.shaped(self._base, {(): moved}), earlier)
        self._changes = changes

    def _jump(self, position: int) -> None:
        """Set the pose at a position, without the steps that lead to it."""
        if not self._script.pose(position):
            raise ReplayError(f"The pose at step {self._script.steps[position]} was not seen.")
        self._reset(position, is_posed=True)
        self._put_world()
        steps, names = int(self._script.steps[position]), " ".join(self._wrappers)
        if steps and re.search("Stack|CatFrames|Delay|Sticky|TimeAware|Skip|Repeat", names):
            warn(f"The env is at the pose of step {steps}, but its wrappers start afresh: {names}.")
        for layer in layers(self.driver.env):
            for counter in {"_elapsed_steps", "_step_count"} & set(vars(layer)):
                if type(getattr(layer, counter)) is int:  # Gymnasium's or dm_control's time limit.
                    setattr(layer, counter, steps)

    def _reset(self, position: int, is_posed: bool) -> None:
        try:
            plain.decode(self._script.start.get("options"))
        except plain.NotPlainError as error:
            if not self._can_pose:
                raise ReplayError(
                    f"The reset of episode {self._script.name} had a {error} among its options, "
                    "which a recording cannot hold. Give options as numbers, text and arrays, and "
                    "give a password or key to the env when it is made."
                ) from None
        self.position, self._was_corrected, self._has_stepped = position, is_posed, False
        finish = self._pose_within_reset if is_posed else None
        reset_as(self.driver, self._script, self._poses, finish, self._tolerance is None)
        self._changes = self._script.changes_at_reset
        self.compare()

    def _pose_within_reset(self, result: Any) -> object:
        """Set the pose within the base env's reset, so that each wrapper sees its observation."""
        assert self._poses is not None
        base, stored = self._base, self._script.observed(self.position)
        if self.position:  # The observation there is of the world that its step left.
            self._poses.put_world(base, self._script, self._script.changes(self.position))
        computed = self._poses.put(base, self._poses.shaped(base, self._script.pose(self.position)))

        def recorded(template: object) -> object:
            return trees.filled(template, lambda path: stored.get(stored_key(path, stored) or ()))

        if is_torchrl(base):
            return recorded(result) if computed is None else computed
        if is_dm_env(base):
            observation = recorded(result.observation) if computed is None else computed
            return result._replace(observation=observation)
        return recorded(result[0]) if computed is None else computed, result[1]

    def _correct(self) -> None:
        """Set the stored pose if the env's has drifted from it by rounding."""
        if self._tolerance is not None or self._poses is None or not self._can_pose:
            return
        stored = self._script.pose(self.position)
        self._was_corrected = any(
            not np.array_equal(actual.astype(recorded.dtype), recorded, equal_nan=True)
            for recorded, actual in self._pose_pairs(stored)
        )
        if self._was_corrected:
            self._poses.put(self._base, self._poses.shaped(self._base, stored))

    def _pose_pairs(self, stored: Values) -> list[tuple[Array, Array]]:
        """The recorded and actual values of the parts of the pose that a replay must reproduce."""
        assert self._poses is not None
        actual = dict(trees.leaves(self._poses.read(self._base)))
        pairs = ((stored[path], trees.on_host(actual[path])) for path in stored if path in actual)
        state_in = partial(self._poses.state_in, self._base)
        return [(state_in(recorded), state_in(now)) for recorded, now in pairs]

    # Comparing.

    def compare(self) -> None:
        """Raise a ``Departure`` at the first value that is not as it was."""
        stored, is_exact = self._script.observed(self.position), self._tolerance is not None
        latest = self.driver.latest_values(stored)
        pairs = [
            (key, stored[key], trees.on_host(latest[key]))
            for key in stored
            if key in latest and (is_exact or self._must_match(key))
        ]
        if self._poses is not None and not is_exact:
            pairs += [(_POSE, *pair) for pair in self._pose_pairs(self._script.pose(self.position))]
        elif not (is_exact or self.position or any(key[-1] not in FLAGS for key, _, _ in pairs)):
            raise ReplayError(
                f"Episode {self._script.name} has none of the env's observations, so a replay "
                "cannot be checked. Pass the env that was recorded, and store its observations."
            )
        for key, recorded, actual in pairs:
            if not self._is_same(recorded, actual):
                raise self._departure(key, recorded, actual)

    def _must_match(self, key: Key) -> bool:
        """Whether a key is compared. Some may differ while the simulator is just where it was."""
        if key[-1] in FLAGS:
            is_last = self.position == len(self._script.steps) - 1
            is_compared = key[-1] == "terminated" or (key[-1] == "done" and not is_last)
            return is_compared and self._has_stepped
        # MuJoCo's first reward after a correction may differ slightly.
        if key in self._script.rewards:
            return self._checks_reward and not self._was_corrected
        if key in self._script.reward_details:
            return False
        if key[-1] in ("traj_count", "is_init", "step_count"):
            return False
        return self._poses is None or not self._normalisers

    def _is_same(self, recorded: Array, actual: Array) -> bool:
        if recorded.dtype.hasobject or actual.dtype.kind in "OSU":
            return True
        if self.driver.is_batch:
            actual = actual[0]
        if (expected := in_form_of(actual.shape, recorded)) is None:
            return False
        if not (is_float(recorded.dtype) or is_float(actual.dtype)):
            return bool(np.array_equal(expected, actual))
        tolerance = self._tolerance or Tolerance(_ROUNDING, _ROUNDING)
        # Only as many digits count as both have: TorchRL and earlier releases round to the spec.
        are_floats = is_float(actual.dtype) and is_float(recorded.dtype)
        if are_floats and actual.itemsize < recorded.itemsize:
            expected = expected.astype(actual.dtype)
        elif is_float(recorded.dtype):
            actual = actual.astype(recorded.dtype)
        wide = np.complex128 if recorded.dtype.kind == "c" else np.float64
        pair = actual.astype(wide), expected.astype(wide)
        return bool(np.allclose(*pair, tolerance.rtol, tolerance.atol, equal_nan=True))

    def _departure(self, key: Key, recorded: Array, actual: Array) -> Departure:
        key = ("next", *key) if self.position and key != _POSE else key
        step = int(self._script.steps[self.position]) - bool(self.position)
        recorded = recorded.astype(standard(recorded.dtype), copy=False)
        flat, where = [recorded.reshape(-1), actual.reshape(-1)], ""
        if recorded.size == actual.size > _SHOWN_ENTRIES:  # Else both might print alike.
            differs = ~np.isclose(flat[0], flat[1], _ROUNDING, _ROUNDING, equal_nan=True)
            first = int((differs if differs.any() else flat[0] != flat[1]).argmax())
            flat = [side[first : first + _SHOWN_ENTRIES] for side in flat]
            where = f" from entry {first}"
        shown = [np.array2string(side, precision=5, threshold=_SHOWN_ENTRIES) for side in flat]
        error = Departure(
            f"The replay of episode {self._script.name} departs at step {step}, in "
            f"{key_name(key)!r}{where}: recorded {shown[0]}, got {shown[1]}. {self._advice()}"
        )
        error.step, error.key, error.recorded, error.actual = step, spelled(key), recorded, actual
        return error

    def _advice(self) -> str:
        if self._is_sticky:
            return (
                "Atari's sticky actions have a random state of their own, which is known only "
                "after a reset with a seed. Give each reset one, or make the env with "
                "repeat_action_probability=0."
            )
        if self._normalisers and self._poses is None:
            return (
                f"{self._normalisers[0]} keeps statistics that are not recorded. Put the recorder "
                "inside it, or record with state=(get, set)."
            )
        if isinstance(self._poses, UsersPoses):
            return "If wrappers change the observation, have set(env, state) return the env's own."
        live = [type(wrapper).__name__ for wrapper in recipes.wrappers_of(self.driver.env)]
        lacking = [name for name in self._wrappers if name not in live]
        if lacking and not is_torchrl(self.driver.env):
            return f"It was recorded under {', '.join(lacking)}, which this env lacks."
        return (
            "The env differs from the one that was recorded, or has randomness or memory besides "
            "its np_random. Draw random numbers from self.np_random in the env itself, not in a "
            "wrapper before its reset, or record with state=(get, set)."
        )


def restore(episode: Episode, env: object, step: int, state: State | None) -> Any:
    script, state = Script(episode), checked_state(state) or remembered_state(base_of(env))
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


@dataclass(frozen=True)
class Divergence:
    """The first difference that ``find_divergence`` found between an env and an episode.

    Attributes:
        step: the index of the step.
        key: the key that differs. One without ``"next"`` means that the reset differed.
        recorded, actual: the stored value and the env's, as tensors.
    """

    step: int
    key: Any
    recorded: Value
    actual: Value

    def __str__(self) -> str:
        name = key_name(as_key(self.key))
        return (
            f"Diverges at step {self.step} in {name!r}: recorded {self.recorded}, got {self.actual}"
        )


def find_divergence(
    env: Any, episode: Episode, *, seed: int | None = None, atol: float = 0.0, rtol: float = 0.0
) -> Divergence | None:
    """Reset a real env, step it with the recorded actions, and report the first difference.

    Every number that both have is compared, and the env is never corrected. It returns None if
    nothing differs.

    Args:
        env: a single env of TorchRL, Gymnasium or dm_env.
        episode: one that is stored whole, from its reset.
        seed: to reset with. By default the env starts as the episode did, if the recording says
            how; if not, bring the env to the same point first.
        atol, rtol: the difference that is allowed, as for ``numpy.allclose``.
    """
    if episode.thinned or not episode.from_reset:
        raise InputError(f"Episode {episode.id} lacks some of its steps, so it cannot be replayed.")
    if not episode.stored_steps:
        raise InputError(f"Episode {episode.id} has no stored steps.")
    if not (is_gymnasium(env) or is_dm_env(env) or (is_torchrl(env) and not env.batch_size)):
        raise InputError("find_divergence needs a single TorchRL or Gymnasium env, not a batch.")
    script = Script(episode)
    if seed is not None:
        if is_dm_env(env):
            raise InputError("A dm_env is seeded when it is made. Drop seed=.")
        options = {name: script.start[name] for name in {"options"} & set(script.start)}
        script.start, script.pose_kind = options | {"seed": seed}, None
        # TorchRL's set_seed does a reset of its own, so the two libraries start a seed differently.
        if is_torchrl(env):
            env.set_seed(seed)
            script.start = {}
    player = Player(env, script, None, Tolerance(atol, rtol))
    try:
        player.begin()
        while player.position < episode.length:
            player.step()
    except Departure as error:
        assert error.step is not None
        return Divergence(error.step, error.key, as_tensor(error.recorded), as_tensor(error.actual))
    return None
