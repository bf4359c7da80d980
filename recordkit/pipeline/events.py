"""What travels through the ring, and the events that the worker makes of it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key

# The recorder's own columns start with an empty string, which no tensordict key does.
RESET_MASK: Key = ("", "reset")
STEP_MASK: Key = ("", "active")
ALARM_MASK: Key = ("", "alarm")
FIRST: Key = ("", "first")
FRAME: Key = ("", "frame")
EVIDENCE: Key = ("", "evidence")

START = np.dtype(
    [
        ("episode", "i8"),  # unique within one run of a recorder
        ("number", "i8"),  # counts the episodes of one lane
        ("time", "f8"),
        ("global_step", "i8"),
        ("env_step", "i8"),
        ("whole", "?"),  # false if the recorder joined after the episode had begun
    ]
)


class Kind(enum.Enum):
    BEGIN = enum.auto()
    STEP = enum.auto()
    LATE_FRAME = enum.auto()
    GAP = enum.auto()
    ALARM = enum.auto()


@dataclass(slots=True)
class Note:
    """What the host knows about a row."""

    kind: Kind
    time: float
    env_step: int
    global_step: int
    # Which lanes are due and their episode numbers, if the env's thread could work that out.
    schedule: tuple[Array, Array] | None = None
    objects: dict[Key, list[bytes]] | None = None
    reason: str | None = None


def _copied(values: dict[Key, Array]) -> dict[Key, Array]:
    return {key: value.copy() for key, value in values.items()}


@dataclass(slots=True)
class Begin:
    """The lanes in ``mask`` were reset. Each value is ``[lanes, ...]``."""

    mask: Array
    values: dict[Key, Array]
    # Whether the whole batch was reset, sub-envs that are not recorded included.
    is_total: bool

    def only(self, lanes: Array) -> Begin:
        return replace(self, mask=self.mask & lanes)

    def copy(self) -> Begin:
        return replace(self, values=_copied(self.values))


@dataclass(slots=True)
class Span:
    """Steps of the ``active`` lanes with no boundary among them.

    Values are ``[rows, lanes, ...]``.
    """

    values: dict[Key, Array]
    active: Array
    starts: Array
    steps_before: Array
    returns: Array
    rewards: Array
    # The lanes whose episode ends with the last row, if any does.
    done: Array | None
    env_step: int
    global_steps: list[int]
    # Reset data for the lanes that take their first step here: their indices, and their values.
    firsts: list[tuple[Array, dict[Key, Array]]] = field(default_factory=list)

    # Whether a trigger fired on the last row, which must then be stored whatever `skip` is.
    is_final: bool = False

    def __len__(self) -> int:
        return len(self.returns)

    def only(self, lanes: Array) -> Span:
        return replace(self, active=self.active & lanes)

    def copy(self) -> Span:
        return replace(self, values=_copied(self.values))

    def without_first(self, rows: int) -> Span:
        return replace(
            self,
            values={key: value[rows:] for key, value in self.values.items()},
            steps_before=self.steps_before + rows,
            env_step=self.env_step + rows,
            global_steps=self.global_steps[rows:],
            returns=self.returns[rows:],
            rewards=self.rewards[rows:],
            firsts=[] if rows else self.firsts,
        )


@dataclass(slots=True)
class End:
    """Episodes that are over. Every array has one entry for each of ``lanes``."""

    lanes: Array
    starts: Array
    lengths: Array
    totals: Array
    endings: Array
    sums: dict[Key, Array]
    last: dict[Key, Array]
    by_reset: bool = False
    reason: str | None = None

    def only(self, lanes: Array) -> End:
        kept = lanes[self.lanes]
        return End(
            self.lanes[kept],
            self.starts[kept],
            self.lengths[kept],
            self.totals[kept],
            self.endings[kept],
            {key: value[kept] for key, value in self.sums.items()},
            {key: value[kept] for key, value in self.last.items()},
            self.by_reset,
            self.reason,
        )

    def copy(self) -> End:
        return self


@dataclass(slots=True)
class LateFrame:
    """A picture of the latest step, which was skipped and then turned out to be the last."""

    values: dict[Key, Array]

    def only(self, lanes: Array) -> LateFrame:
        return self

    def copy(self) -> LateFrame:
        return LateFrame(_copied(self.values))


@dataclass(slots=True)
class Gap:
    """What comes next for the lanes in ``mask`` does not follow from what came before."""

    mask: Array
    reason: str | None = None

    def only(self, lanes: Array) -> Gap:
        return replace(self, mask=self.mask & lanes)

    def copy(self) -> Gap:
        return self


@dataclass(slots=True)
class Alarm:
    """A trigger fired for the lanes in ``mask``. ``so_far`` describes their open episodes."""

    mask: Array
    reason: str
    so_far: End

    def only(self, lanes: Array) -> Alarm:
        return replace(self, mask=self.mask & lanes)

    def copy(self) -> Alarm:
        return self


Event = Begin | Span | End | LateFrame | Gap | Alarm


@dataclass(frozen=True)
class Outcome:
    """A finished episode, as ``keep`` sees it. ``last`` holds the values of its last step."""

    length: int
    total_reward: float
    end: str
    env: int
    number: int
    last: dict[Any, Any]
