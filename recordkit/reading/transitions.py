"""Chooses the steps that a learner can use, and gives them in rows that have equal keys."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from tensordict import TensorDictBase
from torch.utils.data import Dataset

from recordkit._base.dtypes import (
    FLAGS,
    TRAJECTORY,
    Array,
    Key,
    KeySpelling,
    as_key,
    key_name,
    key_names,
)
from recordkit.errors import InputError, warn, whole_number
from recordkit.reading.blocks import BLOCK_STEPS, Block, Schema, block_steps, require_one_form
from recordkit.reading.declared import declared_dtypes, rounded
from recordkit.reading.meanings import BOOKKEEPING, KeyMeanings, find_group, listed_keys
from recordkit.reading.query.names import field
from recordkit.reading.refreshing import followed
from recordkit.reading.tensordicts import mask_key, nest, to_torch
from recordkit.store import format as fmt
from recordkit.store.dropped import repeated_after_drops
from recordkit.store.index import StepIndex
from recordkit.store.shard import Shard
from recordkit.store.steps import Steps, masked

if TYPE_CHECKING:
    from recordkit.reading.recording import Recording

# What a tensordict has under a key or a group.
Entry: TypeAlias = torch.Tensor | TensorDictBase
# TorchRL's losses pass over the rows where this is false.
PADDING_MASK = ("collector", "mask")
# Before 0.14.1 they read no mask, but those for replay buffers weigh each row by this.
_WEIGHT = ("priority_weight",)


class Roles(NamedTuple):
    """The keys of a shard that make up a transition.

    ``observations`` has the keys that occur both with and without "next", in both spellings. A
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

    Only the observations among ``keys`` count. A terminated step may lack its next observation,
    since no learner bootstraps from it. Any step may lack the observations of absent agents.

    Attributes:
        index: numbers the steps end to end. Its "episodes" are the trajectories.
        episode: the position of each trajectory's episode among those that were given.
        offsets: the stored step of its episode at which each trajectory begins.
        is_terminated: whether each trajectory's last step terminated its episode.
        observations, rewards: the observations and the rewards among ``keys``.
        lacking: for each key, how many of the steps lack it.
        lacking_terminal: for each next observation, how many terminated steps lack it.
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
                doubtful[shard] = [
                    key for key in keys if not _is_at_every_step(shard, key, thinned)
                ]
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
        self.offsets, self._sizes = starts - episodes.edges[self.episode], stops - starts
        self.index = episodes.parts(self.episode, self.offsets, self._sizes)

    @property
    def ids(self) -> Array:
        """Each trajectory's id: its episode's position, or a higher number if not its first."""
        is_later = np.diff(self.episode, prepend=-1) == 0
        return np.where(is_later, len(self._places) + is_later.cumsum() - 1, self.episode)

    @repeated_after_drops
    def follow(self) -> StepIndex:
        """Return the index, rebuilt if ``prune`` or a budget has moved any of the episodes."""
        if (places := followed(self._places)) is not self._places:
            self.index = StepIndex(places).parts(self.episode, self.offsets, self._sizes)
            self._places = places
        return self.index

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
        """Return which steps are kept, and count the ``keys`` that the kept steps lack."""
        present = {key: steps.present(key) for key in keys}
        observed = [key for key in roles.observations if key in self.observations]
        is_kept = np.ones_like(terminated)
        for key in present.keys() & observed:
            is_kept &= (present[key] | terminated) if key[0] == "next" else present[key]
        if not is_kept.all():
            is_kept |= _only_agents_are_away(steps, roles, observed, terminated)
        for key, has_key in present.items():
            self.lacking[key] += int((is_kept & ~has_key).sum())
            if key[0] == "next" and key in observed:
                self.lacking_terminal[key] += int((is_kept & ~has_key & terminated).sum())
        return is_kept


def _only_agents_are_away(
    steps: Steps, roles: Roles, observed: Sequence[Key], terminated: Array
) -> Array:
    """Whether each step is of a multi-agent env, and lacks only absent agents' observations.

    An env has agents if it has several rewards, or if a step has only some of its actions.
    """
    is_usable = np.full(len(terminated), len(roles.rewards) > 1)
    for key in roles.actions if len(roles.actions) > 1 else ():
        is_usable |= ~steps.present(key)
    if inputs := [key for key in observed if key[0] != "next"]:
        is_usable &= np.logical_or.reduce([steps.present(key) for key in inputs])
    if outputs := [key for key in observed if key[0] == "next"]:
        has_any = np.logical_or.reduce([steps.present(key) for key in outputs])
        is_hidden = np.logical_or.reduce([steps.lacks_terminal(key) for key in outputs])
        is_usable &= terminated | (has_any & ~is_hidden)
    return is_usable


