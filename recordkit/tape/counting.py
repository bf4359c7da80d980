"""Where a recorder's steps and episode numbers start, and how far they have got."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress

from recordkit._base.dtypes import Array
from recordkit.loggers.run_dir import RunDir
from recordkit.runs.counts import Counter, Origin, Position
from recordkit.tape.context import EnvContext

# Asking for the run's latest step reads its files, which is too slow for every step.
_LATEST_SECONDS = 0.05


class RunCount:
    """The step and the episode number from which a recorder counts on in its run.

    The recorders of one env that have one tag share a counter, and so start alike.
    """

    def __init__(self, run_dir: RunDir, tag: str, start_step: int | None) -> None:
        self.origin, self.inherited = Origin(), 0
        self.counter: Counter | None = None
        self._run_dir, self._tag, self._start_step = run_dir, tag, start_step
        self._latest, self._asked_at = 0, -math.inf

    def join(self, context: EnvContext, position: Callable[[], Position], frames: int) -> None:
        """Start counting. ``frames`` were counted earlier, as by the parent of a forked child."""
        self.inherited = frames
        key = (self._run_dir.path, self._tag, self._start_step)
        if key not in context.counters:
            context.counters[key] = self._run_dir.join(self._tag, self._start_step)
        counter = self.counter = context.counters[key]
        self.origin = counter.origin
        counter.follow(position)

    def go_on_from(self, other: RunCount, position: Callable[[], Position]) -> None:
        is_same_tag = other._tag == self._tag and other._run_dir.path == self._run_dir.path
        if is_same_tag and other.counter is not None:
            self.counter = other.counter
            self.origin, self.inherited = other.origin, other.inherited
            self.counter.follow(position)

    def in_run(self, steps: Array) -> Array:
        """On the worker: add the frames of the tag's other writers to this recorder's steps."""
        _save(self.counter)
        return steps if self.counter is None else self.counter.in_run(steps)

    def save_before_batch(self, context: EnvContext) -> None:
        """Save the counts before a batch is written, so that a kill leaves none behind the data."""
        for counter in {self.counter, *list(context.counters.values())}:
            _save(counter)

    def close(self) -> None:
        _save(self.counter)
        with suppress(OSError):
            if self.counter is not None:
                self.counter.release()

    def latest_step(self) -> int:
        if time.monotonic() - self._asked_at > _LATEST_SECONDS:
            self._latest, self._asked_at = self._run_dir.latest(), time.monotonic()
        return self._latest

    def forget_latest(self) -> None:
        self._asked_at = -math.inf


def _save(counter: Counter | None) -> None:
    """Save a counter. A failed disk or service is reported by the write of the data instead."""
    with suppress(OSError):
        if counter is not None:
            counter.save()
