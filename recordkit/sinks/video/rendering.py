"""Renders an env only for the frames that a clip will keep."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.sinks.video.chooser import FrameChooser, Rules


class RenderPlan:
    """The env's thread's forecast of which frames the clips will keep.

    It runs the tracks' choosers ahead of them, with ``True`` for a frame.
    """

    def __init__(self, rules: Rules, groups: Sequence[slice]) -> None:
        self._groups = groups
        self._choosers: list[FrameChooser[bool]] = [FrameChooser(rules) for _ in groups]
        self._thread = threading.get_ident()

    def _where(self, mask: Array | None, test: np.ufunc) -> list[bool]:
        """For each clip, whether any or all of its lanes are in the mask."""
        if mask is None:
            return [True] * len(self._groups)
        return test.reduce(mask.reshape(len(self._groups), -1), 1).tolist()  # type: ignore[no-any-return]

    def reset(self, mask: Array | None, is_gap: bool) -> bool:
        """Whether the reset is worth rendering. Of a grid's resets, only those of all lanes are."""
        is_wanted = False
        some, every = self._where(mask, np.logical_or), self._where(mask, np.logical_and)
        for chooser, has_some, has_all in zip(self._choosers, some, every, strict=True):
            if has_all and is_gap:
                chooser.first = True
            elif has_all:
                chooser.reset(True)
            is_wanted |= has_some and chooser.first is not None
        return is_wanted

    def step(self, active: Array | None, done: Array, is_stale: bool) -> bool:
        """Whether the step is worth rendering. ``is_stale`` is as for a chooser."""
        self._thread = threading.get_ident()
        is_done = self._where(done if active is None else done & active, np.logical_and)
        moved = zip(self._choosers, is_done, self._where(active, np.logical_or), strict=True)
        stepping = [(chooser, ends) for chooser, ends, has_moved in moved if has_moved]
        is_wanted = any(chooser.wants(ends) for chooser, ends in stepping)
        for chooser, ends in stepping:
            chooser.step(is_wanted or None, ends, is_stale)
        return is_wanted

    def takes_late_frame(self, mask: Array | None) -> bool:
        """Whether to render the latest step now, because the clips of these lanes may end with it.

        Only the thread that steps the env can: a GL context belongs to one thread.
        """
        ending = zip(self._choosers, self._where(mask, np.logical_and), strict=True)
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
