"""A recorder's part in ``max_bytes``: it stops there, or makes room as it writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from recordkit.errors import InputError, one_of, whole_number
from recordkit.loggers.run_dir import RunDir
from recordkit.runs.dropping import Room

OnFull = Literal["stop", "drop_oldest"]
# All the writers together add this share of the budget between two checks of its size.
_CHECK_SHARE = 1 / 50


def check_budget(max_bytes: int | None, on_full: OnFull) -> None:
    one_of("on_full", on_full, ("stop", "drop_oldest"))
    if max_bytes is not None:
        whole_number("max_bytes", max_bytes)
    elif on_full != "stop":
        raise InputError("on_full='drop_oldest' needs max_bytes, the size to stay within.")


class Limit:
    """One writer's watch on a recording that stops at ``max_bytes``, and may have other writers."""

    def __init__(self, measure: Callable[[], int], max_bytes: int) -> None:
        self._measure, self._max_bytes = measure, max_bytes
        self._size, self._unmeasured = 0, max_bytes

    def admits(self, nbytes: int) -> bool:
        if self._unmeasured + nbytes >= self._max_bytes * _CHECK_SHARE:
            self._size, self._unmeasured = self._measure(), 0
        self._unmeasured += nbytes
        return self._size + self._unmeasured <= self._max_bytes


class Budget:
    """One writer's watch on a run that drops its oldest data to stay within ``max_bytes``."""

    def __init__(self, run_dir: RunDir, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.room = Room()  # What the latest check found in the run.
        self._run_dir = run_dir
        self._unmeasured = max_bytes

    def spend(self, nbytes: int) -> bool:
        """Count what was written, and say whether it is time to make room."""
        self._unmeasured += nbytes
        return self._unmeasured * self.room.writers >= self.max_bytes * _CHECK_SHARE

    def make_room(self) -> None:
        self._unmeasured = 0
        self.room = self._run_dir.make_room(self.max_bytes)
