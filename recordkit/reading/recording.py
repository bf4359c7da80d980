"""A recording: the episodes of all the shards in a folder."""

from __future__ import annotations

import copy
import functools
import html
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np

from recordkit._base.dtypes import TRAJECTORY, Array, Key, KeySpelling, ranked
from recordkit.errors import InputError, one_of, require, warn, whole_number
from recordkit.reading import query
from recordkit.reading.blocks import Block, block_steps, joined_schema, known_key
from recordkit.reading.episode import Episode
from recordkit.reading.facts import are_finished, places_of
from recordkit.reading.meanings import listed_keys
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

_NOTEBOOK_ROWS = 20


class Summary(dict[str, Array]):
    """A table of episodes: a dict with an array for each column, and an entry for each episode."""

    def to_pandas(self) -> Any:
        """The table as a pandas ``DataFrame``."""
        return require("pandas", "tables").DataFrame(dict(self))


class Recording(Sequence[Episode]):
    """A sequence of episodes, as ``open_recording`` returns it.

    Slicing, filtering and sorting give a *selection*, which is another ``Recording``. A recording
    shows what was committed when it was opened or last refreshed. ``problems`` lists any damage
    that was worked around.
    """

    def __init__(self, path: Path, places: Places, *, skip_damaged: bool = False) -> None:
        self.path = path
        self.problems: list[str] = []
        self._skips_damaged = skip_damaged
        self._is_selection = True
        # Whether the episodes may have been chosen by how they went, which biases a comparison.
        self._may_be_by_outcome = True
        self._places = places
        self._step_index: StepIndex | None = None

    @classmethod
    def join(cls, parts: Episode | Iterable[Episode | Recording]) -> Recording:
        """Join episodes and selections into one selection, in the order given.

        ``parts`` may come from different recordings. A single episode or selection is accepted too.
        """
        shards: dict[Hashable, tuple[int, Shard]] = {}

        def number_of(shard: Shard) -> int:
            number, known = shards.get(shard.identity, (len(shards), shard))
            is_newer = shard.count["steps"] > known.count["steps"]
            shards[shard.identity] = number, shard if is_newer else known
            return number

        numbers: list[Array | list[int]] = [np.zeros(0, np.int64)]
        rows = list(numbers)
        for part in [parts] if isinstance(parts, Episode | Recording) else parts:
            if isinstance(part, Episode):
                numbers.append([number_of(part._shard)])
                rows.append([part._index])
            elif isinstance(part, Recording):
                renumbered = np.array([*map(number_of, part._places.shards)], np.int64)
                numbers.append(renumbered[part._places.shard])
                rows.append(part._places.row)
            else:
                raise InputError(f"Expected episodes, but got a {type(part).__name__}.")
        listed = [shard for _, shard in shards.values()]
        path = listed[0].path.parent if listed else Path()
        return cls(path, Places(listed, np.concatenate(numbers), np.concatenate(rows)))

    def refresh(self) -> Self:
        """Catch up with the writers, in place, and return this recording.

        Dropped episodes are removed. New ones are added at the end, unless this is a selection.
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
        """A notebook shows the first episodes as a table."""
        shown = self[:_NOTEBOOK_ROWS]
        columns = {name: shown.values(name) for name in ("id", "return", "length", "end", "step")}
        if "success" in (summary := shown.summary()):
            columns["success"] = np.array([*map({0: "no", 1: "yes"}.get, summary["success"])])
        columns["seed"] = np.array([episode.seed for episode in shown], object)
        columns |= {f"label.{name}": column for name, column in shown.labels.items()}
        rows = [[f"<th>{html.escape(name)}</th>" for name in columns]]
        cells = (map(_cell, column.tolist()) for column in columns.values())
        rows += map(list, zip(*cells, strict=True))
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
        more = f", of which these are the first {len(shown)}" if len(self) > len(shown) else ""
        return f"<table>{body}</table><p>{len(self):,} episodes{more}</p>"

    @property
    def folders(self) -> list[Path]:
        """The folders that the episodes are stored in: just one, unless several were joined."""
        shards = (self._places.shards[number] for number in np.unique(self._places.shard).tolist())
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
        """Whether the recording has an episode, which may be given by its id."""
        places = self._places
        if not isinstance(episode, Episode):
            return isinstance(episode, str) and places.find(episode) is not None
        identity = episode._shard.identity
        is_its_shard = np.array([shard.identity == identity for shard in places.shards], bool)
        return bool((is_its_shard[places.shard] & (places.row == episode._index)).any())

    # Finding episodes.

    @repeated_after_drops
    def where(self, condition: str) -> Self:
        """Select the episodes for which the query ``condition`` holds.

        An example is ``"max(next/observation[2]) > 0.2 and end = terminated"``. A key has a value
        at each step, so it goes inside ``min``, ``max``, ``mean``, ``std``, ``sum``,
        ``discounted``, ``any``, ``all``, ``nonfinite``, ``first``, ``last`` or ``first_step``.
        Fields such as ``length``, and labels, stand by themselves.
        """
        places = followed_if_spared(self._places)
        selection = self[query.matching(places, condition)]
        by_outcome = self._may_be_by_outcome or query.may_read_outcome(places, condition)
        selection._may_be_by_outcome = by_outcome
        return selection

    @repeated_after_drops
    def values(self, expression: str) -> Array:
        """The value of the query ``expression``, such as ``"max(action)"``, for each episode.

        A missing value is NaN. In an array of text, or of whole numbers beyond 2**53, it is None.
        """
        return query.evaluate(followed_if_spared(self._places), expression)

    @repeated_after_drops
    def summary(self, *columns: str, **named: str) -> Summary:
        """A table with a row for each episode: its fields, ``success`` if known, and queries.

        Args:
            *columns: queries, each of which adds a column that is named by its own text.
            **named: more queries, each of which adds a column that is named by its keyword.
        """
        table = Summary({name: field(self._places, name) for name in FIELDS})
        if (successes := query.successes(followed_if_spared(self._places))) is not None:
            table["success"] = successes
        for name, expression in (dict(zip(columns, columns, strict=True)) | named).items():
            table[name] = self.values(expression)
        return table

    def filter(self, test: Callable[[Episode], object] | None = None, /, **equal: object) -> Self:
        """Select the episodes that pass ``test`` and have these fields, such as ``env=3``."""
        mask = np.ones(len(self), bool)
        for name, value in equal.items():
            one_of("The field", name, FIELDS)
            if name == "end":
                one_of("end", value, fmt.ENDINGS)
            mask &= field(self._places, name) == value
        kept = self[mask]
        return kept if test is None else kept[np.array([bool(test(e)) for e in kept], bool)]

    def sort(
        self, by: str | Callable[[Episode], object] = "total_reward", *, reverse: bool = False
    ) -> Self:
        """Return the episodes in ascending order, or with ``reverse`` in descending order.

        ``by`` is a query, or a function of an episode. Ties keep their order. NaN and missing
        values count as the lowest.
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
        """The episode with the highest return, or with ``k`` a selection of the ``k`` best.

        Unfinished episodes come last, as in ``worst``.
        """
        return self._lowest(-ranked(field(self._places, "total_reward")), k)

    @overload
    def worst(self) -> Episode: ...

    @overload
    def worst(self, k: int) -> Self: ...

    def worst(self, k: int | None = None) -> Episode | Self:
        """The episode with the lowest return, or with ``k`` a selection of the ``k`` worst.

        An episode whose start or end was not recorded has only part of its return, so it comes
        last. That does not apply if no other episode is longer, or if none is finished.
        """
        return self._lowest(ranked(field(self._places, "total_reward")), k)

    def _lowest(self, values: Array, k: int | None) -> Episode | Self:
        if k is None and not len(self):
            raise InputError(f"There are no episodes to choose from in {self.path}.")
        count = 1 if k is None else whole_number("k", k)
        lengths, is_finished = field(self._places, "length"), are_finished(self)
        is_fair = is_finished | (lengths == lengths.max(initial=0)) | (not is_finished.any())
        order = [_smallest(values, mask.nonzero()[0], count) for mask in (is_fair, ~is_fair)]
        lowest = self[np.concatenate(order)[:count]]
        return lowest[0] if k is None else lowest

    @repeated_after_drops
    def explain(self, condition: str, count: int = 3) -> list[Reason]:
        """Find short queries that set apart the episodes which meet ``condition``, best first.

        Half of the finished episodes are searched, by their first and last steps, their extremes
        and their labels. A reason is returned only if it also holds on the other half, so the list
        may be empty. It has up to ``count`` reasons, and perhaps one more that is only about how
        the episodes began.
        """
        from recordkit.analysis.reasons import explain

        return explain(self, condition, count)

    @repeated_after_drops
    def rate(self, condition: str, points: int = 20) -> Rate:
        """The share of finished episodes that meet ``condition``, over the training steps.

        The result is a pair of arrays ``(steps, share)`` with up to ``points`` entries, each of
        which covers about equally many episodes. Its ``low`` and ``high`` give the 95% intervals.
        """
        from recordkit.analysis.reasons import rate

        return rate(self, condition, points)

    @property
    @repeated_after_drops
    def labels(self) -> dict[str, Array]:
        """For each label in use, an array of its value in each episode, or None where unset."""
        places = followed_if_spared(self._places)
        columns = {name: label_column(places, name) for name in label_names(places.shards)}
        return {name: cells for name, cells in columns.items() if any(c is not None for c in cells)}

    @repeated_after_drops
    def label(self, /, **labels: Label | None) -> None:
        """Set ``labels`` on all the episodes, to text, a number or a bool. None removes one."""
        checked = checked_labels(labels)
        for shard, _, rows in places_of(self).by_shard():
            shard.labels.add(rows.tolist(), checked)

    # All their steps.

    @property
    @repeated_after_drops
    def _steps(self) -> StepIndex:
        """The index of all steps. It is rebuilt if ``prune`` or a budget has moved any."""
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
        self, keys: Iterable[KeySpelling] | None = None, steps: int | None = None
    ) -> Iterator[Block]:
        """Yield all stored steps in order, a ``Block`` at a time, to read in bounded memory.

        Args:
            keys: the keys that will be read, which decide how many steps fit in a block. By default
                all.
            steps: the number of steps in a block, in place of that choice.
        """
        index, schema = self._steps, self.schema
        listed = schema if keys is None else listed_keys(keys, schema)
        wanted = [known_key(key, schema) for key in listed]
        fitting = block_steps(index.places, schema, wanted)
        size = fitting if steps is None else whole_number("steps", steps)
        snapshot = copy.copy(self)  # A later refresh must not change the episodes being read.
        return (Block(index, schema, at, lambda: snapshot._steps) for at in index.slices(size))

    @repeated_after_drops
    def to_arrow(self, keys: Iterable[KeySpelling] | None = None) -> Any:
        """An Arrow ``Table`` with a row for each step, and a column for each entry of each key.

        The columns are named as in a query, such as ``observation[angle]``. The table also has the
        columns ``episode``, ``env`` and ``step``, and one for each label. Missing values are null.

        Args:
            keys: the keys or groups to give, each with its counterpart under ``"next"``. By default
                all but the pictures.
        """
        from recordkit.reading.tables import to_arrow

        return to_arrow(self, keys)

    def to_pandas(self, keys: Iterable[KeySpelling] | None = None) -> Any:
        """The table of ``to_arrow`` as a pandas ``DataFrame``."""
        require("pandas", "tables")
        return self.to_arrow(keys).to_pandas()

    @repeated_after_drops
    def _transitions(self, keys: Sequence[KeySpelling] | None, is_lazy: bool) -> Transitions:
        from recordkit.reading.transitions import Transitions

        return Transitions(self, keys, is_lazy)

    def storage(self, *, keys: Sequence[KeySpelling] | None = None) -> Storage:
        """A read-only TorchRL storage over the files, for a ``ReplayBuffer``. Nothing is copied.

        The steps are ready for TorchRL's losses and samplers. A step that lacks an observation is
        left out, unless it is terminated and lacks only its next observation. Each run of
        consecutive steps is a trajectory with its own ``("collector", "traj_ids")``. Its last step
        is always done, and is marked truncated if it was not done when recorded. Any other missing
        value is zeros, with a mask under ``("present", *key)``.

        Args:
            keys: the keys or groups to give. By default all. Asking for one done flag, or for a
                next observation, gives all three done flags.
        """
        from recordkit.reading.buffers import FileStorage

        return FileStorage(self._transitions(keys, is_lazy=True))

    def dataset(
        self,
        length: int = 1,
        *,
        keys: Sequence[KeySpelling] | None = None,
        stride: int = 1,
        pad: bool = False,
    ) -> Dataset[dict[str, Any]]:
        """A torch ``Dataset`` of sequences of consecutive steps, read from the files.

        An item is a nested dict of tensors ``[length, ...]``, with the data that ``storage`` has.

        Args:
            length: the steps in a sequence. A shorter episode is left out, with a warning.
            keys: the keys or groups to give. By default all that hold numbers.
            stride: the steps from the start of one sequence to the start of the next.
            pad: keep shorter episodes, and the last steps that ``stride`` would skip. The padding
                repeats the last step with no reward. ``("collector", "mask")`` is false there, and
                for a single reward ``"priority_weight"`` is 0, so TorchRL's losses ignore it.
        """
        from recordkit.reading.transitions import Sequences

        return Sequences(self._transitions(keys, is_lazy=True), length, stride, pad)

    def to_replay_buffer(
        self,
        buffer: ReplayBuffer | None = None,
        *,
        keys: Sequence[KeySpelling] | None = None,
        trajectory_key: KeySpelling = TRAJECTORY,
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
    """Sort by a query that a user has typed. A minus before the whole query means descending."""
    by, is_descending = parse_order(text)
    return episodes.sort(by, reverse=is_descending)


def _cell(value: object) -> str:
    if isinstance(value, float):
        value = int(value) if value % 1 == 0 else f"{value:.6g}"
    return f"<td>{html.escape('' if value is None else str(value))}</td>"


def _smallest(values: Array, among: Array, k: int) -> Array:
    """The ``k`` positions out of ``among`` that have the smallest values, in stable order."""
    if k < len(among):
        among = among[values[among] <= np.partition(values[among], k - 1)[k - 1]]
    return among[np.argsort(values[among], kind="stable")][:k]


def _text_ranks(values: Array) -> Array:
    """Rank mixed values: missing ones, then numbers and text that spells one, then other text."""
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
    no_episodes = Places([], *np.zeros((2, 0), np.int64))
    recording = Recording(
        Path(path).expanduser().absolute(), no_episodes, skip_damaged=skip_damaged
    )
    recording._is_selection = recording._may_be_by_outcome = False
    return recording.refresh()