def _is_at_every_step(shard: Shard, key: Key, is_thinned: bool) -> bool:
    """Whether the shard's layouts alone show that no step lacks the key."""
    has_own_column, has_first, has_next = map(shard.always_has, shard.sources(key))
    return bool(has_own_column or (has_first and has_next and not is_thinned))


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


def checked_positions(index: torch.Tensor | ArrayLike, count: int) -> Array:
    """Turn indices or a mask into positions from 0, or raise an IndexError."""
    positions = index.cpu().numpy() if isinstance(index, torch.Tensor) else np.asarray(index)
    if positions.dtype == bool and positions.shape == (count,):
        return positions.nonzero()[0]
    if not positions.size:
        return positions.astype(np.int64)
    low = positions.min()
    if positions.dtype.kind not in "iu" or low < -count or positions.max() >= count:
        raise IndexError(f"An index must be a whole number that is in range for {count:,} items.")
    return positions.astype(np.int64, copy=False) if low >= 0 else positions % np.int64(count)


class Batch(Block):
    """Some steps of a ``Transitions``. ``episode`` has the position of each one's trajectory."""

    def __init__(
        self, trajectories: Trajectories, schema: Schema, positions: range | Array
    ) -> None:
        super().__init__(trajectories.index, schema, positions, trajectories.follow)
        self._trajectories = trajectories
        self._flags: dict[Key, dict[Key, Array]] = {}

    @functools.cached_property
    def _is_last(self) -> Array:
        """Whether each step ends its trajectory."""
        positions = self._positions
        if isinstance(positions, range):
            positions = np.arange(positions.start, positions.stop)
        return np.asarray(self._trajectories.index.edges[1:].take(self.episode) == positions + 1)

    def flags(self, group: Key, shape: tuple[int, ...]) -> dict[Key, Array]:
        """A group's three done flags. A trajectory's last step is done, if only by truncation.

        A flag that is not stored follows from the others, and from how the episode ended.
        """
        if group not in self._flags:
            keys, column = [(*group, name) for name in FLAGS], (-1, *[1] * len(shape))
            done, terminated, truncated = (self._stored_flag(key, shape) for key in keys)
            is_last = self._is_last.reshape(column)
            truncated = np.ma.filled(truncated, False)
            if type(done) is not np.ndarray:
                implied = np.ma.filled(terminated, False) | truncated
                done = np.where(np.ma.getmaskarray(done), implied, done)
            done = done | is_last
            if type(terminated) is not np.ndarray:
                ends_terminated = self._trajectories.is_terminated.take(self.episode).reshape(
                    column
                )
                implied = done & ~truncated & (ends_terminated | ~is_last)
                terminated = np.where(np.ma.getmaskarray(terminated), implied, terminated)
            flags = done, terminated, truncated | (done & ~terminated)
            self._flags[group] = dict(zip(keys, flags, strict=True))
        return self._flags[group]

    def _stored_flag(self, key: Key, shape: tuple[int, ...]) -> Array:
        """A done flag as it is stored, masked where a step lacks it."""
        if key not in self._schema:
            return masked(np.zeros((len(self), *shape), bool), np.zeros(len(self), bool))
        values = self[key].astype(bool, copy=False)
        if values.shape[1:] != shape:
            raise InputError(
                f"{key_name(key)!r} has shape {list(values.shape[1:])}, and the done flag beside "
                f"it {list(shape)}. Record them in one shape, or leave them out with keys=."
            )
        return values


