"""Every use of TorchRL's and tensordict's private parts. Each has a test of what it assumes."""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable
from typing import Any

from tensordict import TensorDict
from torchrl.envs import EnvBase, EnvCreator, ParallelEnv, SerialEnv, get_env_metadata
from torchrl.envs.transforms import VecGymEnvTransform

from recordkit.envs.probe import AttributePath

# Gives a plain TensorDict's own entries, several times faster than items().
entries: Callable[[TensorDict], dict[str, Any]] = operator.attrgetter("_tensordict")


def swapped_out(transform: VecGymEnvTransform) -> Any:
    """What a ``VecGymEnvTransform`` has replaced with stand-ins in the latest step, if anything."""
    return transform._memo.get("saved_next")


def resets_itself(env: EnvBase) -> bool:
    """Whether the env resets within its step, as Isaac Lab does."""
    return bool(env.__dict__.get("_torchrl_native_autoreset"))


def wrapped_env(base: object) -> Any:
    """The other library's env inside one of TorchRL's wrappers, if it is one."""
    return getattr(base, "__dict__", {}).get("_env")


def sub_envs(serial: SerialEnv) -> list[EnvBase]:
    """A ``SerialEnv``'s envs, or none if it has not started."""
    return list(serial.__dict__.get("_envs", ()))


def shares_buffers(parallel: ParallelEnv) -> bool:
    """Whether the workers use shared buffers. Without those they take no nested attribute names."""
    return bool(parallel._use_buffers)


def processes(parallel: ParallelEnv) -> list[Any]:
    return list(vars(parallel).get("_workers") or ())


def call_workers(
    env: ParallelEnv, path: AttributePath, *args: object, **kwargs: object
) -> list[Any]:
    """Return what each worker's env has at ``path``, or what it returns if it is a method."""
    # TorchRL's own proxy refuses names with an underscore, so it is given the path directly.
    return list(type(env.any_attribute)(path if len(path) > 1 else path[0], env)(*args, **kwargs))


def is_throwaway() -> bool:
    """Whether the caller is an env that TorchRL has built only to read its specs.

    ``EnvCreator`` resets and steps that env, and nothing but the call stack tells it from a real
    one.
    """
    probes = (EnvCreator.init_.__code__, get_env_metadata.__code__)
    return any(frame.f_code in probes for frame, _ in traceback.walk_stack(sys._getframe()))
