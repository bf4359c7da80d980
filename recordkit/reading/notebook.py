"""Shows an episode in a notebook."""

from __future__ import annotations

import base64
import html
import itertools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from recordkit.errors import ReplayError
from recordkit.pictures.clip import write_clip
from recordkit.pictures.encoder import Encoding

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode

_MOST_FRAMES = 3000


def player(episode: Episode) -> str:
    text = f"<code>{html.escape(repr(episode))}</code>"
    try:
        camera = episode.camera()
        frames = itertools.islice(camera.frames(overlay=True), _MOST_FRAMES)
        with tempfile.TemporaryDirectory() as folder:
            clip = write_clip(Path(folder, "clip.mp4"), frames, camera.fps, Encoding())
            source = f"data:video/mp4;base64,{base64.b64encode(clip.path.read_bytes()).decode()}"
    except ReplayError as error:
        return f"{text}<br>{html.escape(str(error))}"
    text += " (drawn afterwards)" if camera.is_drawn else ""
    suffix = f" (the first {_MOST_FRAMES:,} frames)" if clip.info["frames"] == _MOST_FRAMES else ""
    return f'<video controls loop muted src="{source}"></video><br>{text}{suffix}'
