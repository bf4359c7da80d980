"""The three recorders of a run, which an adapter drives as one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from recordkit._base.arrays import Value
from recordkit._base.dtypes import Key
from recordkit._base.worker import Inbox, run_all
from recordkit.sinks.episodes.recorder import EpisodeRecorder
from recordkit.sinks.shared_copy import SharedCopy
from recordkit.sinks.stats import StatsRecorder
from recordkit.sinks.video.recorder import ClipRecorder
from recordkit.tape.adding import RolloutRecorder
from recordkit.tape.lanes import Lanes
from recordkit.tape.recorder import Recorder
from recordkit.tape.source import Keys, MakeTracker, Row, Source
from recordkit.tape.tape import Tape


class Group:
    """A run's recorders of episodes, statistics and video, which take calls as one ``Recorder``.

    ``on_no_pictures`` is called, with the env's ``Source.track``, if there is nothing to film.
    """

    def __init__(
        self,
        episodes: EpisodeRecorder | None,
        stats: StatsRecorder | None,
        video: ClipRecorder | None,
        on_no_pictures: Callable[[MakeTracker | None], None],
    ) -> None:
        self.episodes, self.stats, self.video = episodes, stats, video
        self.members: list[Recorder[Any]] = [each for each in (episodes, stats, video) if each]
        self.has_trigger = video is not None and video.has_trigger
        self.is_filming = False
        self._on_no_pictures = on_no_pictures
        # The members that need the env's calls.
        self._called: list[Recorder[Any]] = []

    @property
    def inbox(self) -> Inbox:
        return self.members[0].inbox

    def check_envs(self, batch: tuple[int, ...]) -> None:
        """Raise now if an option names a sub-env that there isn't."""
        for recorder in self.members:
            Lanes(batch, recorder.selection.envs)

    def bind(self, source: Source, tape: Tape) -> None:
        self.bind_values(source, tape)
        self.bind_video(source, tape)

    def bind_values(self, source: Source, tape: Tape) -> None:
        """Have the episodes and statistics follow an env."""
        episodes, stats = self.episodes, self.stats
        for recorder in self.members:
            if recorder is not self.video:
                recorder.bind(source, tape)
        if episodes and stats and SharedCopy.suits(episodes, stats):
            SharedCopy(episodes, stats, self._choose_called)
        self._choose_called()

    def bind_video(self, source: Source, tape: Tape) -> None:
        if self.video is not None:
            self.is_filming = self.video.asked_options.can_film(source)
            if self.is_filming:
                self.video.bind(source, tape)
                self.video.steps = max(self.video.steps, tape.steps)  # It may have joined late.
            else:
                tape.listen(self.video.inbox)
        self._choose_called()
        if self.video is not None and not self.is_filming:
            self._on_no_pictures(source.track)

    def _choose_called(self) -> None:
        is_guest = self.stats is not None and self.stats.shared_copy is not None
        idle = (self.stats if is_guest else None, None if self.is_filming else self.video)
        self._called = [each for each in self.members if each not in idle]

    def before_reset(self, mask: Value | None = None) -> None:
        for recorder in self._called:
            recorder.before_reset(mask)

    def reset(self, observe: Callable[[], Row], mask: Value | None = None) -> None:
        for recorder in self._called:
            recorder.reset(observe, mask)

    def before_step(self, observe: Callable[[], Row]) -> bool:
        is_wanted = False
        for recorder in self._called:
            is_wanted |= recorder.before_step(observe)
        return is_wanted

    def step(
        self,
        keys: Keys,
        values: Sequence[Any],
        active: Value | None = None,
        for_trigger: Callable[[], Any] | None = None,
    ) -> None:
        for recorder in self._called:
            recorder.step(keys, values, active, for_trigger if recorder is self.video else None)

    def add(self, steps: dict[Key, Any], length: int) -> None:
        """A rollout, for all but the video."""
        for recorder in self._called:
            if isinstance(recorder, RolloutRecorder):
                recorder.add(steps, length, True, lambda row: None)

    def pass_step(self, active: Value | None = None) -> None:
        for recorder in self._called:
            recorder.pass_step(active)

    def doubt_terminal(self) -> None:
        if self.episodes is not None:
            self.episodes.doubt_terminal()

    def cancel_step(self) -> None:
        for recorder in self._called:
            recorder.cancel_step()

    def lose_call(self, warns: bool = False) -> None:
        for recorder in self._called:
            recorder.lose_call(warns and recorder is self._called[0])

    def give_up_lead(self) -> None:
        for recorder in self.members:
            recorder.give_up_lead()

    def dump(self, suffix: str | None, step: int | None) -> None:
        """Return once the steps so far are committed, and their ends and clips logged."""
        jobs: list[Any] = [
            self.episodes and self.episodes.commit,
            self.stats and self.stats.dump,
            self.video and partial(self.video.dump, suffix, step),
        ]
        run_all(filter(None, jobs))

    def close(self) -> None:
        last_frame = [self.video.render_last_frame] if self.video else []
        run_all([*last_frame, *(recorder.close for recorder in self.members)])
