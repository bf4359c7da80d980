"""The step that each name of a run takes when a call gives none, and the highest of all."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

from recordkit._base.worker import Inbox, Worker
from recordkit.runs.writers import Writer

# A scalar's name, value and step.
Point = tuple[str, float, int]
# How long another process may go without knowing of a higher step.
_PUBLISH_SECONDS = 0.1
_instances: weakref.WeakSet[Steps] = weakref.WeakSet()


def highest_in_process(run: Path) -> int:
    """The highest step of the run's loggers in this process, which their leases may lag behind."""
    of_run = (steps for steps in list(_instances) if (lease := steps.writer) and lease.run == run)
    return max((steps._highest for steps in of_run), default=0)


class Steps:
    """The default step of each name of a run, and the highest step of all.

    ``next_steps`` is by kind and name. ``first_step`` is asked about a name that is not in it.
    """

    def __init__(
        self,
        next_steps: dict[tuple[str, str], int],
        first_step: Callable[[str, str], int],
        inbox: Inbox,
    ) -> None:
        self._next = next_steps
        self._first_step = first_step
        self._highest = 0
        # The lease in which other processes find the highest step.
        self.writer: Writer | None = None
        self._publisher = Worker("steps", inbox)
        self._is_publish_due = False
        _instances.add(self)

    def take(self, kind: str, name: str, step: int | None) -> int:
        """Return ``step``, or by default the name's next one, and count it as used."""
        next_step = self._next.get((kind, name))
        if next_step is None:
            next_step = self._first_step(kind, name)
        if step is None:
            step = next_step
        self._next[kind, name] = next_step if next_step > step else step + 1
        if step > self._highest:
            self._highest = step
            if not self._is_publish_due:
                self._publish_now_and_later()
        return step

    def points(self, scalars: dict[str, float], step: int | None) -> list[Point]:
        take = self.take
        return [(name, float(scalars[name]), take("scalars", name, step)) for name in scalars]

    def publish_highest(self) -> None:
        """Put the highest step into the lease."""
        if (writer := self.writer) is not None and self._highest > writer.entry.step:
            writer.update(step=self._highest)

    def _publish_now_and_later(self) -> None:
        """A rise after a quiet spell is published at once, and further ones at intervals."""
        self._is_publish_due = True
        self._publisher.later(_PUBLISH_SECONDS, self._publish_when_due)
        self.publish_highest()

    def _publish_when_due(self) -> None:
        self._is_publish_due = False
        self.publish_highest()

    def save(self) -> dict[str, int]:
        return {f"{kind}/{name}": step for (kind, name), step in self._next.copy().items()}

    def load(self, saved: Mapping[str, int]) -> None:
        """Go on from what ``save`` gave. No counter goes back, so no step is used twice."""
        for joined, step in saved.items():
            kind, _, name = joined.partition("/")
            known = self._next.get((kind, name), 0)
            self._next[kind, name] = max(known, step, self._first_step(kind, name))
