"""Records a batched simulator that looks like one env: Isaac Lab, mjlab or ManiSkill."""

from __future__ import annotations

from typing import Any

from recordkit.envs.gymnasium.calls import GymCalls
from recordkit.envs.options import Setup
from recordkit.envs.proxy import Adapter


class Simulator(GymCalls, Adapter):
    """The adapter for a batched simulator with Gymnasium's calls.

    Its tensors stay on their device, and are never waited for.
    """

    def __init__(self, env: Any, setup: Setup) -> None:
        super().__init__(env, setup)
        self._follow(setup)
