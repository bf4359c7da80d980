"""The methods that users call on any recorder, whichever framework it is attached to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from recordkit._util.worker import run_all
from recordkit.recorders.base import Recorder
from recordkit.recorders.group import Group


class Controls:
    def _recorders(self) -> Sequence[Recorder[Any]]:
        raise NotImplementedError

    def pause(self) -> None:
        """Stop recording. Episodes and clips in progress end here."""
        run_all(recorder.pause for recorder in self._recorders())

    def resume(self) -> None:
        """Record again from the next step, which may be in the middle of an episode."""
        run_all(recorder.resume for recorder in self._recorders())

    def trigger(self, reason: str = "manual") -> None:
        """Save the last ``lookback`` steps of every sub-env, and return once they are written."""
        for recorder in self._recorders():
            recorder.trigger(reason)

    def stats(self) -> dict[str, float]:
        """``frames`` taken, the ring's ``queued_bytes`` and ``buffer_bytes``, ``memory_bytes`` held
        in all, and the env's ``waited_seconds``.
        """
        names = ("frames", "queued_bytes", "buffer_bytes", "memory_bytes", "waited_seconds")
        total = Counter(dict.fromkeys(names, 0))
        for recorder in self._recorders():
            total.update(recorder.stats())
        return dict(total)


class GroupControls(Controls):
    """The controls of a whole run: each acts on its episodes, statistics and video together."""

    _group: Group

    def _recorders(self) -> Sequence[Recorder[Any]]:
        return self._group.members

    def trigger(self, reason: str = "manual") -> None:
        """Save the video's last ``lookback`` frames, and return once they are written."""
        (self._group.video or self._group.members[0]).trigger(reason)

    def stats(self) -> dict[str, float]:
        """As for any recorder. ``frames`` is the most that one of the three has taken."""
        frames = max(recorder.stats()["frames"] for recorder in self._recorders())
        return super().stats() | {"frames": frames}

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Return once every step so far is committed, and every episode and clip logged."""
        self._group.dump(suffix, step)
