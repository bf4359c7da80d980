"""Says what the stored keys mean, so that no reader has to guess."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from recordkit._base.dtypes import Key, key_name, without_next
from recordkit._base.worker import Inbox
from recordkit.reading.meanings import KeyMeanings
from recordkit.sinks.episodes.options import EpisodeOptions
from recordkit.store.format import is_hidden
from recordkit.tape.batch import Columns
from recordkit.tape.source import Source


class Meanings:
    """The part of a header that says what the keys mean, and what their entries are called.

    It learns the shapes of the keys on the worker.
    """

    def __init__(self, options: EpisodeOptions, source: Source, inbox: Inbox) -> None:
        self._options = options
        self._source = source
        self._inbox = inbox
        self._forms: dict[Key, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        # By key, without its "next".
        self._shapes: dict[Key, tuple[int, ...]] = {}
        self._decided: KeyMeanings | None = None

    def notice(self, steps: Columns) -> None:
        for key, value in steps.values.items():
            self._notice(key, value.shape[2:], value.dtype)

    def notice_firsts(self, firsts: Columns) -> None:
        for key, value in firsts.values.items():
            if self._options.stores(key):
                self._notice(key, value.shape[1:], value.dtype)

    def _notice(self, key: Key, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if key in self._forms or is_hidden(key):
            return
        self._forms[key], self._decided = (shape, dtype), None
        plain = without_next(key)
        if plain not in self._shapes:
            self._shapes[plain] = shape
            if refusal := self._options.compression.refusal(plain, shape, dtype):
                self._inbox.warn_once(f"video {plain}", refusal)

    def _decide(self) -> KeyMeanings:
        source = self._source
        return KeyMeanings.decide(
            self._forms,
            actions=source.action_keys,
            rewards=source.reward_keys,
            observations=source.observation_keys,
            layouts=source.cameras,
            groups=source.groups,
            terms=source.term_keys,
        )

    def compresses(self, key: Key) -> bool:
        self._decided = self._decided or self._decide()
        return self._decided.is_compressed(key, self._options.compression)

    def header(self) -> dict[str, Any]:
        return {
            "keys": self._decide().to_header(),
            "names": self._names(),
            "may_lack_terminal": self._source.may_lack_terminal,
        }

    def _names(self) -> dict[str, list[str]]:
        """Return the entries' names. The env's must fit, as a wrapper may change the values."""
        env_names = self._source.description.get("names", {})
        names = {name: texts for name, texts in env_names.items() if self._fits(name, texts)}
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
        is_one_per_agent = shape and agents and math.prod(shape) == shape[0] == len(agents)
        if shape and not is_one_per_agent:
            return shape[-1] == len(texts)
        spaces = self._source.description.get("spaces", {}).values()
        counts = [space[name]["n"] for space in spaces if "n" in space.get(name, ())]
        return counts in ([], [len(texts)])  # The texts name the values of a discrete space.
