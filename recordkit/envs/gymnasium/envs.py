"""What the recorders need to know about an env with Gymnasium's calls, and how to render it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from recordkit._base.values import is_instance
from recordkit.envs.probe import EnvTraits
from recordkit.envs.rendering import latest_picture
from recordkit.replay.layers import layers
from recordkit.replay.spaces import space_leaves
from recordkit.tape.source import Autoreset


def is_simulator(env: Any) -> bool:
    """Whether it is a batch that looks like one env, as Isaac Lab's, mjlab's and ManiSkill's do."""
    base = getattr(env, "unwrapped", None)
    if isinstance(base, gymnasium.vector.VectorEnv) or not hasattr(base, "single_action_space"):
        return False
    if not (hasattr(base, "num_envs") and hasattr(base, "single_observation_space")):
        return False
    if base.num_envs > 1 or isinstance(env, gymnasium.vector.VectorEnv):  # type: ignore[union-attr]
        return True
    # A wrapper may have made a batch of one into an ordinary env.
    shapes = (getattr(leaf, "shape", None) for _, leaf in space_leaves(env.observation_space))
    return all(shape and shape[0] == 1 for shape in shapes)


def batch_of(env: Any) -> tuple[int, ...]:
    if is_simulator(env):
        return (int(env.unwrapped.num_envs),)
    return (int(env.num_envs),) if isinstance(env, gymnasium.vector.VectorEnv) else ()


def autoreset_of(env: Any, traits: EnvTraits) -> Autoreset | None:
    """How the env says that it resets, if it does say."""
    if is_simulator(env):
        return _simulators_mode(env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return traits.autoreset
    is_wrapped = any(isinstance(each, gymnasium.wrappers.Autoreset) for each in layers(env))
    return "next_step" if is_wrapped else "none" if is_maniskill(env) else None


def is_maniskill(env: Any) -> bool:
    return is_instance(env.unwrapped, "mani_skill.envs.sapien_env", "BaseEnv")


def stacked_frames(env: Any) -> int:
    """How many observations a ``FrameStackObservation`` makes one of, or else 1."""
    sub_envs = getattr(env.unwrapped, "envs", None)
    chain = layers(sub_envs[0] if isinstance(sub_envs, list) else env)
    stacks = (it for it in chain if isinstance(it, gymnasium.wrappers.FrameStackObservation))
    return next((int(stack.stack_size) for stack in stacks), 1)


def _simulators_mode(env: Any) -> Autoreset:
    """Their metadata is no guide: ManiSkill's vector env writes into that of the whole class."""
    base = env.unwrapped
    for holder in (*layers(env), getattr(base, "cfg", None)):
        if (resets := getattr(holder, "auto_reset", None)) is not None:
            return "same_step" if resets else "none"
    return "none" if is_maniskill(env) else "same_step"


def trusts_final(env: Any) -> bool:
    """A wrapper of a simulator's observations knows nothing of the final one in its info."""
    is_wrapped = any(isinstance(each, gymnasium.ObservationWrapper) for each in layers(env))
    is_outside = isinstance(env, gymnasium.vector.VectorEnv)
    return is_outside or not is_wrapped


def draw_for(env: Any, batch: tuple[int, ...]) -> Callable[[Any, Sequence[int]], Any]:
    """How to render an env, chosen once because looking through its wrappers is slow.

    Given the env and some sub-envs, the result gives a list with a picture for each of these, or
    one array from the whole batch. It holds no reference to the env.
    """
    base = env.unwrapped
    if not batch:
        return lambda env, envs: [latest_picture(env)]
    if hasattr(base, "all_env_ids"):  # EnvPool draws only the sub-envs that it is asked for.
        return lambda env, envs: list(env.unwrapped.render(env_ids=list(envs)))
    if not isinstance(env, gymnasium.vector.VectorEnv) or is_simulator(env):
        return lambda env, envs: env.render()
    is_plain = all(
        type(each).render is gymnasium.vector.VectorWrapper.render
        for each in layers(env)
        if isinstance(each, gymnasium.vector.VectorWrapper)
    )
    if is_plain and getattr(base, "envs", None) is not None:
        return lambda env, envs: [latest_picture(env.unwrapped.envs[index]) for index in envs]
    return latest_picture
