"""The data behind each page, kept small however large the recording is."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from PIL import Image

from recordkit._util.dtypes import FLAGS, Array, Key, is_float, is_one_hot, key_name, ranked
from recordkit.errors import FormatError, InputError
from recordkit.plots.figures import binned
from recordkit.reading.cameras import Camera, positions_in_steps
from recordkit.reading.episode import Episode
from recordkit.reading.query.names import FIELDS
from recordkit.reading.recording import Recording, sorted_by
from recordkit.video.clip import probe
from recordkit.viewer.library import Library

PAGE_ROWS, PAGE_CLIPS = 50, 24
_BUCKETS = 600
_MAX_LINES, _MAX_VALUES, _MAX_PLOTTED = 12, 64, 1024
_ROW = ("id", "total_reward", "length", "end", "env", "number", "worker", "global_step", "reason")


def extremes(values: Array, buckets: int = _BUCKETS) -> Array:
    """The indices of the lowest and highest value in each bucket, so that no spike is lost."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    size = math.ceil(len(values) / buckets)
    padded = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    finite = np.isfinite(padded)
    picks = [
        np.where(finite, padded, np.inf).argmin(1),
        np.where(finite, padded, -np.inf).argmax(1),
    ]
    return np.unique(np.minimum(np.array(picks) + np.arange(len(padded)) * size, len(values) - 1))


def _row(episode: Episode) -> dict[str, Any]:
    return {name: getattr(episode, name) for name in _ROW}


