"""Holds the steps of unfinished episodes until ``keep`` has judged them."""

from __future__ import annotations

import pickle
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from recordkit.pipeline.events import End, Event, Span
from recordkit.pipeline.gates import Judge

_IN_MEMORY = 16 << 20
_SEGMENT = 256 << 20


class Spool:
    """Spills into anonymous temporary files, which vanish with the process however it ends."""

    def __init__(self, judge: Judge, lanes: int) -> None:
        self._judge = judge
        self._spans: deque[tuple[int, IO[bytes], int]] = deque()
        self._count = 0
        # The first span that each lane's open episode needs.
        self._needs = np.full(lanes, np.inf)

    def filter(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Span):
                self._hold(event)
            elif isinstance(event, End):
                kept = self._judge.kept(event)
                if kept.any():
                    yield from self._replay(kept)
                    yield event.only(kept)
                self._needs[event.lanes] = np.inf
                self._forget(self._needs.min())

    def close(self) -> None:
        self._forget(np.inf)

    def _hold(self, span: Span) -> None:
        file = self._spans[-1][1] if self._spans else None
        if file is None or file.seek(0, 2) > _SEGMENT:
            file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        offset = file.tell()
        pickle.dump(span, file, pickle.HIGHEST_PROTOCOL)
        self._spans.append((self._count, file, offset))
        np.minimum(self._needs, self._count, out=self._needs, where=span.active)
        self._count += 1

    def _replay(self, lanes: np.ndarray) -> Iterator[Span]:
        oldest = self._needs[lanes].min()
        for position, file, offset in self._spans:
            if position >= oldest:
                file.seek(offset)
                yield pickle.load(file).only(lanes & (self._needs <= position))

    def _forget(self, before: float) -> None:
        while self._spans and self._spans[0][0] < before:
            _, file, _ = self._spans.popleft()
            if not self._spans or self._spans[0][1] is not file:
                file.close()
