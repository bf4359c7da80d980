"""A recording: the episodes of all the shards in a folder."""

from __future__ import annotations

import copy
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from recordkit._base.dtypes import TRAJECTORY, Array, Key, ranked
from recordkit.errors import InputError, one_of, require, warn, whole_number
from recordkit.reading import query
from recordkit.reading.blocks import Block, block_steps, joined_schema, known_key
from recordkit.reading.episode import Episode
from recordkit.reading.query.names import FIELDS, field, label_column, label_names
from recordkit.reading.query.syntax import parse_order
from recordkit.reading.query.values import number_in
from recordkit.reading.refreshing import Refresh, followed, followed_if_spared
from recordkit.store import format as fmt
from recordkit.store.dropped import repeated_after_drops
from recordkit.store.format import KeyInfo
from recordkit.store.index import Places, StepIndex
from recordkit.store.labels import Label, checked_labels
from recordkit.store.shard import Shard

if TYPE_CHECKING:
    from torch.utils.data import Dataset
    from torchrl.data import ReplayBuffer, Storage

    from recordkit.analysis.reasons import Rate, Reason
    from recordkit.reading.transitions import Transitions


class Summary(dict[str, Array]):
    """A table of episodes: a dict with an array for each column, and an entry for each episode."""

    def to_pandas(self) -> Any:
        """The table as a pandas ``DataFrame``."""
        return require("pandas", "tables").DataFrame(dict(self))


