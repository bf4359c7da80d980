"""Chooses the steps that a learner can use, and splits them into unbroken trajectories."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from recordkit._base.dtypes import Array, Key, key_name
from recordkit.errors import InputError
from recordkit.reading.blocks import BLOCK_STEPS
from recordkit.reading.meanings import BOOKKEEPING, KeyMeanings
from recordkit.reading.query.names import field
from recordkit.reading.refreshing import followed
from recordkit.store import format as fmt
from recordkit.store.index import StepIndex
from recordkit.store.shard import Shard
from recordkit.store.steps import Steps


class Roles(NamedTuple):
    """The keys of a shard that make up a transition.

    ``observations`` has those that a step both begins with and gives, with and without "next". A
    turn-based env has none.
    """

    observations: list[Key]
    actions: list[Key]
    rewards: list[Key]

    @classmethod
    def of(cls, shard: Shard) -> Roles:
        forms = {key: (info.shape, info.dtype) for key, info in shard.schema.items()}
        meanings = KeyMeanings.from_header(shard.header, forms, shard.groups)
        observations = [
            spelling
            for key in meanings.observations
            if key[-1] not in BOOKKEEPING and key in forms and ("next", *key) in forms
            for spelling in (key, ("next", *key))
            if not forms[key][1].hasobject
        ]
        return cls(observations, meanings.actions, meanings.rewards)


class Trajectories:
    """The runs of consecutive steps of some episodes, in which no step lacks an observation.

    Only the observations among ``keys`` count. A terminated step may lack its next one, since no
    learner takes a value from that, and any step may lack those of agents that are away.

    Attributes:
        index: numbers the steps end to end. Its "episodes" are the trajectories.
        episode: the position of each trajectory's episode among those that were given.
        is_terminated: whether each trajectory's last step terminated its episode.
        observations, rewards: those among the keys.
        lacking: for each key, how many of the steps lack it.
        lacking_terminal: how many of those are terminated steps, which lack an observation.
    """

    def __init__(self, episodes: StepIndex, keys: Collection[Key]) -> None:
        self._places, stored = episodes.places, np.diff(episodes.edges)
        is_thinned = stored != field(self._places, "length")
        self.lacking, self.lacking_terminal = Counter[Key](), Counter[Key]()
        roles: dict[Shard, Roles] = {}
        # The keys of each shard that some of its steps may lack, by what its layouts say.
        doubtful: dict[Shard, list[Key]] = {}
        for shard, positions, _ in self._places.by_shard():
            if stored[positions].any():
                roles[shard], thinned = Roles.of(shard), bool(is_thinned[positions].any())
                doubtful[shard] = [key for key in keys if not _is_surely_whole(shard, key, thinned)]
        _require_one_kind(roles, keys)
        self.rewards = {key for role in roles.values() for key in role.rewards if key in keys}
        self.observations = {k for role in roles.values() for k in role.observations if k in keys}
        if is_thinned.any() or any(doubtful.values()):
            starts, stops, self.is_terminated = self._scan(episodes, roles, doubtful)
        else:
            starts, stops = episodes.edges[:-1][stored > 0], episodes.edges[1:][stored > 0]
            self.is_terminated = field(self._places, "end_code")[stored > 0] == fmt.TERMINATED
        if not len(starts):
            raise InputError(
                "Every step of these episodes lacks its observation, or its next one without being "
                "terminated. For a learner that needs no next observation, leave it out with keys=."
            )
        self.episode = episodes.edges.searchsorted(starts, "right") - 1
        self._offsets, self._sizes = starts - episodes.edges[self.episode], stops - starts
        self.index = episodes.parts(self.episode, self._offsets, self._sizes)

    @property
    def ids(self) -> Array:
        """An episode's first trajectory has its position, and all others a number past those."""
        is_later = np.diff(self.episode, prepend=-1) == 0
        return np.where(is_later, len(self._places) + is_later.cumsum() - 1, self.episode)

    def follow(self) -> None:
        """Find the episodes that a budget has spared in the shards that have them now."""
        if (places := followed(self._places)) is not self._places:
            self.index = StepIndex(places).parts(self.episode, self._offsets, self._sizes)
            self._places = places

    def _scan(
        self, episodes: StepIndex, roles: dict[Shard, Roles], doubtful: dict[Shard, list[Key]]
    ) -> tuple[Array, Array, Array]:
        """Each trajectory's start and stop among all the steps, and whether it is terminated."""
        is_kept, is_terminated = np.zeros((2, len(episodes)), bool)
        # Whether each step comes right after the one before it, and then False for the end.
        follows, previous_number = np.zeros(len(episodes) + 1, bool), -1
        for positions in episodes.slices(BLOCK_STEPS):
            block, numbers = slice(positions.start, positions.stop), np.zeros(len(positions), int)
            for steps, at in episodes.locate(positions)[1]:
                numbers[at], is_terminated[block][at] = steps.numbers, steps.ends(fmt.TERMINATED)
                is_kept[block][at] = self._choose(
                    steps, roles[steps.shard], doubtful[steps.shard], is_terminated[block][at]
                )
            follows[block] = np.diff(numbers, prepend=previous_number) == 1
            previous_number = numbers[-1]
        follows[episodes.edges] = False
        follows[1:-1] &= is_kept[1:] & is_kept[:-1]
        starts, lasts = (np.flatnonzero(is_kept & ~side) for side in (follows[:-1], follows[1:]))
        return starts, lasts + 1, is_terminated[lasts]

    def _choose(self, steps: Steps, roles: Roles, keys: Sequence[Key], terminated: Array) -> Array:
        """Whether each of the steps is kept. It counts what the kept ones lack of ``keys``."""
        present = {key: steps.present(key) for key in keys}
        observed = [key for key in roles.observations if key in self.observations]
        is_kept = np.ones_like(terminated)
        for key in present.keys() & observed:
            is_kept &= (present[key] | terminated) if key[0] == "next" else present[key]
        if not is_kept.all():
            is_kept |= _only_agents_are_away(steps, roles, observed, terminated)
        for key, has in present.items():
            self.lacking[key] += int((is_kept & ~has).sum())
            if key[0] == "next" and key in observed:
                self.lacking_terminal[key] += int((is_kept & ~has & terminated).sum())
        return is_kept


