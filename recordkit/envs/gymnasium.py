"""Records an env that has Gymnasium's calls, single or vector."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env
from gymnasium.vector import VectorEnv, VectorWrapper

from recordkit._base.arrays import Value, device_of, own_copy
from recordkit._base.values import is_instance, is_tensor
from recordkit.envs.controls import EnvControls
from recordkit.envs.feed import Feed
from recordkit.envs.leaves import Splitter, stack_layouts
from recordkit.envs.managers import SimulatorFeed, shown_env
from recordkit.envs.options import Setup
from recordkit.envs.probe import EnvTraits, Inspector, probe
from recordkit.envs.rendering import latest_picture, renderer
from recordkit.errors import InputError
from recordkit.replay.layers import layers
from recordkit.replay.spaces import space_leaves
from recordkit.replay.workers import tracker_for
from recordkit.tape.context import EnvContext
from recordkit.tape.recorder import ATTENTION
from recordkit.tape.source import Autoreset, Source

# The types of action that the env cannot change, and that therefore need no copy.
_NUMBERS = frozenset((int, float, np.int64, np.int32, np.float32, np.float64))


class GymCalls(EnvControls):
    """The recorded ``reset`` and ``step`` of an env that has Gymnasium's calls.

    The env may be single, a vector env, or a batched simulator that looks like one env.
    """

    env: Any

    def _follow(self, setup: Setup) -> None:
        """Make the recorder and the feed for ``self.env``."""
        env = self.env
        traits, batch = probe(Inspector(env)), _batch_of(env)
        self._is_simulator = is_simulator(env)
        space_owner = env.unwrapped if self._is_simulator else env
        prefix = "single_" if batch else ""
        observations, actions = (
            Splitter(kind, batch, getattr(space_owner, f"{prefix}{kind}_space"))
            for kind in ("observation", "action")
        )
        autoreset = setup.autoreset or _autoreset_of(env, traits)
        source = Source(
            batch,
            autoreset=autoreset,
            may_lack_final=self._is_simulator,
            ends_at_termination=not (_is_maniskill(env) and autoreset == "none"),
            fps=traits.fps,
            cameras=stack_layouts(observations.shapes(), stacked_frames(env)),
            render=None if traits.renderer == "none" else renderer(env, _draw_for(env, batch)),
            prefers_render=setup.prefers_render,
            track=tracker_for(env, batch, sees_resets=autoreset in ("none", None)),
            description=traits.description(env.unwrapped, observations.spaces, actions.spaces),
        )
        if self._is_simulator and source.render is not None:
            setup = setup.filming(shown_env(env.unwrapped))
        self._callee, self._recorder = env, setup.make_recorder()
        self._recorder.check_envs(batch)
        self._recorder.close_when_dropped(self)
        if self._is_simulator:
            self._feed: Feed = SimulatorFeed(self._recorder, setup, source, env.unwrapped)
        else:
            context, splitters = EnvContext.of(env.unwrapped), (observations, actions)
            self._feed = Feed(self._recorder, setup, context, source, splitters)
            self._feed.bind()
        self._feed.trusts_final = _trusts_final(env)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._reset_by(self._callee.reset, args, kwargs)

    def _reset_by(
        self, reset: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call ``reset``, which is one of the env's ways to reset, and record the result."""
        feed, recorder = self._feed, self._recorder
        arguments = (
            inspect.signature(reset).bind_partial(*args).arguments | kwargs if args else kwargs
        )
        mask = self._reset_mask(arguments) if feed.source.batch else None
        feed.before_reset(mask)
        try:
            if (tracker := recorder.tracker) is not None:
                tracker.before_reset(arguments.get("seed"), arguments.get("options"))
            observation, info = result = reset(*args, **kwargs)
            feed.reset(observation, info, mask)
        except BaseException:
            recorder.has_raised = True
            raise
        return result

    def _reset_mask(self, arguments: Mapping[str, Any]) -> Value | None:
        """Return the mask of the sub-envs that a reset's arguments name, or None for all."""
        options, batch = arguments.get("options") or {}, self._feed.source.batch
        if (mask := options.get("reset_mask")) is not None:
            return own_copy(mask)  # The vector env removes the mask from the options.
        ids = arguments.get("env_ids", options.get("env_idx") if self._is_simulator else None)
        if ids is None or (isinstance(ids, slice) and ids == slice(None)):
            return None
        if is_tensor(ids) and device_of(ids) is not None:
            return ids.new_zeros(batch).index_fill_(0, ids.long().reshape(-1), 1)
        mask = np.zeros(batch, bool)
        mask[ids if isinstance(ids, slice) else np.asarray(ids, np.int64)] = True
        return mask

    def step(self, action: Value) -> Any:
        # This is Feed.before_step and Feed.step, inlined because every call costs speed.
        recorder = self._recorder
        if recorder.ready_at != recorder.clock.steps:
            self._feed.before_step()
        else:
            recorder.ready_at, recorder.call = ATTENTION, "step"
            if recorder.look_at_world is not None:
                try:
                    for world in recorder.tracker.worlds:  # type: ignore[union-attr]
                        if is_touched := world.needs_look or world.snapshot() != world.settled:
                            break
                except Exception:  # An attribute has become an array, for example.
                    is_touched = True
                if is_touched:
                    recorder.look_at_world()
        try:
            # The env may change its action in place, so the action is copied first.
            if (action_type := type(action)) in _NUMBERS:
                action_copy = action
            else:
                action_copy = action.copy() if action_type is np.ndarray else own_copy(action)
            observation, reward, terminated, truncated, info = result = self._callee.step(action)
            if not recorder.made_step(
                action_copy, observation, reward, terminated, truncated, info, None
            ):
                self._feed.general_step(action_copy, *result)
            elif recorder.keeps_observation:
                self._feed.hold(observation)
            else:
                recorder.observation = observation
        except BaseException:
            recorder.has_raised = True
            raise
        return result


