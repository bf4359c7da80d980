"""Shows an episode, or a table of many, in a notebook."""

from __future__ import annotations

import base64
import html
import itertools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from recordkit.errors import ReplayError
from recordkit.pictures.clip import write_clip
from recordkit.pictures.encoder import Encoding

if TYPE_CHECKING:
    from recordkit.reading.episode import Episode
    from recordkit.reading.recording import Recording

_MOST_FRAMES, _MOST_ROWS = 3000, 20


def table(episodes: Recording) -> str:
    shown = episodes[:_MOST_ROWS]
    columns = {name: shown.values(name) for name in ("id", "return", "length", "end", "step")}
    if "success" in (summary := shown.summary()):
        columns["success"] = np.array([*map({0: "no", 1: "yes"}.get, summary["success"])])
    columns["seed"] = np.array([episode.seed for episode in shown], object)
    columns |= {f"label.{name}": column for name, column in shown.labels.items()}
    rows = [[f"<th>{html.escape(name)}</th>" for name in columns]]
    cells = (map(_cell, column.tolist()) for column in columns.values())
    rows += map(list, zip(*cells, strict=True))
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    more = f", of which these are the first {len(shown)}" if len(episodes) > len(shown) else ""
    return f"<table>{body}</table><p>{len(episodes):,} episodes{more}</p>"


def _cell(value: object) -> str:
    if isinstance(value, float):
        value = int(value) if value % 1 == 0 else f"{value:.6g}"
    return f"<td>{html.escape('' if value is None else str(value))}</td>"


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
