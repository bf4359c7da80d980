"""Knows how an env resets, or works it out from the steps that follow an episode's end."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from recordkit._base.arrays import as_numpy, as_value
from recordkit._base.dtypes import Array
from recordkit.errors import one_of

Mode = Literal["none", "same_step", "next_step"]

UNDECLARED_WARNING = (
    "The env was stepped after an episode had ended, with no reset between, so it seems to reset "
    "by itself. Terminal observations may then belong to the next episode, and are marked missing; "
    "the first is stored as it came if it had been written already. To keep them all, say what the "
    "env does: autoreset='same_step', 'next_step', or 'none' if it simply goes on."
)


def checked_mode(mode: Any) -> Mode | None:
    one_of("autoreset", mode, (None, "none", "same_step", "next_step"))
    return mode  # type: ignore[no-any-return]


class Resetting:
    """How an env resets: as it or its user has ``declared``, or as ``assumed`` until refuted."""

    def __init__(self, declared: Mode | None, assumed: Mode = "none") -> None:
        self.mode: Mode = declared or assumed
        self.is_sure = declared is not None
        # Whether a terminal step's observation and picture may be the next episode's first.
        self.hides_terminal = self.mode == "same_step"

    def settle_on_same_step(self) -> None:
        self.mode, self.is_sure, self.hides_terminal = "same_step", True, True

    def revise(self, ended: Array, reward: Any, done: Array) -> bool:
        """Learn from a step of sub-envs that had ``ended`` and were not reset. Say if it surprised.

        A reset in place of a step has no reward and ends nothing. But neither may a real step, so
        after such a step the terminal observations stay in doubt.
        """
        if self.mode == "none" and done[ended].all():  # It merely goes on past its end.
            return False
        rewards = as_numpy(as_value(reward)).reshape(-1)
        is_rewarded = rewards.any() if rewards.size % len(done) else _any(rewards, ended)
        if is_rewarded or done[ended].any():
            self.settle_on_same_step()
        elif self.mode == "none":
            self.mode, self.hides_terminal = "next_step", True
        else:
            return False
        return True


def _any(values: Array, lanes: Array) -> bool:
    return bool(np.any(values.reshape(len(lanes), -1)[lanes]))
