"""Records a ``VecEnv`` of Stable-Baselines3."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recordkit._base.arrays import Value, own_copy
from recordkit._base.dtypes import Array, Key
from recordkit._base.values import is_instance
from recordkit.envs.feed import Feed
from recordkit.envs.leaves import Splitter, is_stored_unnamed, stack_layouts
from recordkit.envs.options import Setup
from recordkit.envs.probe import EnvTraits, Inspector, SubEnvInspector, probe
from recordkit.envs.proxy import Adapter
from recordkit.envs.rendering import FRAME_LIST, latest_picture, one_picture, renderer
from recordkit.replay.layers import layers
from recordkit.replay.workers import tracker_for
from recordkit.tape.context import EnvContext
from recordkit.tape.source import Source

# Up to this size, copying a batch twice at every step costs less than the general path at its ends.
_SMALL_BATCH_BYTES = 16 << 10
# The names that `probe` asks a worker for and that must be called, not read.
_METHODS = ("get_action_meanings", "__str__")


class VecEnv(Adapter):
    """The adapter for a ``VecEnv``.

    Such an env resets within its step, and gives a list of infos with the terminal observations.
    """

    CALLS = ("reset", "step", "step_async", "step_wait", "env_method")

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        traits, batch = _traits(env.unwrapped), (env.num_envs,)
        observations = Splitter("observation", batch, env.observation_space)
        actions = Splitter("action", batch, env.action_space)
        lacks_final = _fakes_terminal_observations(env)
        source = Source(
            batch,
            autoreset="same_step",
            may_lack_final=lacks_final,
            warns_of_terminal_frames=False,  # No VecEnv can be drawn before it resets.
            fps=traits.fps,
            render=None if traits.renderer == "none" else renderer(env.unwrapped, _render),
            prefers_render=setup.prefers_render,
            cameras=stack_layouts(observations.shapes(), _stacked_frames(env)),
            track=tracker_for(env, batch),
            description=traits.description(env.unwrapped, observations.spaces, actions.spaces),
        )
        self._recorder, context = setup.make_recorder(), EnvContext.of(env.unwrapped)
        self._feed = Feed(self._recorder, setup, context, source, (observations, actions))
        self._feed.trusts_final = not lacks_final
        self._feed.bind()
        self._not_truncated = np.zeros(batch, bool)
        self._actions: object = None

    def reset(self) -> Any:
        with self._calling():
            self._feed.before_reset()
            observation = self.env.reset()
            self._feed.reset(observation)
        return observation

    def step(self, actions: object) -> Any:
        try:  # This is `_calling`, inlined because a context manager costs speed.
            self._before_step(actions)
            return self._record_step(self.env.step(actions))
        except BaseException:
            self._recorder.has_raised = True
            raise

    def step_async(self, actions: object) -> None:
        with self._calling():
            self._before_step(actions)
            self.env.step_async(actions)

    def step_wait(self) -> Any:
        with self._calling():
            return self._record_step(self.env.step_wait())

    def env_method(self, method_name: str, *args: object, **kwargs: object) -> Any:
        """A reset or step through ``env_method`` is not seen, so the episodes are cut there."""
        if method_name in ("reset", "step"):
            self._recorder.lose_call()
        return self.env.env_method(method_name, *args, **kwargs)

    def _before_step(self, actions: object) -> None:
        self._feed.before_step()
        self._actions = own_copy(actions)

    def _record_step(self, result: Any) -> Any:
        observation, reward, dones, infos = result
        terminated, truncated, finals = np.asarray(dones, bool), self._not_truncated, None
        if ended := terminated.nonzero()[0].tolist():
            truncated, finals = truncated.copy(), [None] * len(infos)
            for index in ended:
                truncated[index] = infos[index].get("TimeLimit.truncated", False)
                finals[index] = infos[index].get("terminal_observation")
            terminated = terminated & ~truncated
        if type(observation) is np.ndarray and observation.nbytes <= _SMALL_BATCH_BYTES:
            finals = _as_batch(observation, finals, ended)
        info = joined_info(infos, self.setup.info_entries)
        self._feed.step(self._actions, observation, reward, terminated, truncated, info, finals)
        return result


def _as_batch(observation: Array, finals: Any, ended: Sequence[int]) -> Any:
    """Return the final observations as a whole batch, which is a form that a made step can take.

    If one of them has another shape than the observations, the list ``finals`` is returned.
    """
    if not ended:
        return observation
    batch = observation.copy()
    for index in ended:
        if getattr(finals[index], "shape", None) != batch.shape[1:]:
            return finals
        batch[index] = finals[index]
    return batch


def _fakes_terminal_observations(env: object) -> bool:
    """Whether Isaac Lab's wrapper passes off the next episode's first observation as terminal."""
    return any(
        not getattr(layer.unwrapped.cfg, "compute_final_obs", False)
        for layer in layers(env)
        if is_instance(layer, "isaaclab_rl.sb3", "Sb3VecEnvWrapper")
    )


def _stacked_frames(env: object) -> int:
    """Return how many observations the env's ``VecFrameStack`` stacks, or 1 without one."""
    while env is not None and "stacked_obs" not in vars(env):
        env = vars(env).get("venv")
    return 1 if env is None else int(getattr(vars(env)["stacked_obs"], "n_stack", 1))


def _render(base: Any, envs: Sequence[int]) -> list[Value]:
    """Render only these sub-envs, where ``get_images()`` would render all."""
    if hasattr(base, "envs"):
        return [latest_picture(base.envs[index]) for index in envs]
    if str(base.render_mode).endswith("_list") and base.has_attr(FRAME_LIST):
        return [one_picture(drawn) for drawn in base.get_attr(FRAME_LIST, list(envs))]
    return [one_picture(drawn) for drawn in base.env_method("render", indices=list(envs))]


def _traits(base: Any) -> EnvTraits:
    if hasattr(base, "envs"):
        return probe(Inspector(base.envs[0]))
    if not (hasattr(base, "remotes") and hasattr(base, "has_attr")):
        return EnvTraits()  # A simulator's own VecEnv.

    def get(name: str) -> object:
        return (base.env_method if name in _METHODS else base.get_attr)(name, indices=0)[0]

    return probe(SubEnvInspector(base.has_attr, get))


def joined_info(infos: Sequence[Mapping[str, Any]], named: tuple[Key, ...]) -> dict[str, Any]:
    """Join the sub-envs' infos as a Gymnasium vector env would, with only what may be stored."""
    names = _wanted_among(frozenset().union(*infos), named)
    return _by_name(infos, names) if names else {}


@functools.lru_cache(maxsize=64)
def _wanted_among(names: frozenset[str], named: tuple[Key, ...]) -> list[str]:
    return sorted({*filter(is_stored_unnamed, names), *(names & {entry[0] for entry in named})})


def _by_name(infos: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name in names:
        values = [info[name] for info in infos if name in info]
        if values and isinstance(values[0], Mapping):
            inner = list(dict.fromkeys(key for value in values for key in value))
            joined[name] = _by_name([info.get(name, {}) for info in infos], inner)
        elif values:
            joined[name] = [info.get(name, values[0]) for info in infos]
            joined[f"_{name}"] = np.array([name in info for info in infos])
    return joined
