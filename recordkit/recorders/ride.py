"""Lets statistics be read from the copy that the neighbouring recorder of episodes makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recordkit.recorders.base import Recorder
from recordkit.recorders.episodes.recorder import EpisodeRecorder
from recordkit.recorders.stats import StatsRecorder

# What a recorder knows of the env's calls.
_PLACE = (
    "steps",
    "is_in_call",
    "_frames",
    "_fresh",
    "_is_following",
    "_tape_steps",
    "_extra_steps",
)


class Ride:
    """While it lasts, the adapter calls only the host, and the rider's sink gets its batches.

    It ends when the two would differ: when either is paused or closed. Then the rider takes up the
    open episodes where they are, and ``on_end`` tells the adapter to call it again.
    """

    def __init__(
        self, host: Recorder[Any], rider: Recorder[Any], on_end: Callable[[], None]
    ) -> None:
        self.host, self.rider, self._on_end = host, rider, on_end
        host.ride = rider.ride = self

    @staticmethod
    def suits(host: Recorder[Any], rider: Recorder[Any]) -> bool:
        """Whether the host copies every step that the rider needs, and counts as it does."""
        if not (isinstance(host, EpisodeRecorder) and isinstance(rider, StatsRecorder)):
            return False
        ours, theirs = host.selection, rider.selection
        is_selective = ours.when or ours.step_trigger or ours.keep or ours.lookback
        counts_apart = ours.asks_step or theirs.asks_step
        is_in_use = host.paused or rider.paused or rider.is_open or rider.steps or rider.ride
        is_alike = ours.envs == theirs.envs and not rider.summed_keys
        is_alike &= set(theirs.info_keys) <= set(ours.info_keys)
        return is_alike and not (is_selective or counts_apart or is_in_use)

    def end(self) -> None:
        host, rider = self.host, self.rider
        with host.lock:
            if host.ride is not self:
                return
            host._catch_up()
            for name in _PLACE:
                setattr(rider, name, getattr(host, name))
            rider.count.next_number = host.count.next_number
            host.ride = rider.ride = None
            if host._stages is not None:
                host._stages.rider = None
                rider._open()
                assert rider._stages is not None
                rider._stages.go_on_from(host._stages)
            self._on_end()
