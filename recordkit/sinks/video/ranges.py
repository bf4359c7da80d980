"""Checks that float frames mean what the converter took them to mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from recordkit._base.dtypes import Array
from recordkit._base.worker import Inbox
from recordkit.errors import InputError
from recordkit.pictures.conversion import Converter
from recordkit.pictures.pixels import DEPTH_LIMIT, UNIT_LIMIT, is_in_range
from recordkit.tape.batch import FRAME, GAP, PAUSE, SUMMARY, Batch

_HOLD_FRAMES = 64
_HOLD_BYTES = 32 << 20


class RangeCheck:
    """The check that settles, once per camera, whether floats are in [0, 1] or in [0, 255].

    The converter assumes [0, 1] until it sees a larger value. A dark start to a [0, 255] stream
    looks just the same, so the first frames are held back here, where they can still be corrected.
    """

    def __init__(self, converters: Sequence[Converter], inbox: Inbox) -> None:
        self._cameras = [_Camera(converter, inbox) for converter in converters]
        self._held_batches: list[Batch] = []

    @property
    def nbytes(self) -> int:
        return sum(batch.nbytes for batch in self._held_batches)

    def filter(self, batches: list[Batch], *, final: bool = False) -> list[Batch]:
        for camera in self._cameras:
            for _, summary in camera.pictures(batches):
                camera.observe(*summary.tolist())
        unsure = [camera for camera in self._cameras if camera.unsure_frames]
        if not unsure:
            return batches
        has_ended = any(
            len(batch.ends) or np.isin(batch.resets.kind, (GAP, PAUSE)).any() for batch in batches
        )
        can_wait = not (final or has_ended or self.nbytes > _HOLD_BYTES)
        if can_wait and any(camera.needs_more for camera in unsure):
            self._held_batches += [batch.copy() for batch in batches]
            return []
        batches, self._held_batches = self._held_batches + batches, []
        for camera in unsure:
            camera.decide(batches)
        return batches


class _Camera:
    """What is known so far of the range of one camera's values."""

    def __init__(self, converter: Converter, inbox: Inbox) -> None:
        self.unsure_frames = 0
        self._name = converter.name
        self._has_range = converter.conversion.value_range is not None
        self._inbox = inbox
        self._scale: float | None = None
        self._peak = 0.0
        self._has_fractions = False
        self._has_failed = False

    @property
    def needs_more(self) -> bool:
        return self._peak < DEPTH_LIMIT and self.unsure_frames < _HOLD_FRAMES

    def pictures(self, batches: list[Batch]) -> Iterator[tuple[Array, Array]]:
        """Yield each frame that has a summary, and that summary, in the order they were taken."""
        frame, summary = (*FRAME, self._name), (*SUMMARY, self._name)
        for batch in batches:
            resets = batch.resets
            if summary not in batch.steps.values and summary not in resets.values.values:
                continue
            events = zip(resets.position.tolist(), resets.slot.tolist(), strict=True)
            places = [(position, False, slot) for position, slot in events]
            for _, is_step, row in sorted(places + [(row, True, row) for row in range(len(batch))]):
                columns = batch.steps if is_step else resets.values
                if columns.has(summary, row):
                    yield columns.values[frame][row], columns.values[summary][row]

    def observe(self, low: float, high: float, nan: float, fraction: float, scale: float) -> None:
        if nan:
            self._inbox.warn_once(
                f"nan {self._name}", f"{self._name!r} has NaN pixels. They are drawn black."
            )
        if self._has_range:
            return
        if not is_in_range(low, high, scale):
            self._fail(f"has values from {low:.4g} to {high:.4g}, outside [0, 1] and [0, 255]")
        elif self._scale is None:
            self._peak = max(self._peak, high)
            self._has_fractions |= fraction > 0
            self.unsure_frames += self._peak > 0
        elif scale != self._scale:
            self._fail(f"began within [0, 1], but has now reached {high:.4g}")

    def decide(self, batches: list[Batch]) -> None:
        self.unsure_frames = 0
        pictures = list(self.pictures(batches))
        self._scale = min(float(summary[-1]) for _, summary in pictures)
        if self._has_fractions and UNIT_LIMIT < self._peak < DEPTH_LIMIT:
            self._fail(f"is one channel with values up to {self._peak:.4g}, which looks like depth")
        for frame, summary in pictures:
            if summary[-1] != self._scale:
                frame[...] = np.rint(frame / 255)

    def _fail(self, finding: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._inbox.fail(
                InputError(
                    f"{self._name!r} {finding}. State its range, for example value_range=(-1, 1) "
                    "or (0, 255), or value_range=(near, far) with colormap='viridis' for depth."
                )
            )