class Recorded(GymCalls):
    """The wrapper that ``record`` puts around a Gymnasium env, and the base of the public ones.

    ``__new__`` mixes in ``Wrapper`` or ``VectorWrapper``. Unlike Gymnasium's own wrappers, it
    forwards every other attribute, so the env loses none.
    """

    def __new__(cls, env: object = None, *args: object, **kwargs: object) -> Any:
        if issubclass(cls, gymnasium.Wrapper | VectorWrapper):
            return object.__new__(cls)
        if not isinstance(env, Env | VectorEnv):
            raise InputError(f"{cls.__name__} wraps a Gymnasium env, got {type(env).__name__}.")
        return _blank(cls, isinstance(env, VectorEnv))

    def __init__(self, env: Env | VectorEnv, setup: Setup) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._setup = setup
        self._follow(setup)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        attribute = getattr(self.env, name)
        return getattr(self, f"_recorded_{name}", attribute)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("_") or name == "env" or hasattr(type(self), name)
        if is_own or name in vars(self) or not hasattr(self.env, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.env, name, value)

    @property
    def spec(self) -> Any:
        """The wrapped env's spec, so that an env made from it doesn't record to the same folder."""
        return self.env.spec

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return GymCalls.reset(self, seed=seed, options=options)

    # A vector env's other ways to reset and step. `__getattr__` offers those that the env has.

    def _recorded_reset_async(self, *args: object, **kwargs: object) -> None:
        arguments = dict(zip(("seed", "options"), args, strict=False)) | kwargs
        self._pending_mask = self._reset_mask(arguments)
        self._feed.before_reset(self._pending_mask)
        self.env.reset_async(*args, **kwargs)

    def _recorded_reset_wait(self, *args: object, **kwargs: object) -> Any:
        observation, info = result = self.env.reset_wait(*args, **kwargs)
        self._feed.reset(observation, info, self._pending_mask)
        return result

    def _recorded_step_async(self, actions: object) -> None:
        self._feed.before_step()
        self._pending_actions = own_copy(actions)
        self.env.step_async(actions)

    def _recorded_step_wait(self, *args: object, **kwargs: object) -> Any:
        result = self.env.step_wait(*args, **kwargs)
        self._feed.step(self._pending_actions, *result, None)
        return result

    def _recorded_call(self, name: str, *args: object, **kwargs: object) -> Any:
        """A reset or step through ``call`` is not seen, so the episodes are cut there."""
        if name in ("reset", "step"):
            self._recorder.lose_call()
        return self.env.call(name, *args, **kwargs)

    def close(self, **kwargs: object) -> None:
        """Finish writing everything that was recorded, and close the env with ``kwargs``."""
        self._close_before(self.env.close, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        rebuilt = ("_feed", "_recorder", "_callee")
        state = {name: value for name, value in vars(self).items() if name not in rebuilt}
        state["_was_paused"] = self._recorder.is_paused
        is_vector = isinstance(self, VectorWrapper)
        return _blank, (type(self).__bases__[0], is_vector), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._follow(self._setup)
        if state.get("_was_paused"):
            self.pause()


def _blank(public_class: type, is_vector: bool) -> Any:
    """Return an uninitialised instance of the class, with Gymnasium's wrapper mixed in."""
    return object.__new__(_with_wrapper(public_class, is_vector))


@functools.cache
def _with_wrapper(public_class: type, is_vector: bool) -> type:
    wrapper = VectorWrapper if is_vector else gymnasium.Wrapper
    return type(public_class.__name__, (public_class, wrapper), {})


# What an env is.


def is_simulator(env: Any) -> bool:
    """Whether the env is a batch that looks like one env, as in Isaac Lab, mjlab and ManiSkill."""
    base = getattr(env, "unwrapped", None)
    if isinstance(base, VectorEnv) or not hasattr(base, "single_action_space"):
        return False
    if not (hasattr(base, "num_envs") and hasattr(base, "single_observation_space")):
        return False
    if base.num_envs > 1 or isinstance(env, VectorEnv):  # type: ignore[union-attr]
        return True
    # A wrapper may have made a batch of one into an ordinary env.
    shapes = (getattr(leaf, "shape", None) for _, leaf in space_leaves(env.observation_space))
    return all(shape and shape[0] == 1 for shape in shapes)


def _batch_of(env: Any) -> tuple[int, ...]:
    if is_simulator(env):
        return (int(env.unwrapped.num_envs),)
    return (int(env.num_envs),) if isinstance(env, VectorEnv) else ()


def _autoreset_of(env: Any, traits: EnvTraits) -> Autoreset | None:
    """Return the way of resetting that the env declares, or None if it declares none."""
    if is_simulator(env):
        return _simulator_autoreset(env)
    if isinstance(env, VectorEnv):
        return traits.autoreset
    if any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in layers(env)):
        return "next_step"
    return "none" if _is_maniskill(env) else None


