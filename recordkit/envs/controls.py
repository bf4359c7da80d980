"""The methods that users call on any recorder, whichever framework it is attached to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from recordkit._base.worker import run_all
from recordkit.sinks.group import Group
from recordkit.tape.recorder import Recorder


class Controls:
    """The methods that every public recorder has. A subclass lists what they act on."""

    def _recorders(self) -> Sequence[Recorder[Any]]:
        raise NotImplementedError

    def pause(self) -> None:
        """Stop recording. Episodes and clips in progress end here."""
        run_all(recorder.pause for recorder in self._recorders())

    def resume(self) -> None:
        """Record again from the next step, which may be in the middle of an episode."""
        run_all(recorder.resume for recorder in self._recorders())

    def trigger(self, reason: str = "manual") -> None:
        """Save the last ``lookback`` steps of every sub-env, and return once they are written.

        ``reason`` is stored with them, as ``episode.reason`` or in a clip's ``info``. It is an
        error if the recorder has no ``lookback``.
        """
        for recorder in self._recorders():
            recorder.trigger(reason)

    def stats(self) -> dict[str, float]:
        """Return the recorder's counts.

        They are the ``frames`` taken, the ring's ``queued_bytes`` and ``buffer_bytes``, the
        ``memory_bytes`` held in all, the env's ``waited_seconds``, and for video the ``clips``
        delivered.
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
        """Save the video's last ``lookback`` frames, and return once they are written.

        ``reason`` is stored in the clip's ``info``. It is an error if no ``lookback`` was given.
        """
        (self._group.video or self._group.members[0]).trigger(reason)

    def stats(self) -> dict[str, float]:
        """Return the counts of the episodes, statistics and video together.

        ``frames`` is the most that one of them has taken. The rings' ``queued_bytes`` and
        ``buffer_bytes``, the ``memory_bytes`` held in all, the env's ``waited_seconds`` and the
        ``clips`` delivered are sums.
        """
        frames = max(recorder.stats()["frames"] for recorder in self._recorders())
        return super().stats() | {"frames": frames}

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Return once every step so far is committed, and every finished episode and clip logged.

        It ends the clip in progress. That is logged at ``step``, and with ``_<suffix>`` after its
        name, if these are given.
        """
        self._group.dump(suffix, step)
