"""Lets statistics be read from the copy that the neighbouring recorder of episodes makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from recordkit.sinks.episodes.recorder import EpisodeRecorder
from recordkit.sinks.stats import StatsRecorder
from recordkit.tape.recorder import Recorder

# What a recorder knows of the env's calls.
_CALL_STATE = (
    "steps",
    "is_in_call",
    "_frames",
    "_fresh",
    "_is_following",
    "_tape_steps",
    "_extra_steps",
)


class SharedCopy:
    """A link by which one recorder, the guest, reads the batches of another, the host.

    While it lasts, the adapter calls only the host. It ends when the two would differ: when either
    is paused or closed. Then the guest takes up the open episodes where they are, and ``on_end``
    tells the adapter to call it again.
    """

    def __init__(
        self, host: Recorder[Any], guest: Recorder[Any], on_end: Callable[[], None]
    ) -> None:
        self.host, self.guest, self._on_end = host, guest, on_end
        host.shared_copy = guest.shared_copy = self

    @staticmethod
    def suits(host: Recorder[Any], guest: Recorder[Any]) -> bool:
        """Whether the host copies every step that the guest needs, and counts as it does."""
        if not (isinstance(host, EpisodeRecorder) and isinstance(guest, StatsRecorder)):
            return False
        ours, theirs = host.selection, guest.selection
        is_selective = ours.when or ours.step_trigger or ours.keep or ours.lookback
        counts_apart = ours.asks_step or theirs.asks_step
        is_in_use = host.paused or guest.paused or guest.is_open or guest.steps or guest.shared_copy
        is_alike = ours.envs == theirs.envs and not guest.summed_keys
        is_alike &= set(theirs.info_keys) <= set(ours.info_keys)
        return is_alike and not (is_selective or counts_apart or is_in_use)

    def end(self) -> None:
        host, guest = self.host, self.guest
        with host.lock:
            if host.shared_copy is not self:
                return
            host._catch_up()
            for name in _CALL_STATE:
                setattr(guest, name, getattr(host, name))
            guest.count.next_number = host.count.next_number
            host.shared_copy = guest.shared_copy = None
            if host._stages is not None:
                host._stages.guest_sink = None
                guest._open()
                assert guest._stages is not None
                guest._stages.go_on_from(host._stages)
            self._on_end()