class Recording(Sequence[Episode]):
    """A sequence of episodes. Slicing, filtering and sorting give another ``Recording``.

    It shows what was committed when it was opened or last refreshed. ``problems`` names any damage
    that was worked around.
    """

    def __init__(self, path: Path, places: Places, *, skip_damaged: bool = False) -> None:
        self.path = path
        self.problems: list[str] = []
        self._skips_damaged = skip_damaged
        # The second says whether how its episodes went may have had a part in choosing them.
        self._is_selection = self._may_be_by_outcome = True
        self._places = places
        self._step_index: StepIndex | None = None

    @classmethod
    def join(cls, parts: Episode | Iterable[Episode | Recording]) -> Recording:
        """A selection of all the episodes of ``parts``, in order.

        ``parts`` are episodes and selections, which may be of different recordings, or one by
        itself.
        """
        shards: dict[Any, tuple[int, Shard]] = {}

        def number_of(shard: Shard) -> int:
            number, known = shards.get(shard.identity, (len(shards), shard))
            shards[shard.identity] = number, max(known, shard, key=lambda each: each.count["steps"])
            return number

        numbers: list[Any] = [np.zeros(0, np.int64)]
        rows = list(numbers)
        for part in [parts] if isinstance(parts, Episode | Recording) else parts:
            if isinstance(part, Episode):
                numbers.append([number_of(part._shard)])
                rows.append([part._index])
            elif isinstance(part, Recording):
                own = np.array([number_of(each) for each in part._places.shards], np.int64)
                numbers.append(own[part._places.shard])
                rows.append(part._places.row)
            else:
                raise InputError(f"Expected episodes, but got a {type(part).__name__}.")
        listed = [shard for _, shard in shards.values()]
        path = listed[0].path.parent if listed else Path()
        return cls(path, Places(listed, np.concatenate(numbers), np.concatenate(rows)))

    def refresh(self) -> Self:
        """Catch up with the writers. New episodes go to the end, and dropped ones leave.

        A selection gains none.
        """
        refresh, places = Refresh(self._skips_damaged), self._places
        if self._is_selection:
            places = refresh.of_selection(places)
        else:
            places = refresh.of_recording(places, self.path)
        for problem in refresh.problems:
            if problem not in self.problems:
                warn(problem)
        self.problems = refresh.problems
        if places is not self._places:
            self._set_places(places)
        return self

    def _set_places(self, places: Places) -> None:
        self._places, self._step_index = places, None
        vars(self).pop("schema", None)

    def __repr__(self) -> str:
        return f"Recording({str(self.path)!r}, episodes={len(self)})"

    def _repr_html_(self) -> str:
        from recordkit.reading.notebook import table

        return table(self)

    @property
    def folders(self) -> list[Path]:
        """The folders of the recordings that its episodes are from: one, unless it was joined."""
        shards = (self._places.shards[each] for each in np.unique(self._places.shard).tolist())
        return list(dict.fromkeys(shard.path.parent for shard in shards))

    # As a sequence.

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int | str) -> Episode: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | Array) -> Self: ...

    def __getitem__(self, index: Any) -> Episode | Self:
        """An episode by position or id, or a selection by slice, positions or mask."""
        places = self._places
        if isinstance(index, str):
            identifier, index = index, places.find(index)
            if index is None:
                raise KeyError(f"There is no episode with the id {identifier!r}.")
        if isinstance(index, int | np.integer):
            if not -len(self) <= index < len(self):
                raise IndexError(f"Episode {index} is out of range: there are {len(self)}.")
            return Episode(places.shards[places.shard[index]], int(places.row[index]))
        selection = copy.copy(self)
        selection._is_selection = True
        selection._may_be_by_outcome |= not isinstance(index, slice)
        selection._set_places(places.take(list(index) if isinstance(index, tuple) else index))
        return selection

    def __iter__(self) -> Iterator[Episode]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, episode: object) -> bool:
        """Whether it has this episode, or one with this id."""
        places = self._places
        if not isinstance(episode, Episode):
            return isinstance(episode, str) and places.find(episode) is not None
        identity = episode._shard.identity
        is_its = np.array([shard.identity == identity for shard in places.shards], bool)
        return bool((is_its[places.shard] & (places.row == episode._index)).any())

    # Finding episodes.

    @repeated_after_drops
    def where(self, condition: str) -> Self:
        """The episodes for which the query ``condition`` holds.

        An example is ``"max(next/observation[2]) > 0.2 and end = terminated"``. A key's values at
        the steps go inside ``min``, ``max``, ``mean``, ``std``, ``sum``, ``discounted``, ``any``,
        ``all``, ``nonfinite``, ``first``, ``last`` or ``first_step``. Fields such as ``length``,
        and labels, stand by themselves.
        """
        places = followed_if_spared(self._places)
        chosen = self[query.matching(places, condition)]
        chosen._may_be_by_outcome = self._may_be_by_outcome or query.may_read_outcome(
            places, condition
        )
        return chosen

    @repeated_after_drops
    def values(self, expression: str) -> Array:
        """The value of the query ``expression``, such as ``"max(action)"``, for each episode.

        Where it is missing, it is NaN, or None among text and whole numbers beyond 2**53.
        """
        return query.evaluate(followed_if_spared(self._places), expression)

    @repeated_after_drops
    def summary(self, *columns: str, **named: str) -> Summary:
        """A table with a row for each episode: the fixed fields, any ``success``, and queries.

        Args:
            *columns: queries, each of which adds a column that is named by its own text.
            **named: queries by the name of their column.
        """
        table = Summary({name: field(self._places, name) for name in FIELDS})
        if (successes := query.successes(followed_if_spared(self._places))) is not None:
            table["success"] = successes
        for name, expression in (dict(zip(columns, columns, strict=True)) | named).items():
            table[name] = self.values(expression)
        return table

    def filter(self, test: Callable[[Episode], Any] | None = None, /, **equal: Any) -> Self:
        """The episodes that pass ``test`` and whose fields equal the keywords, as ``env=3``."""
        mask = np.ones(len(self), bool)
        for name, value in equal.items():
            one_of("The field", name, FIELDS)
            if name == "end":
                one_of("end", value, fmt.ENDINGS)
            mask &= field(self._places, name) == value
        chosen = self[mask]
        return chosen if test is None else chosen[np.array([bool(test(e)) for e in chosen], bool)]

    def sort(
        self, by: str | Callable[[Episode], Any] = "total_reward", *, reverse: bool = False
    ) -> Self:
        """A selection in rising order, or with ``reverse`` in falling order. Ties keep theirs.

        ``by`` is a query, or a function of an episode. NaN and what is missing count as lowest.
        """
        values = np.array([by(episode) for episode in self]) if callable(by) else self.values(by)
        values = _text_ranks(values) if values.dtype == object and not callable(by) else values
        if reverse:  # Reversed twice, so that ties stay in their order.
            return self[len(self) - 1 - np.argsort(ranked(values)[::-1], kind="stable")[::-1]]
        return self[np.argsort(ranked(values), kind="stable")]

    @overload
    def best(self) -> Episode: ...

    @overload
    def best(self, k: int) -> Self: ...

    def best(self, k: int | None = None) -> Episode | Self:
        """The episode with the highest return, or the ``k`` highest in order. See ``worst``."""
        return self._lowest(-ranked(field(self._places, "total_reward")), k)

    @overload
    def worst(self) -> Episode: ...

    @overload
    def worst(self, k: int) -> Self: ...

    def worst(self, k: int | None = None) -> Episode | Self:
        """The episode with the lowest return, or the ``k`` lowest in order.

        One that lacks its start or its end comes last, unless it ran as long as any or all do.
        """
        return self._lowest(ranked(field(self._places, "total_reward")), k)

    def _lowest(self, values: Array, k: int | None) -> Episode | Self:
        if k is None and not len(self):
            raise InputError(f"There are no episodes to choose from in {self.path}.")
        count = 1 if k is None else whole_number("k", k)
        lengths, is_finished = field(self._places, "length"), are_finished(self)
        counts = is_finished | (lengths == lengths.max(initial=0)) | (not is_finished.any())
        order = [_smallest(values, each.nonzero()[0], count) for each in (counts, ~counts)]
        chosen = self[np.concatenate(order)[:count]]
        return chosen[0] if k is None else chosen

    @repeated_after_drops
    def explain(self, condition: str, count: int = 3) -> list[Reason]:
        """Short queries that tell the episodes which meet ``condition`` from the rest, best first.

        Half of the finished episodes are searched, by their starts, last steps, extremes and
        labels. A reason is returned only if it holds on the other half, so there may be none.
        Besides up to ``count`` of them, there may be one that is about the start alone.
        """
        from recordkit.analysis.reasons import explain

        return explain(self, condition, count)

    @repeated_after_drops
    def rate(self, condition: str, points: int = 20) -> Rate:
        """``(steps, share)``: the share of finished episodes that meet ``condition``, in training.

        Each of up to ``points`` has about as many episodes. The result's ``low`` and ``high`` have
        their 95% intervals.
        """
        from recordkit.analysis.reasons import rate

        return rate(self, condition, points)

    @property
    @repeated_after_drops
    def labels(self) -> dict[str, Array]:
        """Each label that any of the episodes has, with its value or None for each."""
        places = followed_if_spared(self._places)
        columns = {name: label_column(places, name) for name in label_names(places.shards)}
        return {name: each for name, each in columns.items() if any(v is not None for v in each)}

    @repeated_after_drops
    def label(self, /, **labels: Label | None) -> None:
        """Set ``labels`` on every episode, each to text, a number or a bool. None removes one."""
        checked = checked_labels(labels)
        for shard, _, rows in places_of(self).by_shard():
            shard.labels.add(rows.tolist(), checked)

    # All their steps.

    @property
    @repeated_after_drops
    def _steps(self) -> StepIndex:
        """Where the steps are now. It is made again if ``prune`` or a budget has moved any."""
        index = self._step_index
        places = followed(self._places if index is None else index.places)
        if index is None or places is not index.places:
            index = self._step_index = StepIndex(places)
        return index

    @property
    def stored_steps(self) -> Array:
        """How many steps of each episode are stored."""
        return np.diff(self._steps.edges)

    @functools.cached_property
    @repeated_after_drops
    def schema(self) -> dict[Key, KeyInfo]:
        """The shape, dtype and encoding of each key that the episodes may have."""
        return joined_schema(followed_if_spared(self._places))

    def blocks(
        self, keys: Iterable[Any] | None = None, steps: int | None = None
    ) -> Iterator[Block]:
        """All stored steps in order, a block at a time. ``block[key]`` is an array of its steps.

        Args:
            keys: the keys that will be read, which decide how many steps fit in memory. By default
                all.
            steps: the steps in a block, in place of that choice.
        """
        index, schema = self._steps, self.schema
        wanted = schema if keys is None else [known_key(key, schema) for key in keys]
        size = block_steps(index, schema, wanted) if steps is None else whole_number("steps", steps)
        same = copy.copy(self)  # A refresh must not change it.
        return (Block(index, schema, at, lambda: same._steps) for at in index.slices(size))

    @repeated_after_drops
    def to_arrow(self, keys: Iterable[Any] | None = None) -> Any:
        """An Arrow ``Table`` with a row for each step, and a column for each entry of each key.

        The columns are named as in a query, such as ``observation[angle]``. Besides them it has
        ``episode``, ``env``, ``step`` and the labels. What is missing is null.

        Args:
            keys: the keys or groups to give, each with its counterpart under ``"next"``. By default
                all but the pictures.
        """
        from recordkit.reading.tables import to_arrow

        return to_arrow(self, keys)

    def to_pandas(self, keys: Iterable[Any] | None = None) -> Any:
        """The table of ``to_arrow`` as a pandas ``DataFrame``."""
        require("pandas", "tables")
        return self.to_arrow(keys).to_pandas()

    @repeated_after_drops
    def _transitions(self, keys: Sequence[Any] | None, is_lazy: bool) -> Transitions:
        from recordkit.reading.transitions import Transitions

        return Transitions(self, keys, is_lazy)

    def storage(self, *, keys: Sequence[Any] | None = None) -> Storage:
        """A read-only TorchRL storage over the files, for a ``ReplayBuffer``. Nothing is copied.

        Its steps are ready for TorchRL's losses and samplers. A step that lacks an observation is
        left out, unless it is terminated and lacks only the next one. Each run of consecutive steps
        has its own ``("collector", "traj_ids")`` and ends done: truncated, if it was not done. Any
        value that is missing is zeros, with a mask under ``("present", *key)``.

        Args:
            keys: the keys or groups to give. By default all. The three done flags come with any
                one of them, and with a next observation.
        """
        from recordkit.reading.buffers import FileStorage

        return FileStorage(self._transitions(keys, is_lazy=True))

    def dataset(
        self,
        length: int = 1,
        *,
        keys: Sequence[Any] | None = None,
        stride: int = 1,
        pad: bool = False,
    ) -> Dataset[dict[str, Any]]:
        """A torch ``Dataset`` of sequences of consecutive steps from the files.

        An item is a nested dict of tensors ``[length, ...]``, with what ``storage`` has.

        Args:
            length: the steps in a sequence. A shorter episode gives none, with a warning.
            keys: the keys or groups to give. By default all that hold numbers.
            stride: the steps from the start of one sequence to that of the next.
            pad: keep shorter episodes, and the last steps that ``stride`` would pass over. Their
                sequences repeat the last step with no reward, and ``("collector", "mask")`` is
                false there, which TorchRL's losses heed.
        """
        from recordkit.reading.dataset import Sequences

        return Sequences(self._transitions(keys, is_lazy=True), length, stride, pad)

    def to_replay_buffer(
        self,
        buffer: ReplayBuffer | None = None,
        *,
        keys: Sequence[Any] | None = None,
        trajectory_key: Any = TRAJECTORY,
    ) -> ReplayBuffer:
        """Copy the steps that ``storage`` has into a TorchRL ``ReplayBuffer``, and return it.

        Args:
            buffer: the buffer to extend. By default a new one on disk.
            keys: the keys or groups to copy. By default all.
            trajectory_key: where each trajectory gets its own number, for ``SliceSampler``.
        """
        from recordkit.reading.buffers import fill_buffer

        return fill_buffer(
            self._transitions(keys, is_lazy=False), buffer, keys is not None, trajectory_key
        )


