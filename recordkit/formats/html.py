"""Writes episodes as one web page that holds its own code, pictures and values."""

from __future__ import annotations

import base64
import gzip
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from recordkit._base.dtypes import key_name, key_names, without_next
from recordkit.errors import ReplayError, warn
from recordkit.formats.job import Job
from recordkit.page import STATIC, encoding
from recordkit.page.encoding import describe_pairs, overview, size_of, stored_cameras, totals
from recordkit.pictures.clip import write_clip
from recordkit.pictures.encoder import Encoding, Frame
from recordkit.reading.cameras import Camera, steps_and_end
from recordkit.reading.episode import Episode
from recordkit.replay.drawn import Drawing
from recordkit.store.privacy import for_sharing

# The page seeks to every frame that it shows, so key frames are close together.
_ENCODING, _FPS = Encoding(options=(("g", "15"),)), 25
_FREE_TEXTS = ("run", "name", "reason", "obstacle")
# The page may load nothing from anywhere.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline'; "
    "img-src data:; media-src blob:; connect-src data:"
)
_START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>recordkit</title>
<link rel="icon" href="data:,">
<style>{style}</style>
<script type="importmap">{modules}</script>
<header><span class="brand">recordkit</span><nav></nav><span id="root"></span>
<button id="theme">Theme</button></header>
<main></main>
"""
_END = """<script type="application/json" id="comparison">{comparison}</script>
<script type="application/json" id="episodes">{episodes}</script>
<script type="module">import "exported.js";</script>
</html>
"""


def write_html(job: Job, drawing: Drawing, may_use_stored: bool) -> None:
    """Without ``may_use_stored``, the page has only the camera that the user has chosen."""
    scratch, described = job.draft.with_name(f".{job.draft.name}.mp4"), []
    with job.draft.open("wb") as file:
        style = (STATIC / "style.css").read_text("utf-8")
        file.write(_START.format(policy=_POLICY, style=style, modules=_import_map()).encode())
        for number, episode in enumerate(job.one_by_one()):
            cameras, obstacle = _cameras(job, episode, drawing, may_use_stored)
            films = []
            for index, camera in enumerate(cameras):
                films.append(_write_film(job, number, camera, episode.stored_steps + 1, scratch))
                _embed(file, f"{number}-film-{index}", scratch)
            about = overview(episode, cameras, obstacle, job.schema)
            about |= for_sharing(episode.provenance)({name: about[name] for name in _FREE_TEXTS})
            about |= {"films": films, "labels": job.labels_of(episode), "worker": None}
            about["described"] = list(_embed_keys(file, job, number, about["described"], scratch))
            _embed_packed(file, f"{number}-totals", [totals(episode, range(2**62))], scratch)
            described.append(about)
        parts = {"episodes": described, "comparison": _comparison(job)}
        # No "<" is left in the JSON, so that no recorded text can end the element.
        texts = {
            name: encoding.as_json(part).replace("<", "\\u003c") for name, part in parts.items()
        }
        file.write(_END.format_map(texts).encode())


def _comparison(job: Job) -> dict[str, Any] | None:
    """The report of the whole comparison, and the figures of the pairs that are exported."""
    if (pairs := job.pairs) is None:
        return None
    report = dict(pairs._report or {})
    texts = {name: report[name] for name in ("on", "names", "rows", "summary", "checks")}
    report |= for_sharing(pairs.a[0].provenance)(texts)
    return {"report": report, "pairs": describe_pairs(pairs)}


def _import_map() -> str:
    """A module in a data URL has no folder, so the modules name each other without one."""
    modules = {}
    for path in sorted(STATIC.glob("*.js")):
        code = path.read_bytes().replace(b'from "./', b'from "')
        modules[path.name] = f"data:text/javascript;base64,{base64.b64encode(code).decode()}"
    return json.dumps({"imports": modules})


def _cameras(
    job: Job, episode: Episode, drawing: Drawing, may_use_stored: bool
) -> tuple[list[Camera], str | None]:
    """The cameras to embed, and if there are none, the reason."""
    stored, steps = stored_cameras(episode), steps_and_end(episode)
    if not may_use_stored:
        chosen = drawing.camera(episode)
        stored = [camera for camera in stored if camera.name == chosen.name and not chosen.is_drawn]
        return stored or [drawing.drawn(episode, steps=steps)], None
    exported = {key_name(without_next(key)) for key in job.schema}
    stored = [camera for camera in stored if camera.clips or camera.name in exported]
    try:
        return stored or [drawing.drawn(episode, steps=steps)], None
    except ReplayError as error:
        warn(f"Episode {episode.id} is exported without pictures. {error}")
        return [], str(error)


def _write_film(job: Job, number: int, camera: Camera, count: int, path: Path) -> dict[str, Any]:
    """Write a clip with a frame for each position. Returns the step that each shows, or None."""
    steps: list[int | None] = []
    size: list[int] = []

    def frames() -> Iterator[Frame]:
        for position in range(count):
            job.report(number + position / count)
            frame, step = camera.picture(position) or (None, None)
            if frame is not None and not size:
                size.extend(frame.shape[:2])
                yield from [np.zeros_like(frame)] * position
            if frame is not None and list(frame.shape[:2]) == size:
                steps.append(step)
                yield frame
            else:
                steps.append(None)
                if size:
                    yield np.zeros((*size, 3), np.uint8)
        if not size:
            yield np.zeros((2, 2, 3), np.uint8)

    write_clip(path, frames(), _FPS, _ENCODING)
    return {"steps": steps, "size": size, "fps": _FPS}


def _embed_keys(
    file: IO[bytes], job: Job, number: int, described: list[dict[str, Any]], scratch: Path
) -> Iterator[dict[str, Any]]:
    """Embed an episode's values, and yield each key's description. The films have the pictures."""
    episode = job.episodes[number]
    keys = {name: key for key, name in key_names(episode.schema).items()}
    rows = range(episode.stored_steps)
    for index, about in enumerate(described):
        key = keys[about["name"]]
        if about["kind"] == "picture":
            continue
        if about["kind"] == "text":
            parts: Iterable[bytes] = [json.dumps(encoding.texts(episode, key, rows)).encode()]
        else:
            parts = encoding.rectangle(episode, key, rows, range(size_of(episode, key)))
        _embed_packed(file, f"{number}-key-{index}", parts, scratch)
        yield about | {"element": f"{number}-key-{index}"}


def _embed_packed(file: IO[bytes], name: str, parts: Iterable[bytes], scratch: Path) -> None:
    with gzip.open(scratch, "wb", compresslevel=3) as packed:
        packed.writelines(parts)
    _embed(file, name, scratch)


def _embed(file: IO[bytes], name: str, source: Path) -> None:
    file.write(f'<script type="application/octet-stream" id="{name}">'.encode())
    with source.open("rb") as data:
        base64.encode(data, file)
    file.write(b"</script>\n")
