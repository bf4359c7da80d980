"""The options of a recording of episodes."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recordkit._base.dtypes import Key, as_key, as_keys, key_name, matches
from recordkit._secrets import without_secrets
from recordkit.errors import InputError
from recordkit.replay.poses import State, checked_state
from recordkit.sinks.budget import OnFull, check_budget
from recordkit.store.compression import Compress, Compression
from recordkit.store.format import MAX_JSON_BYTES, is_hidden

_MAX_METADATA_BYTES = MAX_JSON_BYTES // 16
# Python's JSON reader gives up at a depth that depends on who calls it.
_MAX_METADATA_DEPTH = 100


@dataclass(frozen=True)
class EpisodeOptions:
    """The checked options of a recording. ``folder`` is ``None`` if it goes to a logger."""

    folder: Path | None = None
    tag: str = "episodes"
    in_keys: object = None
    compress: Compress = None
    compress_crf: float | None = None
    durable: bool = False
    max_bytes: int | None = None
    on_full: OnFull = "stop"
    metadata: Mapping[str, Any] | None = None
    names: Mapping[Any, Sequence[str]] | None = None
    replay: bool = True
    state: State | None = None
    # The keys that the env is known to have, by which a tuple in an option is read.
    known_keys: tuple[Key, ...] = ()
    # The entries of an info that are stored whatever ``in_keys`` says.
    also_stored: tuple[Key, ...] = ()
    stored_keys: tuple[Key, ...] = field(init=False)
    compression: Compression = field(init=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.tag, str) and self.tag):
            raise InputError(
                f"tag must be a non-empty string that names the recording, got {self.tag!r}."
            )
        if (folder := self.folder) is not None:
            nearest = next(path for path in (folder, *folder.parents) if path.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise InputError(
                    f"Cannot record into {folder}: {nearest} is not a writable folder."
                )
        check_budget(self.max_bytes, self.on_full)
        if self.replay not in (True, False):
            raise InputError(f"replay must be True or False, got {self.replay!r}.")
        if checked_state(self.state) is not None and not self.replay:
            raise InputError("With replay=False no state is kept. Drop that, or state=.")
        compress = self.compress
        if isinstance(compress, str | tuple | list):
            compress = list(as_keys(compress, self.known_keys))
        object.__setattr__(self, "stored_keys", as_keys(self.in_keys, self.known_keys))
        object.__setattr__(self, "compression", Compression.of(compress, self.compress_crf))
        object.__setattr__(self, "names", _checked_names(self.names))
        object.__setattr__(self, "metadata", _checked_metadata(self.metadata))

    def stores(self, key: Key) -> bool:
        named = self.stored_keys
        return not named or matches(key, named + self.also_stored) or is_hidden(key)


def _checked_names(names: object) -> dict[str, list[str]]:
    if not isinstance(names, Mapping | None):
        raise InputError(f"names must be a dict such as {{'action': ['x', 'y']}}, got {names!r}.")
    checked = {}
    for key, listed in (names or {}).items():
        texts = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else []
        if not texts or not all(isinstance(entry, str) for entry in texts):
            raise InputError(f"names[{key!r}] must be a list of strings, got {listed!r}.")
        checked[key_name(as_key(key)).removeprefix("next/")] = texts
    if sum(len(text) for texts in checked.values() for text in texts) > MAX_JSON_BYTES:
        raise InputError(f"names is limited to {MAX_JSON_BYTES:,} characters. Shorten them.")
    return checked


def _checked_metadata(metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    too_deep = InputError(f"metadata is limited to {_MAX_METADATA_DEPTH} levels. Flatten it.")
    try:
        given = dict(metadata or {})
        # It is measured first, since a search for secrets in a huge text would be slow.
        is_long = len(json.dumps(given, default=str)) > _MAX_METADATA_BYTES
        plain: dict[str, Any] = {} if is_long else json.loads(json.dumps(without_secrets(given)))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be a dict that JSON can hold: {error}.") from error
    if is_long:
        raise InputError(f"metadata is limited to {_MAX_METADATA_BYTES:,} bytes of JSON.")
    level: list[Any] = [plain]
    for _ in range(_MAX_METADATA_DEPTH):
        inner = (node.values() if isinstance(node, dict) else node for node in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise too_deep
    return plain