def sorted_by(episodes: Recording, text: str) -> Recording:
    """By a query that a user has typed, in which a minus before the whole means descending."""
    by, is_descending = parse_order(text)
    return episodes.sort(by, reverse=is_descending)


def are_finished(episodes: Recording) -> Array:
    """Whether each was seen from its reset until it was terminated or truncated."""
    ends, from_reset = (field(episodes._places, name) for name in ("end_code", "from_reset"))
    return np.asarray(np.isin(ends, (fmt.TERMINATED, fmt.TRUNCATED)) & from_reset.astype(bool))


def ran_to_the_end(episodes: Recording) -> Array:
    """Whether each counts in a mean: it is finished, or was cut at a length that none exceeds."""
    lengths, from_reset = (field(episodes._places, name) for name in ("length", "from_reset"))
    is_longest = (lengths == lengths.max(initial=0)) & from_reset.astype(bool)
    return np.asarray(are_finished(episodes) | is_longest)


def sub_envs_of(episodes: Recording) -> list[tuple[Any, int] | None]:
    """Each episode's batch and its index there, or None if its env was no batch."""
    headers = [shard.header for shard in episodes._places.shards]
    pairs = zip(episodes._places.shard.tolist(), episodes.values("env").tolist(), strict=True)
    return [
        (headers[at].get("env_id"), env)
        if math.prod(headers[at].get("batch_size") or ()) > 1
        else None
        for at, env in pairs
    ]