class Transitions:
    """The steps of some episodes as a learner needs them, in rows that all have the same keys.

    The rows are the steps of ``trajectories``, each of which ends done. A missing value is zeros,
    and each of the ``marked`` keys gets a mask.

    ``wanted`` lists keys or groups, or is None for all. ``keys`` has the wanted keys that any step
    has, except the done flags. ``flag_shapes`` has the shape of the flags of each group that gets
    them. With ``is_lazy``, as little as possible is read up front.
    """

    def __init__(
        self, episodes: Recording, wanted: Sequence[KeySpelling] | None, is_lazy: bool = False
    ) -> None:
        self.schema = episodes.schema
        if not len(stored := episodes._steps):
            raise InputError(f"There are no episodes with steps in {episodes.path}.")
        named = self._named(wanted)
        self.trajectories = trajectories = Trajectories(stored, named)
        self.trajectory_key: Key = TRAJECTORY
        self._mask_group = mask_key((), self.schema)
        self.ids = trajectories.ids
        self.flag_shapes = self._flag_shapes(named, wanted is None)
        flags = {(*group, name) for group in self.flag_shapes for name in FLAGS}
        value_keys = [key for key in named if key not in flags]
        self.absent_keys = [
            key
            for key in value_keys
            if trajectories.lacking[key] >= len(self.index)
            and not trajectories.lacking_terminal[key]
        ]
        self.keys = [key for key in value_keys if key not in self.absent_keys]
        shards = [shard for shard, _, _ in self.index.places.by_shard()]
        require_one_form(self.index.places, self.schema, [*self.keys, *flags & self.schema.keys()])
        self._dtypes = declared_dtypes(shards, lambda: self.index, self.schema, self.keys, is_lazy)
        self._groups = {key: group for shard in shards for key, group in shard.groups.items()}
        # The observations of these shards get masks even if the selected episodes lack none.
        may_lack = [shard for shard in shards if shard.header.get("may_lack_terminal")]
        self.marked = [
            key
            for key in self.keys
            if trajectories.lacking[key] or any(shard.is_observed_output(key) for shard in may_lack)
        ]

    @property
    def index(self) -> StepIndex:
        return self.trajectories.index

    def _flag_shapes(self, named: list[Key], wants_all: bool) -> dict[Key, tuple[int, ...]]:
        """The groups that get all three done flags, each with the shape of its flags.

        One flag brings the other two, since TorchRL takes ``done`` alone for a termination. A next
        observation brings them as well, since nothing else says when it has no value.
        """
        shapes: dict[Key, tuple[int, ...]] = {}
        bootstraps = wants_all or any(key[0] == "next" for key in self.trajectories.observations)
        for key in [*named, *(key for key in self.schema if bootstraps and key[:-1] == ("next",))]:
            is_flag = key[0] == "next" and key[-1] in FLAGS and "info" not in key
            if is_flag and (len(key) == 2 or self.schema[key].dtype == bool):
                shapes.setdefault(key[:-1], self.schema[key].shape)
        return {("next",): (1,)} | shapes if bootstraps else shapes

    def _named(self, wanted: Sequence[KeySpelling] | None) -> list[Key]:
        """Expand the wanted keys and groups into keys of the schema."""
        if wanted is None:
            return list(self.schema)
        named: list[Key] = []
        for spelling in listed_keys(wanted, self.schema):
            exact = as_key(spelling)
            group = exact if exact in self.schema else find_group(spelling, self.schema)
            keys = [key for key in self.schema if key[: len(group)] == group]
            if not keys and group != TRAJECTORY:
                present = ", ".join(key_names(self.schema).values())
                raise InputError(f"There is no key {key_name(group)!r}. The keys are: {present}.")
            named += keys
        return list(dict.fromkeys(named))

    def drop_text_keys(self) -> list[Key]:
        """Leave out the keys that are stored as JSON, and return them."""
        text_keys = [key for key in self.keys if self.schema[key].encoding == "json"]
        self.keys = [key for key in self.keys if key not in text_keys]
        self.marked = [key for key in self.marked if key not in text_keys]
        return text_keys

    def mask_of(self, key: Key) -> Key:
        return (*self._mask_group, *key)

    def batch(self, positions: range | Array) -> Batch:
        return Batch(self.trajectories, self.schema, positions)

    def __getstate__(self) -> dict[str, object]:
        self.trajectories.follow()
        return vars(self)

    def leaves(self, batch: Batch, only: Key = ()) -> dict[Key, Array]:
        """The steps' arrays by key: all, or those of the key or group ``only``."""
        leaves, depth = {}, len(only)
        for key in self.keys:
            if key[:depth] == only:
                values = batch[key]
                if type(values) is not np.ndarray:
                    values = np.ma.getdata(values)  # The reader leaves zeros under the mask.
                if key in self._dtypes:
                    values = rounded(key, values, self._dtypes[key])
                leaves[key] = values
        for group, shape in self.flag_shapes.items():
            for key in ((*group, name) for name in FLAGS):
                if key[:depth] == only:
                    leaves[key] = batch.flags(group, shape)[key].copy()
        for key in self.marked:
            if self.mask_of(key)[:depth] == only:
                leaves[self.mask_of(key)] = batch.present(key)
        if self.trajectory_key[:depth] == only:
            leaves[self.trajectory_key] = self.ids.take(batch.episode)
        return leaves

    def tensordict(self, batch: Batch) -> TensorDictBase:
        return nest(self.leaves(batch), (len(batch),), self._groups)

    def value(self, batch: Batch, key: Key) -> Entry | None:
        """One key or group of the tensordict, or None if there is none."""
        leaves = self.leaves(batch, key)
        if key in leaves and leaves[key].dtype != object:
            return to_torch(leaves[key])
        return nest(leaves, (len(batch),), self._groups).get(key) if leaves else None

    def column(self, key: Key) -> Entry | None:
        """One key or group for all the steps, or None if there is none."""
        if key == self.trajectory_key:
            return torch.from_numpy(self.ids.repeat(np.diff(self.index.edges)))
        values: list[Any] = [
            self.value(self.batch(block), key) for block in self.index.slices(BLOCK_STEPS)
        ]
        return None if values[0] is None else torch.cat(values)

    def pieces(self, most_steps: int | None = None) -> Iterator[tuple[range, TensorDictBase]]:
        """All the steps, in tensordicts that are small enough to hold in memory."""
        size = block_steps(self.index.places, self.schema, self.keys)
        for positions in self.index.slices(min(size, most_steps or size)):
            yield positions, self.tensordict(self.batch(positions))


