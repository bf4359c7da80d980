"""The step that each name of a run takes when a call gives none, and the highest of all."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping

from recordkit._base.worker import Inbox, Worker
from recordkit.runs.writers import Writer

Point = tuple[str, float, int]
# How long another process may go without knowing of a higher step.
_SAVE_SECONDS = 0.1


_all: weakref.WeakSet[Steps] = weakref.WeakSet()


def highest_in_process(run: object) -> int:
    """The highest step of the run's loggers in this process, which their leases may lag behind."""
    own = (it for it in list(_all) if (writer := it.writer) is not None and writer.run == run)
    return max((steps._highest for steps in own), default=0)


class Steps:
    """The default step of each name of a run, and the highest step of all.

    ``known`` has the next step by kind and name, and ``first`` gives it for a name not yet seen.
    """

    def __init__(
        self, known: dict[tuple[str, str], int], first: Callable[[str, str], int], inbox: Inbox
    ) -> None:
        self._next = known
        self._first = first
        self._highest = 0
        # The lease in which other processes find the highest step.
        self.writer: Writer | None = None
        self._saver = Worker("steps", inbox)
        self._is_saving = False
        _all.add(self)

    def take(self, kind: str, name: str, step: int | None) -> int:
        following = self._next.get((kind, name))
        if following is None:
            following = self._first(kind, name)
        if step is None:
            step = following
        self._next[kind, name] = following if following > step else step + 1
        if step > self._highest:
            self._highest = step
            if not self._is_saving:
                self._save_highest()
        return step

    def points(self, scalars: dict[str, float], step: int | None) -> list[Point]:
        take = self.take
        return [(name, float(it), take("scalars", name, step)) for name, it in scalars.items()]

    def tell(self) -> None:
        """Put the highest step into the lease."""
        if (writer := self.writer) is not None and self._highest > writer.entry.step:
            writer.update(step=self._highest)

    def _save_highest(self) -> None:
        """At once after a quiet spell, and then at intervals for as long as it rises."""
        self._is_saving = True
        self._saver.later(_SAVE_SECONDS, self._save_again)
        self.tell()

    def _save_again(self) -> None:
        self._is_saving = False
        self.tell()

    def save(self) -> dict[str, int]:
        return {f"{kind}/{name}": step for (kind, name), step in self._next.copy().items()}

    def load(self, saved: Mapping[str, int]) -> None:
        """No counter goes back, so nothing is logged twice at one step."""
        for joined, step in saved.items():
            kind, _, name = joined.partition("/")
            known = self._next.get((kind, name), 0)
            self._next[kind, name] = max(known, step, self._first(kind, name))
