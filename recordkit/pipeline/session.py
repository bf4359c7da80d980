"""A recorder's threads, buffers and files, from its first row until it is closed."""

from __future__ import annotations

import abc
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from recordkit._util.worker import Inbox, Worker
from recordkit.capture.chunk import Block
from recordkit.capture.ring import Limits, Ring
from recordkit.errors import InputError
from recordkit.pipeline.boundaries import Boundaries
from recordkit.pipeline.events import Event, Note
from recordkit.pipeline.lookback import Lookback
from recordkit.pipeline.rows import Row
from recordkit.pipeline.selection import Selection

_MAX_LOOKBACK_BYTES = 1 << 30


class Sink(abc.ABC):
    """Where events end up. It is used on the worker only."""

    def prepare(self, found: list[Event]) -> list[Event]:
        """Adjust the events before the flight recorder holds them."""
        return found

    def held_back(self) -> list[Event]:
        """Give up the events that ``prepare`` has not returned yet."""
        return []

    @abc.abstractmethod
    def take(self, found: list[Event]) -> None:
        """The arrays of the events are valid only during this call."""

    def settle(self) -> None:  # noqa: B027 - optional
        """Finish what ``take`` put off. It follows every row, within ``SEAL_SECONDS``."""

    @abc.abstractmethod
    def close(self) -> None: ...


SinkT = TypeVar("SinkT", bound=Sink)


class Session(Generic[SinkT]):
    def __init__(
        self,
        sink: SinkT,
        boundaries: Boundaries,
        selection: Selection,
        limits: Limits,
        lock: threading.RLock,
        inbox: Inbox,
    ) -> None:
        self.sink = sink
        self.worker = Worker("record", inbox)
        self.ring = Ring(
            self.worker, self._consume, sink.settle, selection.buffer_bytes, limits, lock
        )
        self._started = time.perf_counter()
        self._boundaries = boundaries
        self._selection = selection
        self._lookback = (
            Lookback(selection.lookback, boundaries.count) if selection.lookback else None
        )

    def write(self, note: Note, row: Row) -> None:
        specs = self.ring.specs
        self.ring.write(note, row)
        if specs is not self.ring.specs and self._selection.lookback:
            self._check_lookback(self._selection.lookback)

    def _check_lookback(self, lookback: int) -> None:
        needed = lookback * sum(spec.nbytes for spec in self.ring.specs.values())
        budget = self._selection.buffer_bytes or _MAX_LOOKBACK_BYTES
        if needed > budget:
            raise InputError(
                f"lookback={lookback} needs {needed:,} bytes, over the budget of {budget:,}. "
                "Lower lookback, record less (envs=, size=, in_keys=), or raise buffer_bytes."
            )

    def is_slowing_env(self) -> bool:
        waited = self.ring.waited_seconds
        return waited > 1.0 and waited > 0.1 * (time.perf_counter() - self._started)

    def _consume(self, blocks: list[Block]) -> None:
        self._pass_on(self._boundaries.read(blocks))

    def _pass_on(self, found: list[Event]) -> None:
        self._take(self.sink.prepare(found))

    def release_held(self) -> None:
        self._take(self.sink.held_back())

    def _take(self, found: list[Event]) -> None:
        self.sink.take(self._lookback.filter(found) if self._lookback else found)

    def catch_up(self, job: Callable[[], object] = lambda: None) -> None:
        """Run ``job`` on the worker once it has seen every row, and wait for that."""
        self.ring.flush()
        self.worker.submit(job)
        self.worker.wait()

    def close(self) -> None:
        self.catch_up(lambda: self._pass_on(self._boundaries.cut()))
        self.catch_up(self.release_held)
        self.catch_up(self.sink.close)
        self.ring.free()