def table(recording: Recording, where: str, sort: str, page: int) -> dict[str, Any]:
    chosen = recording.where(where)
    shown = sorted_by(chosen, sort)[page * PAGE_ROWS : (page + 1) * PAGE_ROWS]
    by_step = chosen.sort("global_step")
    steps, returns = by_step.values("global_step"), by_step.values("total_reward")
    # What the rows have besides the fixed fields: each the query that gives it, and its title.
    columns = {"success": "Success"} if "success" in shown.summary() else {}
    columns |= {f"`label.{name}`": name for name in shown.labels if "`" not in name}
    if sort.lstrip("-") not in (*columns, *FIELDS, "time"):
        columns[sort.removeprefix("-")] = sort.removeprefix("-")
    more = {query: shown.values(query) for query in columns}
    return {
        "total": len(recording),
        "matching": len(chosen),
        "pageRows": PAGE_ROWS,
        "rows": [
            _row(each) | {query: more[query][at] for query in more} for at, each in enumerate(shown)
        ],
        "columns": list(columns.items()),
        "points": [
            [steps[at], returns[at], by_step[at].id] for at in extremes(returns, 300).tolist()
        ],
        "trend": np.transpose(binned(steps, returns, min(40, len(steps) // 5)))
        if len(steps) >= 20
        else [],
        "worst": chosen.worst().id if len(chosen) else None,
        "best": chosen.best().id if len(chosen) else None,
        "problems": recording.problems,
    }


def _sizes(episode: Episode) -> dict[Key, int | None]:
    """How many numbers each key has per step, or None for text."""
    return {
        key: None if info.encoding == "json" else math.prod(info.shape)
        for key, info in episode.schema.items()
    }


def overview(episode: Episode, cameras: list[Camera], obstacle: str | None) -> dict[str, Any]:
    plotted = [key for key, size in _sizes(episode).items() if size and size <= _MAX_PLOTTED]
    is_broken = np.zeros(episode.stored_steps, bool)
    broken_keys = []
    for key in plotted:
        if key[0] == "next" or ("next", *key) not in plotted:  # Else it would be marked twice.
            for piece in episode.pieces():
                values = np.ma.filled(episode.read(key, piece), 0)
                if (
                    is_float(values.dtype)
                    and (hits := ~np.isfinite(values).reshape(len(values), -1).all(1)).any()
                ):
                    is_broken[piece] |= hits
                    broken_keys.append(key_name(key))
    marks, rewards = is_broken.nonzero()[0], episode.rewards
    return _row(episode) | {
        "count": episode.stored_steps,
        "thinned": episode.thinned,
        "name": episode.provenance.get("env"),
        "fps": episode.fps,
        "cameras": [camera.name for camera in cameras],
        "drawn": [camera.name for camera in cameras if camera.is_drawn],
        "obstacle": obstacle,
        "keys": [key_name(key) for key in plotted],
        "returns": {
            key_name(key if isinstance(key, tuple) else (key,)): v.ravel()
            for key, v in episode.returns.items()
        },
        "marks": marks[:: max(len(marks) // 300, 1)],
        "markedKeys": list(dict.fromkeys(broken_keys)),
        "lowest": ranked(rewards).argmin() if len(rewards) else 0,
    }


def series(episode: Episode, name: str) -> dict[str, Any]:
    key = next(
        (key for key, size in _sizes(episode).items() if size and key_name(key) == name), None
    )
    if key is None:
        raise InputError(f"This episode has no numbers called {name!r}.")
    parts = []
    for piece in episode.pieces():
        values = episode.read(key, piece)
        shape, flat = values.shape[1:], values.reshape(len(values), -1)
        flat = flat if flat.dtype.kind != "c" else abs(flat)
        if key[-1] == "action" and not is_float(flat.dtype) and is_one_hot(values):
            shape, flat = shape[:-1], values.argmax(-1).reshape(len(values), -1)
        parts.append(np.ma.filled(flat[:, :_MAX_LINES].astype(np.float64), np.nan))
    labels = [
        ",".join(str(i) for i, n in zip(index, shape, strict=True) if n > 1)
        for index in np.ndindex(shape)
    ]
    lines = [
        {"label": label, "points": np.transpose([at := extremes(line), line[at]])}
        for label, line in zip(labels, np.concatenate(parts).T, strict=False)
    ]
    return {"lines": lines, "hidden": len(labels) - len(lines)}


def values_at(episode: Episode, position: int) -> dict[str, Any]:
    """The transition that starts at a position; at the last one, what the env finally showed."""
    count, found = episode.stored_steps, {}
    order = {"reward": 0, "action": 1} | dict.fromkeys(FLAGS, 3)
    for key, size in sorted(_sizes(episode).items(), key=lambda item: order.get(item[0][-1], 2)):
        is_shown = position < count or (key[0] == "next" and key[1:] in episode)
        if is_shown and count and (size or 0) <= _MAX_PLOTTED:
            value = episode.read(key, min(position, count - 1))
            if not np.ma.is_masked(value):
                found[key_name(key[position == count :])] = (
                    str(value) if size is None else _exact(value)
                )
    total = episode.running_return[position - 1] if position else None
    return {"step": positions_in_steps(episode)[position], "total": total, "values": found}


def _exact(value: Any) -> str:
    flat = np.asarray(value).reshape(-1)
    texts = [str(each) for each in flat[:_MAX_VALUES]]
    return ", ".join(texts) + (f", … ({len(flat)} values)" if len(flat) > _MAX_VALUES else "")


def picture(camera: Camera, position: int) -> tuple[bytes, int] | None:
    """A PNG, and the step that it shows.

    Decoded here, so that it is exact in any browser and codec.
    """
    if (found := camera.picture(position)) is None:
        return None
    frame, step = found
    encoded = io.BytesIO()
    Image.fromarray(frame).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue(), step


def clips(library: Library, name: str, tag: str, page: int) -> dict[str, Any]:
    run = library.run(name)
    names = run.names("clips")
    found = [
        (step, each, clip) for each in names if tag in ("", each) for step, clip in run.clips(each)
    ]
    found.sort(key=lambda item: item[:2])
    cards = []
    for step, each, clip in found[page * PAGE_CLIPS : (page + 1) * PAGE_CLIPS]:
        card = {"name": each, "step": step, "file": library.name(clip.path), "problem": None}
        card |= {key: clip.info.get(key) for key in ("total_reward", "frames", "reason", "drawn")}
        try:
            if clip.path.suffix != ".mp4":
                raise FormatError(
                    f"{clip.path.name} holds raw frames. Open its episode to see them."
                )
            probe(library.inside(clip.path))
        except (FormatError, OSError) as error:
            card["problem"] = str(error)
        cards.append(card)
    return {"names": names, "matching": len(found), "pageRows": PAGE_CLIPS, "cards": cards}


def curve(library: Library, run_name: str, name: str, latest_only: bool) -> Array:
    run = library.run(run_name)
    for path in run.files(name):
        library.inside(path)
    steps, values = run.scalars(name, latest_only=latest_only)
    order = np.argsort(steps, kind="stable")
    kept = order[extremes(values[order])]
    return np.transpose([steps[kept], values[kept]])
