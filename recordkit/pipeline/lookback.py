"""The flight recorder: holds recent events back, and lets them through when a trigger fires."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from recordkit.pipeline.events import Alarm, End, Event, Gap, Span


class Lookback:
    def __init__(self, steps: int, lanes: int) -> None:
        self._steps = steps
        self._held: deque[tuple[int, Event]] = deque()
        self._held_steps = 0
        self._count = 0
        # Events that were saved for one trigger are not saved again for the next.
        self._saved_until = np.zeros(lanes, np.int64)

    def filter(self, events: Iterable[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Alarm):
                passed += self._release(event)
            elif not isinstance(event, Gap):
                self._hold(event.copy())
        return passed

    def _hold(self, event: Event) -> None:
        self._held.append((self._count, event))
        self._count += 1
        if not isinstance(event, Span):
            return
        self._held_steps += len(event)
        while self._held_steps > self._steps:
            position, oldest = self._held.popleft()
            if isinstance(oldest, Span):
                excess = min(self._held_steps - self._steps, len(oldest))
                self._held_steps -= excess
                if excess < len(oldest):
                    self._held.appendleft((position, oldest.without_first(excess)))

    def _release(self, alarm: Alarm) -> list[Event]:
        events = [
            event.only(alarm.mask & (self._saved_until <= position))
            for position, event in self._held
        ]
        for index, event in reversed(list(enumerate(events))):
            if isinstance(event, Span):
                events[index] = replace(event, is_final=True)
                break
        self._saved_until[alarm.mask] = self._count
        return [
            replace(event, reason=alarm.reason) if isinstance(event, End | Gap) else event
            for event in (*events, alarm.so_far, Gap(alarm.mask))
        ]
