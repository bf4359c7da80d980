"""Routes that answer in plain JSON, a step or a key at a time. The page itself has quicker ones."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from recordkit._base.dtypes import FLAGS, Array, Key, is_float, is_one_hot, key_name
from recordkit.errors import InputError
from recordkit.reading.cameras import steps_and_end
from recordkit.reading.episode import Episode
from recordkit.viewer.library import Library
from recordkit.viewer.thinning import extremes

_MAX_LINES, _MAX_VALUES, _MAX_PLOTTED = 12, 64, 1024


def _sizes(episode: Episode) -> dict[Key, int | None]:
    """How many numbers each key has per step, or None for text."""
    return {
        key: None if info.encoding == "json" else math.prod(info.shape)
        for key, info in episode.schema.items()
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
    return {"step": steps_and_end(episode)[position], "total": total, "values": found}


def _exact(value: Any) -> str:
    flat = np.asarray(value).reshape(-1)
    texts = [str(each) for each in flat[:_MAX_VALUES]]
    return ", ".join(texts) + (f", … ({len(flat)} values)" if len(flat) > _MAX_VALUES else "")


def curve(library: Library, run_name: str, name: str, latest_only: bool) -> Array:
    run = library.run(run_name)
    for path in run.files(name):
        library.inside(path)
    steps, values = run.scalars(name, latest_only=latest_only)
    order = np.argsort(steps, kind="stable")
    kept = order[extremes(values[order])]
    return np.transpose([steps[kept], values[kept]])
