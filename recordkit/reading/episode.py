"""``open_recording``, whose episodes can also show themselves."""

from __future__ import annotations

import base64
import html
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit.errors import InputError, require
from recordkit.reading import stored
from recordkit.reading.cameras import (
    Camera,
    ClipCamera,
    cameras,
    choose_camera,
    positions_in_steps,
)
from recordkit.reading.recording import Recording
from recordkit.store.shard import as_index
from recordkit.video.clip import DEFAULT_FPS, write_clip
from recordkit.video.encoder import Encoding, Frame
from recordkit.video.overlay import Caption, Overlay, as_overlay, draw, shown_keys

_NOTEBOOK_FRAMES = 3000
OverlayOption = Overlay | Sequence[Any] | bool | None


class Episode(stored.Episode):
    __doc__ = stored.Episode.__doc__

    def frames(self, camera: str | None = None, overlay: OverlayOption = None) -> Iterator[Frame]:
        """Its pictures, as uint8 ``[H, W, 3]``: recorded pixels, or else from its clip."""
        return self._frames(choose_camera(self, camera), as_overlay(overlay))

    def _frames(self, camera: Camera, overlay: Overlay | None) -> Iterator[Frame]:
        if isinstance(camera, ClipCamera) and camera.parts[0].clip.info.get("overlay"):
            overlay = None  # It has one already.
        if overlay is None:
            return (frame for _, frame in camera.frames())
        return self._captioned(camera.frames(), overlay, self._fps(camera))

    def _captioned(
        self, pictures: Iterator[tuple[int, Frame]], overlay: Overlay, fps: float
    ) -> Iterator[Frame]:
        keys = [
            each for key in shown_keys(overlay) for each in (key, ("next", *key)) if each in self
        ]
        if missing := [key for key in shown_keys(overlay) if not {key, ("next", *key)} & set(keys)]:
            raise InputError(f"overlay names {missing[0]}, but the keys are: {self.keys()}.")
        keys += [("action",)] if "action" in self else []
        steps, totals, rewards = positions_in_steps(self), self._totals(), self._rewards()
        frame = None
        for position, picture in pictures:
            caption = Caption(self.number, int(steps[position]))
            if position:
                at = position - 1
                values = {key: np.asarray(self.read(key, at)) for key in keys}
                caption = Caption(
                    self.number, caption.step, float(rewards[at]), float(totals[at]), values
                )
            frame = draw(overlay, picture[None, :, None], [caption])[0, :, 0]
            yield frame
        if frame is not None:
            yield from itertools.repeat(frame, round(overlay.hold * fps))

    def _totals(self) -> Any:
        """The return after each stored step."""
        return self._shard.table("steps")["total_reward"][as_index(self._rows)]

    def _rewards(self) -> Any:
        """The reward of each stored step, over all agents."""
        keys = self._keys_of("rewards")
        if not keys:
            return np.diff(self._totals(), prepend=0)
        count = len(self._rows)
        return sum(
            np.ma.filled(self[key], 0).astype(np.float64).reshape(count, -1).sum(1) for key in keys
        )

    def _fps(self, camera: Camera) -> float:
        if isinstance(camera, ClipCamera):
            return camera.parts[0].clip.fps
        return float(self.provenance.get("fps") or DEFAULT_FPS) / int(
            self.provenance.get("skip") or 1
        )

    def _film(
        self, camera: str | None = None, overlay: OverlayOption = None
    ) -> tuple[Iterator[Frame], float]:
        """Its frames and their rate. ``log_video`` knows an episode by this method."""
        chosen = choose_camera(self, camera)
        return self._frames(chosen, as_overlay(overlay)), self._fps(chosen)

    def to_moviepy(self, camera: str | None = None, overlay: OverlayOption = None) -> Any:
        """A moviepy clip of its pictures, held in memory."""
        frames, fps = self._film(camera, overlay)
        copies = [frame.copy() for frame in frames]
        module = require("moviepy.video.io.ImageSequenceClip", "moviepy")
        return module.ImageSequenceClip(copies, fps=fps)

    def _repr_html_(self) -> str:
        text = f"<code>{html.escape(repr(self))}</code>"
        for camera in cameras(self)[:1]:
            frames = itertools.islice(self._frames(camera, Overlay()), _NOTEBOOK_FRAMES)
            with tempfile.TemporaryDirectory() as folder:
                clip = write_clip(Path(folder, "clip.mp4"), frames, self._fps(camera), Encoding())
                source = (
                    f"data:video/mp4;base64,{base64.b64encode(clip.path.read_bytes()).decode()}"
                )
            is_cut = clip.info["frames"] == _NOTEBOOK_FRAMES
            note = f" (the first {_NOTEBOOK_FRAMES:,} frames)" if is_cut else ""
            return f'<video controls loop muted src="{source}"></video><br>{text}{note}'
        return text


def open_recording(
    path: str | os.PathLike[str], *, skip_damaged: bool = False
) -> Recording[Episode]:
    """Open a live, finished or crashed recording, as a sequence of episodes. It needs no torch.

    Args:
        skip_damaged: leave out shards that cannot be read, with a warning, instead of raising.
    """
    return Recording(Path(path).expanduser().absolute(), Episode, skip_damaged=skip_damaged)
