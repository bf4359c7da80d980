"""Completes a query that is being typed, and finds the step that a query is about."""

from __future__ import annotations

from recordkit.reading import query
from recordkit.reading.episode import Episode
from recordkit.reading.query.names import SHORT_FIELDS, Names
from recordkit.reading.query.relevance import relevant_step
from recordkit.reading.query.scopes import EpisodeScope
from recordkit.reading.query.syntax import (
    FUNCTIONS,
    parse,
    spelled_entry,
    spelled_name,
    spelled_text,
)
from recordkit.reading.recording import Recording

_MOST_TEXTS = 500


def completions(episodes: Recording) -> list[tuple[str, str]]:
    """What a query on these episodes can name, as it must be written, each with its kind."""
    names = Names(episodes._places.shards)
    words = [(name, "field") for name in SHORT_FIELDS]
    if query.successes(episodes[:1]._places) is not None:
        words.append(("success", "field"))
    for full in names.user_names:
        kind, _, name = full.partition(".")
        words.append((f"{kind}.{spelled_name(name)}", kind))
    texts = filter(None, map(spelled_text, names.label_texts()[:_MOST_TEXTS]))
    words += [(text, "text of a label") for text in texts]
    words += [(f"{function}(", "function") for function in FUNCTIONS]
    entries = []
    for name, key in names.keys.items():
        shard = names.first_shard_with(key)
        shape, written = list(shard.schema[key].shape), spelled_name(name)
        words.append((written, f"key {shape}" if shape else "key"))
        if shape[-1:] == [len(dimensions := names.dimension_names(key, shard))]:
            quoted = filter(None, (spelled_entry(str(dimension)) for dimension in dimensions))
            entries += [(f"{written}[{entry}]", "entry") for entry in quoted]
    return words + entries


def step_in_question(episode: Episode, text: str) -> int | None:
    """The step that a query is about, such as where ``max(x) > 3`` first holds."""
    if not text.strip():
        return None
    query.evaluate(episode._places, text)  # Only to raise an error that points at any mistake.
    return relevant_step(EpisodeScope(episode._places), parse(text))
