"""Looks through an env's wrappers, and tells which library they are of without importing it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from recordkit._base.values import is_instance

# What the libraries' wrappers call the env that they wrap.
_WRAPPED = frozenset(
    ("_recordkit", "env", "_env", "venv", "_venv", "base_env", "aec_env", "_environment", "gym_env")
)
# The OpenGL contexts of each dm_control physics that has been rendered, for as long as it lives.
_CONTEXTS: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def layers(env: object) -> Iterator[Any]:
    """The env and what it wraps, outermost first.

    Only a layer's own attributes are read, since a wrapper may pass any other name on to the env
    within, or to a worker.
    """
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        slots = (name for kind in type(env).__mro__ for name in vars(kind).get("__slots__", ()))
        own: dict[str, Any] = {name: getattr(env, name, None) for name in slots if name in _WRAPPED}
        own |= getattr(env, "__dict__", {})
        own = own | own["_modules"] if "_modules" in own else own  # As a torch module has.
        env = next((own[name] for name in own if name in _WRAPPED and own[name] is not None), None)


def recording_layers(env: Any) -> list[Any]:
    """The wrappers and transforms of an env that are recordkit's."""
    candidates = [*layers(env), *(env.modules() if is_torchrl(env) else ())]
    return [layer for layer in candidates if hasattr(type(layer), "_recorders")]


def is_gymnasium(env: object) -> bool:
    return is_instance(env, "gymnasium", "Env")


def is_vector(env: object) -> bool:
    return is_instance(env, "gymnasium.vector", "VectorEnv")


def is_dm_env(env: object) -> bool:
    return is_instance(env, "dm_env", "Environment")


def is_torchrl(env: object) -> bool:
    return is_instance(env, "torchrl.envs", "EnvBase")


def is_dm_control(env: Any) -> bool:
    """Whether the env is one of dm_control's tasks on MuJoCo."""
    is_task = is_instance(env, "dm_control.rl.control", "Environment")
    return is_task and is_instance(env.physics, "dm_control.mujoco", "Physics")


def render_physics(physics: Any, *size: int, camera_id: int = -1) -> Any:
    """Render with dm_control, which hangs if the garbage collector frees its OpenGL contexts.

    So the contexts are held in ``_CONTEXTS``, and are freed just after the physics, never with it.
    """
    _CONTEXTS[physics] = physics.contexts
    return physics.render(*size, camera_id=camera_id)


def base_of(env: Any) -> Any:
    """The *base env*: the simulator itself, inside all of the env's wrappers and transforms."""
    while is_torchrl(env) and "base_env" in env._modules:
        env = env.base_env
    if is_torchrl(env):
        inner = vars(env).get("_env")
        is_foreign = is_gymnasium(inner) or is_vector(inner) or is_dm_env(inner)
        return base_of(inner) if is_foreign else env
    if is_dm_env(env):
        return [layer for layer in layers(env) if is_dm_env(layer)][-1]
    return getattr(env, "unwrapped", env)


def dm_control_in(base: object) -> Any:
    """The dm_control env that the base env is, or holds as Shimmy's does. Otherwise None."""
    return next(filter(is_dm_control, layers(base)), None)
