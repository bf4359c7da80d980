"""Helps with a query that is being typed, or that has found an episode."""

from __future__ import annotations

import numpy as np

from recordkit.reading import query
from recordkit.reading.episode import Episode
from recordkit.reading.query.names import SHORT_FIELDS, Names
from recordkit.reading.query.syntax import FUNCTIONS, spelled_entry, spelled_name, spelled_text
from recordkit.reading.recording import Recording
from recordkit.store.index import Places

_MOST_TEXTS = 500


def completions(episodes: Recording) -> list[tuple[str, str]]:
    """What a query on these episodes can name, as it must be written, each with its kind."""
    shards = episodes._places.shards
    names = Names(shards)
    found = [(name, "field") for name in SHORT_FIELDS]
    if query.successes(episodes[:1]._places) is not None:
        found.append(("success", "field"))
    for full in names.own_names:
        kind, _, name = full.partition(".")
        found.append((f"{kind}.{spelled_name(name)}", kind))
    texts = filter(None, map(spelled_text, names.label_texts()[:_MOST_TEXTS]))
    found += [(text, "text of a label") for text in texts]
    found += [(f"{function}(", "function") for function in FUNCTIONS]
    entries = []
    for name, key in names.keys.items():
        shard = next(each for each in shards if key in each.schema)
        shape, written = list(shard.schema[key].shape), spelled_name(name)
        found.append((written, f"key {shape}" if shape else "key"))
        if shape[-1:] == [len(dimensions := names.dimension_names(key, shard))]:
            quoted = filter(None, (spelled_entry(str(each)) for each in dimensions))
            entries += [(f"{written}[{each}]", "entry") for each in quoted]
    return found + entries


def step_in_question(episode: Episode, text: str) -> int | None:
    """The step that a query is about, such as where ``max(x) > 3`` first holds."""
    places = Places.within(episode._shard, np.array([episode._index]))
    return query.step_in_question(places, text) if text.strip() else None
