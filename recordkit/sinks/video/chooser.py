"""Decides which frames a clip has, and where one clip ends and the next begins."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from recordkit._base.dtypes import Array

FrameT = TypeVar("FrameT")


@dataclass(frozen=True)
class Rules:
    """The options that decide a clip's frames and its end, for one recorder on one env."""

    skip: int = 1
    max_frames: float = math.inf
    # A grid's clip ends after this many frames, since its sub-envs may never reset together.
    part_frames: float = math.inf
    ends_on_reset: bool = True
    ends_on_done: bool = False
    ends_on_gap: bool = True
    # With keep=, a clip is one whole episode.
    is_whole_episodes: bool = False
    is_rendered: bool = False


class FrameChooser(Generic[FrameT]):
    """The chooser of the frames for the clips of one sub-env, or of one grid.

    A frame is ``None`` where there is no picture. The worker runs a chooser for each track. A
    recorder that renders runs another on the env's thread, if the masks are on the host, and asks
    it what is worth rendering.
    """

    def __init__(
        self,
        rules: Rules,
        write: Callable[[FrameT], None] = lambda frame: None,
        end_clip: Callable[[], None] = lambda: None,
    ) -> None:
        self._rules = rules
        self._write = write
        self._end_clip = end_clip
        # Steps since the episode began, and frames in the clip.
        self.steps = self.count = 0
        # A reset's frame waits for a step, since without one there is no episode.
        self.first: FrameT | None = None
        self._is_in_episode = False
        # Whether the latest step was skipped, and its frame: that is kept if it proves the last.
        self._has_skipped = False
        self._skipped: FrameT | None = None

    @property
    def lacks_last_frame(self) -> bool:
        """Whether the clip would want a picture of the latest step, if it ended now."""
        is_missing = self._has_skipped and self._skipped is None
        return is_missing and self.count < self._rules.max_frames

    def wants(self, is_done: bool) -> bool:
        """Whether the step that is about to be passed to ``step`` will be kept."""
        rules = self._rules
        count = (0 if self._is_due_to_end() else self.count) + (self.first is not None)
        if count >= rules.max_frames:
            return False
        return is_done or not count or (self.steps + 1) % rules.skip == 0

    def _is_due_to_end(self) -> bool:
        rules = self._rules
        has_next_episode = rules.is_whole_episodes and not self._is_in_episode
        return has_next_episode or self.count >= rules.part_frames

    def reset(self, frame: FrameT | None) -> None:
        self.gap(ends_clip=self._rules.ends_on_reset)
        self.first = frame

    def step(self, frame: FrameT | None, is_done: bool, is_stale: bool = False) -> None:
        """Take a step. With ``is_stale``, its picture shows the env after its own reset."""
        rules, is_wanted = self._rules, self.wants(is_done)
        if self._is_due_to_end():
            self._has_skipped = False
            self._finish()
        self._keep(self.first)
        self.first, self._is_in_episode = None, not is_done
        self.steps = 0 if is_done else self.steps + 1
        if is_done and is_stale:
            # The step before stands in. Rendered clips do without, since it is drawn by luck only.
            self._has_skipped &= not rules.is_rendered
            self.keep_last()
        elif is_wanted:
            self._has_skipped = False
            self._keep(frame)
        else:
            self._has_skipped, self._skipped = True, frame
        if is_done and rules.ends_on_done:
            self._finish()

    def late_frame(self, frame: FrameT) -> None:
        if self.lacks_last_frame:
            self._skipped = frame

    def gap(self, ends_clip: bool | None = None) -> None:
        """Note that the episode is over, or goes on unseen."""
        self.keep_last()
        self.first, self.steps, self._is_in_episode = None, 0, False
        if self._rules.ends_on_gap if ends_clip is None else ends_clip:
            self._finish()

    def dump(self) -> None:
        if not (self._rules.is_whole_episodes and self._is_in_episode):
            self._finish()

    def keep_last(self) -> None:
        """Keep the latest step's frame if it was skipped, since the clip may end with it."""
        if self._has_skipped:
            self._keep(self._skipped)
        self._has_skipped, self._skipped = False, None

    def _keep(self, frame: FrameT | None) -> None:
        if frame is not None and self.count < self._rules.max_frames:
            self.count += 1
            self._write(frame)

    def _finish(self) -> None:
        self.keep_last()
        self.count = 0
        self._end_clip()


class RenderPlan:
    """The env's thread's forecast of which frames the clips will keep.

    It runs the tracks' choosers ahead of them, with ``True`` for a frame.
    """

    def __init__(self, rules: Rules, groups: Sequence[slice]) -> None:
        self._groups = groups
        self._choosers: list[FrameChooser[bool]] = [FrameChooser(rules) for _ in groups]
        self._thread = threading.get_ident()

    def _by_clip(self, mask: Array | None, test: np.ufunc) -> list[bool]:
        """For each clip, whether any or all of its lanes are in the mask."""
        if mask is None:
            return [True] * len(self._groups)
        return test.reduce(mask.reshape(len(self._groups), -1), 1).tolist()  # type: ignore[no-any-return]

    def reset(self, mask: Array | None, is_gap: bool) -> bool:
        """Note a reset, and return whether to render it. A grid shows only resets of all lanes."""
        is_wanted = False
        some, every = self._by_clip(mask, np.logical_or), self._by_clip(mask, np.logical_and)
        for chooser, has_some, has_all in zip(self._choosers, some, every, strict=True):
            if has_all and is_gap:
                chooser.first = True
            elif has_all:
                chooser.reset(True)
            is_wanted |= has_some and chooser.first is not None
        return is_wanted

    def step(self, active: Array | None, done: Array, is_stale: bool) -> bool:
        """Note a step, and return whether to render it. ``FrameChooser`` explains ``is_stale``."""
        self._thread = threading.get_ident()
        is_done = self._by_clip(done if active is None else done & active, np.logical_and)
        moved = zip(self._choosers, is_done, self._by_clip(active, np.logical_or), strict=True)
        stepping = [(chooser, ends) for chooser, ends, has_moved in moved if has_moved]
        is_wanted = any(chooser.wants(ends) for chooser, ends in stepping)
        for chooser, ends in stepping:
            chooser.step(is_wanted or None, ends, is_stale)
        return is_wanted

    def takes_late_frame(self, mask: Array | None) -> bool:
        """Whether to render the latest step now, because the clips of these lanes may end with it.

        Only the thread that steps the env can: a GL context belongs to one thread.
        """
        ending = zip(self._choosers, self._by_clip(mask, np.logical_and), strict=True)
        is_needed = any(ends and chooser.lacks_last_frame for chooser, ends in ending)
        if not is_needed or self._thread != threading.get_ident():
            return False
        for chooser in self._choosers:
            chooser.late_frame(True)
        return True

    def gap(self) -> None:
        for chooser in self._choosers:
            chooser.gap()

    def dump(self) -> None:
        for chooser in self._choosers:
            chooser.dump()
