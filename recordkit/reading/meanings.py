"""Decides which keys are actions, rewards, observations and pictures, and reads headers."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from recordkit._base.dtypes import (
    DTYPE_NAMES,
    FLAGS,
    Key,
    KeySpelling,
    as_key,
    is_float,
    key_name,
    key_names,
    numpy_dtype,
    without_next,
)
from recordkit.pictures.layout import PIXELS, fits_layout, picture_layout
from recordkit.store.compression import Compression, is_measurement


def find_key(key: object, keys: Collection[Key]) -> Key:
    """Return the tuple that ``key`` spells among ``keys``. An unknown key is only made a tuple."""
    exact = as_key(key)
    if exact in keys or not isinstance(key, str):
        return exact
    return next((known for known, name in key_names(keys).items() if name == key), exact)


def find_group(key: object, keys: Collection[Key]) -> Key:
    """Like ``find_key``, but ``key`` may also name a group of keys, such as ``"next/agents"``."""
    groups = {known[:end] for known in keys for end in range(1, len(known) + 1)}
    return find_key(key, groups | set(map(without_next, groups)) - {()})


def listed_keys(keys: Iterable[KeySpelling], schema: Collection[Key]) -> list[KeySpelling]:
    """List the entries of a ``keys=`` argument, which may also be a single key."""
    if isinstance(keys, str) or (isinstance(keys, tuple) and keys in schema):
        return [keys]
    return list(keys)


def header_entry(header: Mapping[str, Any], section: str, name: str) -> Any:
    """``header[section][name]``, or None if an older or damaged header lacks it."""
    entries = header.get(section)
    return entries.get(name) if isinstance(entries, dict) else None


def writer_of(header: Mapping[str, Any]) -> int | None:
    """The number that a run gave the shard's recorder, or None if no run gave it one."""
    return writer if type(writer := header.get("writer")) is int else None


def rank_of(header: Mapping[str, Any]) -> int:
    """The ``torch.distributed`` rank of the process that wrote the shard."""
    return rank if type(rank := header.get("rank")) is int else 0


def names_of(key: Key, header: Mapping[str, Any]) -> list[str] | None:
    """The names of a key's dimensions or values, which it shares with its "next" counterpart."""
    for spelling in (key, key[1:] if key[0] == "next" else ("next", *key)):
        if isinstance(names := header_entry(header, "names", key_name(spelling)), list):
            return names
    return None


def space_of(key: Key, header: Mapping[str, Any]) -> dict[str, Any]:
    """The header's description of an action's or observation's space. Empty if it has none."""
    for section in ("action", "observation"):
        spaces = header_entry(header, "spaces", section)
        space = spaces.get(key_name(without_next(key))) if isinstance(spaces, dict) else None
        if isinstance(space, dict):
            return space
    return {}


def declared_dtype(key: Key, header: Mapping[str, Any]) -> np.dtype[Any] | None:
    """The dtype that the env declared for a key and its counterpart under "next", if it did."""
    name = header_entry(header, "dtypes", key_name(without_next(key)))
    return numpy_dtype(name) if isinstance(name, str) and name in DTYPE_NAMES else None


# The shape and dtype of each key's value at one step. An output's key starts with "next".
Forms = Mapping[Key, tuple[tuple[int, ...], np.dtype[Any]]]
# The nested groups that have batch axes of their own, as ``keys.jsonl`` declares them.
Groups = Mapping[Key, Mapping[str, Any]]

SUCCESS = ("success", "is_success")
# Keys that both a reset and a step may return, but that are not observations.
BOOKKEEPING = (*FLAGS, "step_count", "is_init", "episode_reward", "traj_count", *SUCCESS)

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_REWARD_WORDS = {"reward", "rewards", "rew"}
# With one of these words, a name stands for the rewards of other steps, as "episode_reward" does.
_OTHER_STEPS = {"episode", "episodic", "total", "cumulative", "sum", "prev", "previous", "last"}