def _is_maniskill(env: Any) -> bool:
    return is_instance(env.unwrapped, "mani_skill.envs.sapien_env", "BaseEnv")


def stacked_frames(env: Any) -> int:
    """Return how many observations the env's ``FrameStackObservation`` stacks, or 1 without one."""
    sub_envs = getattr(env.unwrapped, "envs", None)
    chain = layers(sub_envs[0] if isinstance(sub_envs, list) else env)
    for layer in chain:
        if isinstance(layer, gymnasium.wrappers.FrameStackObservation):
            return int(layer.stack_size)
    return 1


def _simulator_autoreset(env: Any) -> Autoreset:
    """Ask ``auto_reset``, since ManiSkill's vector env overwrites its whole class's metadata."""
    base = env.unwrapped
    for owner in (*layers(env), getattr(base, "cfg", None)):
        if (resets := getattr(owner, "auto_reset", None)) is not None:
            return "same_step" if resets else "none"
    return "none" if _is_maniskill(env) else "same_step"


def _trusts_final(env: object) -> bool:
    """Whether the final observation in the info has passed through the observations' wrappers."""
    is_wrapped = any(isinstance(layer, gymnasium.ObservationWrapper) for layer in layers(env))
    # A vector env is outside such wrappers, and so makes its info from what they return.
    return isinstance(env, VectorEnv) or not is_wrapped


def _draw_for(env: Any, batch: tuple[int, ...]) -> Callable[[Any, Sequence[int]], object]:
    """Return ``draw(env, envs)`` for this env. It is chosen once, since searching wrappers is slow.

    The function returns a list with a picture for each of ``envs``, or one array for the whole
    batch. It holds no reference to the env.
    """
    base = env.unwrapped
    if not batch:
        return lambda env, envs: [latest_picture(env)]
    if hasattr(base, "all_env_ids"):  # EnvPool draws only the sub-envs that it is asked for.
        return lambda env, envs: list(env.unwrapped.render(env_ids=list(envs)))
    if not isinstance(env, VectorEnv) or is_simulator(env):
        return lambda env, envs: env.render()
    wrappers_only_forward = all(
        type(layer).render is VectorWrapper.render
        for layer in layers(env)
        if isinstance(layer, VectorWrapper)
    )
    if wrappers_only_forward and getattr(base, "envs", None) is not None:
        return lambda env, envs: [latest_picture(env.unwrapped.envs[index]) for index in envs]
    return latest_picture