class Sequences(Dataset[dict[str, Any]]):
    """A torch dataset of sequences of ``length`` consecutive steps, each within one trajectory.

    With ``pad``, a sequence may reach past its trajectory's end. It then repeats the last step with
    no reward, so that every row is a valid input for a network. ``PADDING_MASK`` is false there.

    It pickles as the places of its episodes, so each worker maps the files for itself.
    """

    def __init__(self, steps: Transitions, length: int, stride: int, pad: bool) -> None:
        self._steps, self._pad = steps, pad
        self._length, self._stride = whole_number("length", length), whole_number("stride", stride)
        if texts := ", ".join(map(key_name, steps.drop_text_keys())):
            warn(f"Left out of the dataset, which holds numbers only: {texts}.")
        sizes = np.diff(steps.index.edges)
        if pad:  # Enough sequences to cover the last step. None of them begins in the padding.
            counts = 1 + np.clip(-((length - sizes) // stride), 0, (sizes - 1) // stride)
        else:
            counts = np.maximum((sizes - length) // stride + 1, 0)
            self._report_short_episodes(sizes)
        # The number of each trajectory's first sequence, and then the number of sequences.
        self._edges = np.append(0, counts.cumsum())

    def _report_short_episodes(self, sizes: Array) -> None:
        """Warn of episodes that give no sequence. They are often failures, so that is a bias."""
        episodes, length = self._steps.trajectories.episode, self._length
        advice = "pad=True keeps them, with the padding masked."
        if length > sizes.max():
            raise InputError(
                f"length={length}, but the longest episode has {sizes.max():,} consecutive stored "
                f"steps, and shorter ones are left out. {advice}"
            )
        count = len(np.unique(episodes))
        if short := count - len(np.unique(episodes[sizes >= length])):
            warn(
                f"{short:,} of {count:,} episodes have fewer than {length:,} consecutive stored "
                f"steps, and are left out of the dataset. {advice}"
            )

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Read several sequences at once. A ``DataLoader`` calls this for each batch."""
        numbers = checked_positions(indices, len(self))
        steps, owners = self._steps, self._edges.searchsorted(numbers, "right") - 1
        firsts = steps.index.edges[owners] + (numbers - self._edges[owners]) * self._stride
        positions = firsts[:, None] + np.arange(self._length)
        lasts = steps.index.edges[owners + 1, None] - 1
        leaves = steps.leaves(steps.batch(np.minimum(positions, lasts).reshape(-1)))
        if self._pad:
            leaves[PADDING_MASK] = is_real = (positions <= lasts).reshape(-1)
            for key in steps.trajectories.rewards & leaves.keys():
                leaves[key][~is_real] = 0
            # With a reward for each agent, those losses would refuse a weight for each step.
            if np.size(leaves.get(("next", "reward"), ())) == len(is_real):
                leaves.setdefault(_WEIGHT, np.ones(len(is_real), np.float32))[~is_real] = 0
        items: list[dict[str, Any]] = [{} for _ in numbers]
        for key, values in leaves.items():
            sequences = to_torch(values.reshape(*positions.shape, *values.shape[1:]))
            for group, sequence in zip(items, sequences.unbind(), strict=True):
                for name in key[:-1]:
                    group = group.setdefault(name, {})
                group[key[-1]] = sequence
        return items
