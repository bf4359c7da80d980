"""Says what the stored keys mean, so that no reader has to guess."""

from __future__ import annotations

import math
from typing import Any

from recordkit._base.dtypes import Key, key_name, matches
from recordkit._base.worker import Inbox
from recordkit.pictures.layout import PIXELS, is_picture
from recordkit.sinks.episodes.options import EpisodeOptions
from recordkit.store.format import is_hidden
from recordkit.tape.columns import Columns
from recordkit.tape.source import Source


class Meanings:
    """The part of a header that says which keys are rewards, actions and pictures, and their names.

    It learns the shapes of the keys on the worker.
    """

    def __init__(self, options: EpisodeOptions, source: Source, inbox: Inbox) -> None:
        self._options = options
        self._source = source
        self._inbox = inbox
        # By key, without its "next".
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._pictures: list[Key] = []

    def notice(self, steps: Columns) -> None:
        for key, value in steps.values.items():
            self._notice(key[key[0] == "next" :], value.shape[2:], value.dtype)

    def notice_firsts(self, firsts: Columns) -> None:
        for key, value in firsts.values.items():
            if self._options.stores(key):
                self._notice(key, value.shape[1:], value.dtype)

    def _notice(self, key: Key, shape: tuple[int, ...], dtype: Any) -> None:
        if key not in self._shapes and not is_hidden(key):
            self._shapes[key] = shape
            if refusal := self._options.compression.refusal(key, shape, dtype):
                self._inbox.warn_once(f"video {key}", refusal)
            is_shown = key == PIXELS or is_picture(key[-1], shape, dtype)
            if is_shown and not matches(key, self._source.action_keys):
                self._pictures.append(key)

    def compresses(self, key: Key) -> bool:
        compression = self._options.compression
        is_picture = key[key[0] == "next" :] in self._pictures
        return compression.names(key) or (compression.pictures and is_picture)

    def header(self) -> dict[str, Any]:
        source = self._source
        actions = [key for key in self._shapes if matches(key, source.action_keys)]
        roles = {
            "rewards": source.reward_keys,
            "actions": actions or source.action_keys,
            "pictures": self._pictures,
        }
        return {
            "keys": roles,
            "names": self._names(),
            "may_lack_terminal": source.may_lack_terminal,
        }

    def _names(self) -> dict[str, list[str]]:
        """The env's own names count only if they fit, since a wrapper may change the values."""
        found = self._source.description.get("names", {})
        names = {name: texts for name, texts in found.items() if self._fits(name, texts)}
        for name, texts in (self._options.names or {}).items():
            names[name] = list(texts)
            if not self._fits(name, names[name]):
                shapes = {key_name(key): list(shape) for key, shape in self._shapes.items()}
                self._inbox.warn_once(
                    f"names {name}",
                    f"names has {len(texts)} for {name!r}, which fits none of the first steps' "
                    f"keys. Give one name for each entry of a key's last axis. They are: {shapes}.",
                )
        return names

    def _fits(self, name: str, texts: list[str]) -> bool:
        shape = next((shape for key, shape in self._shapes.items() if key_name(key) == name), None)
        if shape is None:
            groups = {key_name(key[:end]) for key in self._shapes for end in range(len(key))}
            return name == "agents" or name in groups
        agents = (self._options.names or {}).get("agents", ())
        if shape and not (agents and math.prod(shape) == shape[0] == len(agents)):
            return shape[-1] == len(texts)
        spaces = self._source.description.get("spaces", {}).values()
        counts = [space[name]["n"] for space in spaces if "n" in space.get(name, ())]
        return counts in ([], [len(texts)])  # They name the values of one whole number.
