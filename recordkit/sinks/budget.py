"""A recorder's part in ``on_full="drop_oldest"``: it makes room as it writes."""

from __future__ import annotations

from typing import Literal

from recordkit.errors import InputError, one_of, whole_number
from recordkit.loggers.home import Home
from recordkit.runs.budget import Room

OnFull = Literal["stop", "drop_oldest"]
# All the writers together add this share of the budget between two checks of its size.
_CHECK_SHARE = 1 / 50


def check_budget(max_bytes: int | None, on_full: OnFull) -> None:
    one_of("on_full", on_full, ("stop", "drop_oldest"))
    if max_bytes is not None:
        whole_number("max_bytes", max_bytes)
    elif on_full != "stop":
        raise InputError("on_full='drop_oldest' needs max_bytes, the size to stay within.")


class Budget:
    """One writer's watch on ``max_bytes``. ``room`` is what it last found in the run."""

    def __init__(self, home: Home, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.room = Room()
        self._home = home
        self._unseen = max_bytes

    def spend(self, nbytes: int) -> bool:
        """Count what was written, and say whether it is time to make room."""
        self._unseen += nbytes
        return self._unseen * self.room.writers >= self.max_bytes * _CHECK_SHARE

    def make_room(self) -> None:
        self._unseen = 0
        self.room = self._home.make_room(self.max_bytes)