@dataclass(frozen=True)
class KeyMeanings:
    """Which keys are actions, rewards, reward terms, observations and pictures.

    A writer calls ``decide`` and stores ``to_header()``, and a reader calls ``from_header``.
    Observations and pictures are listed without ``"next"``. ``pictures`` gives each one's layout,
    and begins with the one to show by default. ``known`` has all keys that were considered.
    """

    actions: list[Key]
    rewards: list[Key]
    reward_terms: list[Key]
    observations: list[Key]
    pictures: dict[Key, str]
    known: list[Key]

    @classmethod
    def decide(
        cls,
        forms: Forms,
        *,
        actions: Collection[Key],
        rewards: Collection[Key],
        observations: Collection[Key],
        layouts: Mapping[Key, str],
        groups: Groups,
        terms: Collection[Key] = (),
    ) -> KeyMeanings:
        """Classify the keys in ``forms``, given what the env or the dataset declares.

        An entry of ``actions`` may be a group of keys. If no ``observations`` are declared, they
        are the keys that occur both with and without "next". A declared layout is used for every
        key whose shape it fits.
        """
        action_keys = _expanded(actions, forms)
        unobserved = {*action_keys, *map(without_next, rewards)}
        # An output's form comes first, since a transform may change what the next step is given.
        plain_forms = {
            key: forms.get(("next", *key)) or forms[key]
            for key in map(without_next, forms)
            if key and key not in unobserved
        }
        declared = set(observations) or {key for key in forms if ("next", *key) in forms}
        observed = [key for key in plain_forms if key in declared and key[-1] not in FLAGS]
        pictures = {}
        for key, (shape, dtype) in plain_forms.items():
            if key in layouts and fits_layout(layouts[key], shape, dtype):
                pictures[key] = layouts[key]
            elif layout := picture_layout(key[-1], shape, dtype, _has_agents(key, shape, groups)):
                pictures[key] = layout
        order = sorted(
            pictures, key=lambda key: (key not in declared, key != PIXELS, is_measurement(key))
        )
        reward_shapes = {forms[key][0] for key in rewards if key in forms}
        reward_terms = [
            ("next", *key)
            for key, (shape, dtype) in plain_forms.items()
            if ("next", *key) in forms
            and (("next", *key) in terms or _is_named_as_term(key))
            and (dtype.kind in "iu" or is_float(dtype))
            and (shape in reward_shapes or math.prod(shape[_has_agents(key, shape, groups) :]) == 1)
        ]
        ordered = {key: pictures[key] for key in order}
        return cls(action_keys, list(rewards), reward_terms, observed, ordered, list(forms))

    def to_header(self) -> dict[str, Any]:
        """The header's entry ``keys``."""
        return {
            "rewards": self.rewards,
            "actions": self.actions,
            "pictures": list(self.pictures),
            "picture_layouts": list(self.pictures.values()),
            "reward_terms": self.reward_terms,
            "observations": self.observations,
            "known": self.known,
        }

    @classmethod
    def from_header(cls, header: Mapping[str, Any], forms: Forms, groups: Groups) -> KeyMeanings:
        """Read what the writer's header says about the keys in ``forms``.

        ``decide`` is applied to the keys that the header doesn't know: those that first appeared in
        mid-run, and all keys of a shard from an older release.
        """
        known = set(_listed(header, "known"))
        listed_layouts = header_entry(header, "keys", "picture_layouts")
        listed_layouts = listed_layouts if isinstance(listed_layouts, list) else []
        layouts = dict(zip(_listed(header, "pictures"), map(str, listed_layouts), strict=False))
        plain_keys = dict.fromkeys(map(without_next, forms))
        known_plain = set(map(without_next, known))
        by_rule = cls.decide(
            forms,
            actions=_declared_actions(header, forms),
            rewards=_declared_rewards(header, forms),
            observations=_listed(header, "observations") + _with_space(header, plain_keys),
            layouts=layouts,
            groups=groups,
        )

        def believed(role: str, keys: Iterable[Key], known: Collection[Key]) -> list[Key]:
            in_header, decided = set(_listed(header, role)), set(getattr(by_rule, role))
            return [key for key in keys if key in (in_header if key in known else decided)]

        # The rule has kept each of the header's layouts, unless the key's shape has changed since.
        picture_keys = [*layouts, *(key for key in by_rule.pictures if key not in known_plain)]
        return cls(
            believed("actions", forms, known),
            believed("rewards", forms, known),
            believed("reward_terms", forms, known),
            believed("observations", plain_keys, known_plain),
            {key: by_rule.pictures[key] for key in picture_keys if key in by_rule.pictures},
            list(forms),
        )

    def layout(self, key: Key) -> str | None:
        """The layout of a picture, whose key may start with ``"next"``. None for any other key."""
        return self.pictures.get(without_next(key))

    def is_compressed(self, key: Key, compression: Compression) -> bool:
        """Whether the user's choice of compression covers this key."""
        is_picture = without_next(key) == PIXELS or without_next(key) in self.pictures
        return compression.names(key) or (compression.pictures and is_picture)


