"""Every use of TorchRL's and tensordict's private parts. Each has a test of what it assumes."""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torchrl.envs import EnvCreator, get_env_metadata

from recordkit.envs.probe import Path

# Gives a plain TensorDict's own entries, several times faster than items().
entries: Callable[[Any], dict[str, Any]] = operator.attrgetter("_tensordict")


def swapped_out(transform: Any) -> Any:
    """What a ``VecGymEnvTransform`` has replaced with stand-ins in the latest step, if anything."""
    return transform._memo.get("saved_next")


def resets_itself(env: Any) -> bool:
    """Whether the env resets within its step, as Isaac Lab does."""
    return bool(env.__dict__.get("_torchrl_native_autoreset"))


def wrapped_env(base: Any) -> Any:
    """The other library's env inside one of TorchRL's wrappers, if it is one."""
    return getattr(base, "__dict__", {}).get("_env")


def sub_envs(serial: Any) -> list[Any]:
    """A ``SerialEnv``'s envs, or none if it has not started."""
    return list(serial.__dict__.get("_envs", ()))


def shares_buffers(parallel: Any) -> bool:
    """If not, a ``ParallelEnv``'s workers take no nested attribute names."""
    return bool(parallel._use_buffers)


def processes(parallel: Any) -> list[Any]:
    return list(vars(parallel).get("_workers") or ())


def call_workers(env: Any, path: Path, *args: Any, **kwargs: Any) -> list[Any]:
    # TorchRL's own proxy refuses names with an underscore, so it is given the path directly.
    return list(type(env.any_attribute)(path if len(path) > 1 else path[0], env)(*args, **kwargs))


def is_throwaway() -> bool:
    """Whether the caller is an env that TorchRL has built only to read its specs.

    ``EnvCreator`` resets and steps that env, and nothing but the call stack tells it from a real
    one.
    """
    probes = (EnvCreator.init_.__code__, get_env_metadata.__code__)
    return any(frame.f_code in probes for frame, _ in traceback.walk_stack(sys._getframe()))
