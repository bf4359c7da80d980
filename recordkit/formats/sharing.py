"""Headers and labels as exports have them: with no secret, host name or absolute path."""

from __future__ import annotations

import functools
import json
from typing import Any

import numpy as np

from recordkit._base.dtypes import Array
from recordkit.reading.episode import Episode
from recordkit.reading.recording import Recording
from recordkit.store.privacy import cleaned_header, cleaned_labels, for_sharing


def shared_header(episode: Episode) -> dict[str, Any]:
    return cleaned_header(episode.provenance, for_sharing(episode.provenance))


def shared_labels(episode: Episode) -> dict[str, Any]:
    return cleaned_labels(episode.labels, for_sharing(episode.provenance))


def label_columns(episodes: Recording) -> dict[str, Array]:
    """By name, each episode's label or None."""

    @functools.cache
    def shared(text: str, worker: str) -> Any:
        return for_sharing({"worker": worker})(text)

    columns = {name: np.array(column, object) for name, column in episodes.labels.items()}
    workers: Any = episodes.values("worker") if columns else []
    for column in columns.values():
        for row, label in enumerate(column):
            if isinstance(label, str):
                column[row] = shared(label, workers[row])
    return columns


def labels_json(episodes: Recording) -> str | None:
    """A list with each episode's labels, unless none has any."""
    columns = label_columns(episodes)
    rows = (zip(columns, row, strict=True) for row in zip(*columns.values(), strict=True))
    listed = [{name: value for name, value in row if value is not None} for row in rows]
    return json.dumps(listed) if listed else None
