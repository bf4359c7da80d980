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
    """Whether the env is a batch that looks like one env, as in Isaac Lab, mjlab and ManiSkill."""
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
    """Return the way of resetting that the env declares, or None if it declares none."""
    if is_simulator(env):
        return _simulator_autoreset(env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return traits.autoreset
    if any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in layers(env)):
        return "next_step"
    return "none" if is_maniskill(env) else None


def is_maniskill(env: Any) -> bool:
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
    return "none" if is_maniskill(env) else "same_step"


def trusts_final(env: object) -> bool:
    """Whether the final observation in the info has passed through the observations' wrappers."""
    is_wrapped = any(isinstance(layer, gymnasium.ObservationWrapper) for layer in layers(env))
    # A vector env is outside such wrappers, and so makes its info from what they return.
    return isinstance(env, gymnasium.vector.VectorEnv) or not is_wrapped


def draw_for(env: Any, batch: tuple[int, ...]) -> Callable[[Any, Sequence[int]], object]:
    """Return ``draw(env, envs)`` for this env. It is chosen once, since searching wrappers is slow.

    The function returns a list with a picture for each of ``envs``, or one array for the whole
    batch. It holds no reference to the env.
    """
    base = env.unwrapped
    if not batch:
        return lambda env, envs: [latest_picture(env)]
    if hasattr(base, "all_env_ids"):  # EnvPool draws only the sub-envs that it is asked for.
        return lambda env, envs: list(env.unwrapped.render(env_ids=list(envs)))
    if not isinstance(env, gymnasium.vector.VectorEnv) or is_simulator(env):
        return lambda env, envs: env.render()
    wrappers_only_forward = all(
        type(layer).render is gymnasium.vector.VectorWrapper.render
        for layer in layers(env)
        if isinstance(layer, gymnasium.vector.VectorWrapper)
    )
    if wrappers_only_forward and getattr(base, "envs", None) is not None:
        return lambda env, envs: [latest_picture(env.unwrapped.envs[index]) for index in envs]
    return latest_picture
