"""Records a batched simulator that looks like one env: Isaac Lab, mjlab or ManiSkill."""

from __future__ import annotations

from typing import Any

from recordkit.envs.gymnasium.calls import GymCalls
from recordkit.envs.gymnasium.envs import is_simulator
from recordkit.envs.options import Setup
from recordkit.envs.proxy import Adapter
from recordkit.errors import InputError


class Simulator(GymCalls, Adapter):
    """The adapter for a batched simulator with Gymnasium's calls.

    Its tensors stay on their device, and are never waited for.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        self._follow(setup)


def adapter_for(env: Any) -> type[Adapter] | None:
    if hasattr(type(env), "get_observations") and is_simulator(env):
        raise InputError(
            f"{type(env).__name__} is a trainer's own wrapper, which must be the outermost. Call "
            "record() on the env that it wraps, or give the steps to a recordkit.LoopRecorder."
        )
    return Simulator if is_simulator(env) else None
