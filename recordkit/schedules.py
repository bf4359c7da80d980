"""When something is due, and which finished episodes are worth keeping."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Literal

from recordkit.errors import InputError, one_of, whole_number


@dataclass(frozen=True)
class Every:
    """A schedule, for a recorder's ``when=`` and for ``LoggerMonitor``.

    Make one with ``Every.seconds``, ``Every.steps``, ``Every.episodes`` or ``Every.counter``.

    Args:
        kind: what is counted: ``"seconds"``, ``"steps"``, ``"episodes"`` or ``"counter"``.
        interval: how many seconds, steps, episodes or counts lie between two due times.
        key: for ``"counter"``, the counter's name.
    """

    kind: Literal["seconds", "counter", "steps", "episodes"]
    interval: float
    key: str | None = None

    def __post_init__(self) -> None:
        one_of("kind", self.kind, ("seconds", "counter", "steps", "episodes"))
        if self.kind == "counter" and not self.key:
            raise InputError("Every.counter needs the name of a counter, such as 'frames'.")
        if self.kind in ("steps", "episodes"):
            whole_number("interval", self.interval)
        elif not isinstance(self.interval, numbers.Real) or not 0 < self.interval < math.inf:
            raise InputError(f"interval must be a positive number, got {self.interval!r}.")

    @classmethod
    def seconds(cls, interval: float) -> Every:
        """Due when ``interval`` seconds have passed since it was last due."""
        return cls("seconds", interval)

    @classmethod
    def counter(cls, key: str, interval: int) -> Every:
        """Due each time ``stats()[key]`` passes a multiple of ``interval``. Monitor only."""
        return cls("counter", interval, key)

    @classmethod
    def steps(cls, interval: int) -> Every:
        """Due at step 0 and every ``interval`` steps of each sub-env."""
        return cls("steps", interval)

    @classmethod
    def episodes(cls, interval: int) -> Every:
        """Due for episode 0 and every ``interval`` episodes of each sub-env."""
        return cls("episodes", interval)


@dataclass(frozen=True)
class Keep:
    """A rule for ``keep=``: an episode is kept if its return is among the best or worst so far.

    Make one with ``Keep.best`` or ``Keep.worst``. The rule is applied as each episode ends, and a
    kept episode is never deleted later, so more than ``k`` accumulate.

    Args:
        kind: ``"best"`` or ``"worst"``.
        k: how many of the episodes so far count as the best or worst.
    """

    kind: Literal["best", "worst"]
    k: int

    def __post_init__(self) -> None:
        one_of("kind", self.kind, ("best", "worst"))
        whole_number("k", self.k)

    @classmethod
    def best(cls, k: int) -> Keep:
        """Keep an episode if its return is among the ``k`` highest so far."""
        return cls("best", k)

    @classmethod
    def worst(cls, k: int) -> Keep:
        """Keep an episode if its return is among the ``k`` lowest so far."""
        return cls("worst", k)
