"""The training step at which a recorder stands."""

from __future__ import annotations

from typing import Any

from recordkit.store.counts import Position
from recordkit.tape.gates import Turns
from recordkit.tape.resources import Resources, SinkT


class Counted(Resources[SinkT]):
    """The part of a recorder that places the env's own steps in the run's count."""

    # The env's steps since this recorder joined it, whether recorded or not.
    steps = 0
    _turns: Turns | None = None
    # The latest answer of ``global_step``, if it is asked.
    _global_step: int | None = None

    def start_counting(self) -> None:
        """At the env's first call, so that a copy that is only sent to a worker counts nothing."""
        if self.count.counter is None:
            self.count.join(self.tape, self._position)
            if self._turns is not None:
                self._turns.first_number = self.count.next_number
        if self.shared_copy is not None and self.shared_copy.host is self:
            self.shared_copy.guest.start_counting()

    def _position(self) -> Position:
        host: Counted[Any] = self if self.shared_copy is None else self.shared_copy.host
        step = self.count.first_step + host.steps * self.lanes.total
        if self.selection.asks_step:
            step = (self._global_step or 0) if callable(self.selection.global_step) else 0
        number = host.count.next_number if self._turns is None else self._turns.next_number
        return Position(step, number)

    def _ask_global_step(self) -> int:
        try:
            ask = self.selection.global_step
            return int(ask()) if callable(ask) else self.count.latest_step()
        except Exception as error:
            self.inbox.fail(error)
            return self._global_step or 0