def _only_agents_are_away(
    steps: Steps, roles: Roles, observed: Sequence[Key], terminated: Array
) -> Array:
    """Whether each step is one of several agents, and has the observations of those that are there.

    An env has agents if it has several rewards, or if a step has only some of its actions.
    """
    is_whole = np.full(len(terminated), len(roles.rewards) > 1)
    for key in roles.actions if len(roles.actions) > 1 else ():
        is_whole |= ~steps.present(key)
    if inputs := [key for key in observed if key[0] != "next"]:
        is_whole &= np.logical_or.reduce([steps.present(key) for key in inputs])
    if outputs := [key for key in observed if key[0] == "next"]:
        has_any = np.logical_or.reduce([steps.present(key) for key in outputs])
        is_hidden = np.logical_or.reduce([steps.lacks_terminal(key) for key in outputs])
        is_whole &= terminated | (has_any & ~is_hidden)
    return is_whole


def _is_surely_whole(shard: Shard, key: Key, is_thinned: bool) -> bool:
    own, first, output = map(shard.always_has, shard.sources(key))
    return bool(own or (first and output and not is_thinned))


def _require_one_kind(roles: dict[Shard, Roles], keys: Collection[Key]) -> None:
    """Raise if whole shards lack an observation, an action or a reward that other shards have.

    Agents may come and go, so with several rewards it is no mistake.
    """
    if len({key for role in roles.values() for key in role.rewards}) > 1:
        return
    needed = {key for role in roles.values() for listed in role for key in listed}
    unshared = [key for key in keys if key in needed and any(key not in s.schema for s in roles)]
    if unshared:
        raise InputError(
            f"Only some of these episodes have {', '.join(map(key_name, unshared))}. Leave that "
            "out with keys=, or choose episodes of one kind."
        )
