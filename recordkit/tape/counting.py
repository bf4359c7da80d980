"""Where a recorder's steps and episode numbers start, and how far they have got."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from recordkit._base.dtypes import Array
from recordkit.runs.counts import Counter, Origin, Position
from recordkit.tape.ring import Count

if TYPE_CHECKING:
    from recordkit.tape.recorder import Recorder

# Asking for the run's latest step reads its files, which is too slow for every step.
_LATEST_SECONDS = 0.05


class RunCount:
    """The step and the episode number from which a recorder counts on in its run.

    The recorders of one env that have one tag share a counter, and so start alike.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.origin = Origin()
        # The frames that were counted earlier, as by the parent of a forked child.
        self.inherited = 0
        self.counter: Counter | None = None
        self._recorder = recorder
        self._place = (recorder.run_dir.path, recorder.full_tag)
        # The latest answer of `global_step`, and when the run was last asked for its own.
        self._given_step, self._asked_at = 0, -math.inf

    def start(self) -> None:
        """Join the run's count. It waits for the env's first call, so an unused copy adds none."""
        if self.counter is not None:
            return
        recorder, start_step = self._recorder, self._recorder.selection.start_step
        recorder.admit(recorder.run_dir, recorder.source, True)
        self.inherited = recorder.steps * recorder.source.env_count
        counters, key = recorder.context.counters, (*self._place, start_step)
        if key not in counters:
            counters[key] = recorder.run_dir.join(recorder.full_tag, start_step)
        self._follow(counters[key])
        for tape in recorder.all_tapes:
            tape.count_from(self.origin.number)

    def go_on_from(self, other: RunCount) -> None:
        if other._place == self._place and other.counter is not None:
            self.inherited = other.inherited
            self._follow(other.counter)

    def _follow(self, counter: Counter) -> None:
        self.counter, self.origin = counter, counter.origin
        counter.follow(self._position)

    @property
    def _own_frames(self) -> int:
        return self._recorder.steps * self._recorder.source.env_count - self.inherited

    def _position(self) -> Position:
        selection = self._recorder.selection
        number = max(tape.next_number for tape in self._recorder.all_tapes)
        if not selection.asks_step:
            return Position(self._own_frames, number)
        return Position(0, number, self._given_step if callable(selection.global_step) else 0)

    def coming(self) -> Count:
        """Return the coming step's number on the env's clock and in the run."""
        recorder = self._recorder
        if recorder.selection.asks_step:
            return Count(recorder.env_step, self._given_step, 0)
        step = self.origin.step + self._own_frames
        return Count(recorder.env_step, step, recorder.source.env_count)

    def ask_step(self) -> None:
        """Get the training step from the ``global_step`` function, or else from the run."""
        recorder = self._recorder
        try:
            if callable(ask := recorder.selection.global_step):
                self._given_step = int(ask())
            elif time.monotonic() - self._asked_at > _LATEST_SECONDS:
                self._given_step, self._asked_at = recorder.run_dir.latest(), time.monotonic()
        except Exception as error:
            recorder.inbox.fail(error)

    def forget_latest(self) -> None:
        self._asked_at = -math.inf

    def in_run(self, steps: Array) -> Array:
        """On the worker: add the frames of the tag's other writers to this recorder's steps."""
        _save(self.counter)
        return steps if self.counter is None else self.counter.in_run(steps)

    def save_before_batch(self) -> None:
        """Save the counts before a batch is written, so that a kill leaves none behind the data."""
        for counter in {self.counter, *list(self._recorder.context.counters.values())}:
            _save(counter)

    def close(self) -> None:
        _save(self.counter)
        with suppress(OSError):
            if self.counter is not None:
                self.counter.release()


def _save(counter: Counter | None) -> None:
    """Save a counter. A failed disk or service is reported by the write of the data instead."""
    with suppress(OSError):
        if counter is not None:
            counter.save()