def places_of(episodes: Recording) -> Places:
    """Where the episodes are stored now. It raises if any has been dropped."""
    return followed(episodes._places)


def position_of(episodes: Recording, identifier: str) -> int | None:
    return episodes._places.find(identifier)


def _smallest(values: Array, among: Array, k: int) -> Array:
    if k < len(among):
        among = among[values[among] <= np.partition(values[among], k - 1)[k - 1]]
    return among[np.argsort(values[among], kind="stable")][:k]


def _text_ranks(values: Array) -> Array:
    """What is missing, then numbers with the text that spells one, then other text."""
    items = values.tolist()
    keys = [
        (1, number) if number == number else (0, 0) if item is None else (2, str(item))
        for item, number in zip(items, map(number_in, items), strict=True)
    ]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return np.array([ranks[key] for key in keys], np.int64)


def open_recording(path: str | os.PathLike[str], *, skip_damaged: bool = False) -> Recording:
    """Open a live, finished or crashed recording, as a sequence of episodes. It needs no torch.

    Args:
        path: the recording's folder, such as ``runs/a/episodes/train``.
        skip_damaged: leave out shards that cannot be read, with a warning, instead of raising.
    """
    none = Places([], *np.zeros((2, 0), np.int64))
    recording = Recording(Path(path).expanduser().absolute(), none, skip_damaged=skip_damaged)
    recording._is_selection = recording._may_be_by_outcome = False
    return recording.refresh()