def is_named_action(key: Key) -> bool:
    """Whether a key has the customary name of an action, for data that declares none."""
    return key[0] != "next" and "action" in (key[0], key[-1])


def is_named_reward(key: Key) -> bool:
    """Whether a key has the customary name of a reward, for data that declares none."""
    return key[0] == "next" and key[-1] == "reward"


def mentions_reward(key: Key) -> bool:
    """Whether a whole word of the key says "reward", which no word of ``screw_angle`` does."""
    return not _REWARD_WORDS.isdisjoint(_words(key_name(key)))


def is_gymnasium_term(name: object) -> bool:
    """Whether an entry of an info is named as Gymnasium names the terms of a reward."""
    return isinstance(name, str) and name.startswith("reward_") and _is_named_as_term((name,))


def _is_named_as_term(key: Key) -> bool:
    # Isaac Lab's terms have names such as "Episode_Reward/alive", in which only the end counts.
    own_name = key_name(key).rpartition("/")[2]
    return mentions_reward(key) and _OTHER_STEPS.isdisjoint(_words(own_name))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _has_agents(key: Key, shape: tuple[int, ...], groups: Groups) -> bool:
    """Whether the first axis of a key's value is that of a group around the key."""
    around = (prefix + key[:end] for end in range(1, len(key)) for prefix in ((), ("next",)))
    batches = (tuple(groups.get(group, {}).get("shape", ())) for group in around)
    return any(batch and batch[:1] == shape[:1] for batch in batches)


def _expanded(declared: Collection[Key], keys: Collection[Key]) -> list[Key]:
    """The keys within the declared groups, and then each group that has no key yet."""
    groups = set(declared)
    within = {
        key: {key[:end] for end in range(1, len(key) + 1)} & groups
        for key in keys
        if key[0] != "next"
    }
    empty = groups.difference(*within.values())
    return [key for key in within if within[key]] + [key for key in declared if key in empty]


def _listed(header: Mapping[str, Any], role: str) -> list[Key]:
    """The keys that the header lists for a role. Malformed entries are skipped."""
    entries = header_entry(header, "keys", role)
    keys = (tuple(key) for key in entries if isinstance(key, list)) if type(entries) is list else ()
    return [key for key in keys if key and all(isinstance(part, str) for part in key)]


def _with_space(
    header: Mapping[str, Any], keys: Iterable[Key], kind: str = "observation"
) -> list[Key]:
    """The keys for which the header describes a space or a spec of this kind."""
    sections = (header_entry(header, section, kind) for section in ("spaces", "specs"))
    names = {name for section in sections if isinstance(section, dict) for name in section}
    return [key for key in keys if key_name(key) in names]


def _declared_actions(header: Mapping[str, Any], keys: Collection[Key]) -> list[Key]:
    """The declared action keys and, if the env may have agents, those named like an action.

    An agent may have joined after the header was written.
    """
    declared = _listed(header, "actions") + _with_space(header, keys, "action")
    if header_entry(header, "specs", "action") or ("action",) in declared:
        return declared
    return declared + [key for key in keys if is_named_action(key)]


def _declared_rewards(header: Mapping[str, Any], keys: Collection[Key]) -> list[Key]:
    """The declared reward keys and, if the env may have agents, those named like a reward.

    An agent may have joined after the header was written.
    """
    declared = _listed(header, "rewards")
    if ("next", "reward") in declared:
        return declared
    return declared + [key for key in keys if is_named_reward(key)]
