"""One episode of a recording."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from recordkit._util.dtypes import FLAGS, Array, Key, as_key, key_name, spelled
from recordkit.store import format as fmt
from recordkit.store.shard import Rows, Shard, as_index, as_range

_PIECE_BYTES = 16 << 20


class Episode:
    """The stored steps of one episode, with the keys that ``env.rollout()`` would have.

    ``episode["next", "observation"]`` is a read-only view of the file. ``episode["observation"]``
    is put together from the first observation and the next ones, so it is a copy. A key that only
    some steps have comes as a masked array.
    """

    def __init__(self, shard: Shard, index: int) -> None:
        self._shard = shard
        self._index = index

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._shard, self._index)

    @property
    def id(self) -> str:
        """Unique across processes and reruns."""
        return f"{self._shard.path.stem}-{self._index}"

    @property
    def length(self) -> int:
        """The steps that the episode had, whether or not all are stored."""
        return int(self._shard.outcomes["length"][self._index])

    @property
    def total_reward(self) -> float:
        """The sum of all rewards, over all agents."""
        return float(self._shard.outcomes["total_reward"][self._index])

    @property
    def end(self) -> str:
        """``"terminated"``, ``"truncated"``, ``"cut"`` by a reset or close, or ``"open"``."""
        return fmt.ENDINGS[int(self._shard.outcomes["end"][self._index])]

    @property
    def env(self) -> int:
        """The index of its sub-env."""
        return int(self._start["env"])

    @property
    def number(self) -> int:
        """How many episodes its sub-env had before it, in that run."""
        return int(self._start["number"])

    @property
    def start_time(self) -> float:
        """When its first step was taken, in seconds since the Unix epoch."""
        return float(self._start["time"])

    @property
    def global_step(self) -> int:
        return int(self._start["global_step"])

    @property
    def from_reset(self) -> bool:
        """False if recording began in mid-episode, so that length and return count from there."""
        return bool(self._start["whole"])

    @property
    def provenance(self) -> dict[str, Any]:
        """The env's name and specs, library versions, the worker, and the user's ``metadata``."""
        return self._shard.header

    @property
    def worker(self) -> str:
        return str(self.provenance.get("worker", ""))

    @property
    def steps(self) -> Array:
        """The number of each stored step within the episode, from 0."""
        return self._shard.table("steps")["step"][as_index(self._rows)].astype(np.int64)

    @property
    def thinned(self) -> bool:
        """Whether some steps are not stored, because of ``skip`` or ``lookback``."""
        return len(self._rows) < self.length

    @property
    def reason(self) -> str | None:
        """Why a flight recorder saved it."""
        reason = self._at_end().get(fmt.REASON)
        return None if reason is None else str(reason)

    @property
    def returns(self) -> dict[str | Key, Array]:
        """The sum of each reward key, with its own shape: one entry per agent, if it has agents."""
        sums = {key: value for key, value in self._at_end().items() if key[0] == "next"}
        if self.end == "open":
            rewards = {key: np.ma.filled(self[key], 0) for key in self._keys_of("rewards")}
            sums = {key: value.astype(np.float64).sum(0) for key, value in rewards.items()}
        # An agent that took no part has no return, though others of the recording may have.
        is_judged = not self.thinned and len(sums) > 1
        absent = {key for key in sums if is_judged and ("steps", key) in self._shard.columns}
        absent -= set(self._keys) if absent else set()
        return {spelled(key[1:]): value for key, value in sums.items() if key not in absent}

    @property
    def _start(self) -> Any:
        return self._shard.table("starts")[self._index]

    @functools.cached_property
    def _rows(self) -> Rows:
        return self._shard.rows_of(self._index)

    def _row_of(self, table: str, row: int) -> dict[Key, Any]:
        rows, shard = range(row, row + 1), self._shard
        return {
            key: shard.read(column, rows)[0]
            for (name, key), column in shard.columns.items()
            if name == table and row >= 0 and shard.present(column, rows)[0]
        }

    def _at_end(self) -> dict[Key, Any]:
        return self._row_of("ends", int(self._shard.end_rows[self._index]))

    @functools.cached_property
    def _keys(self) -> list[Key]:
        keys = dict.fromkeys(key for table, key in self._shard.columns if table != "ends")
        return [key for key in keys if self.present(key).any() or self._lacks_terminal(key)]

    def _is_observed_output(self, key: Key) -> bool:
        """Whether a step gives it and a reset does too, as is so for an observation."""
        columns = self._shard.columns
        is_pair = ("steps", key) in columns and ("starts", key[1:]) in columns
        is_output = key[0] == "next" and key[-1] not in FLAGS
        return is_pair and is_output and columns["steps", key].encoding != "json"

    def _lacks_terminal(self, key: Key) -> bool:
        """Whether it is an observation that is missing at the episode's end, and only there."""
        if not (self._is_observed_output(key) and len(self._rows)):
            return False
        present = self.present(key)
        is_end = self.end in ("terminated", "truncated") and self.steps[-1] == self.length - 1
        had_it = present[:-1].all() and self.present(key[1:])[-1]
        return bool(is_end and had_it and not present[-1])

    def _is_whole(self, key: Key) -> bool:
        """Whether every step has the key, a terminal observation aside."""
        return bool(self.present(key).all()) or self._lacks_terminal(key)

    @property
    def _marked_keys(self) -> list[Key]:
        """Those that get a mask in a tensordict: the same in all episodes, if the header allows."""
        may_lack = self.provenance.get("may_lack_terminal")
        outputs = filter(self._is_observed_output, self._keys)
        return [key for key in outputs if may_lack or self._lacks_terminal(key)]

    def _keys_of(self, role: str) -> list[Key]:
        """Its ``"rewards"`` or ``"actions"``: as the header says, or in older files by name."""
        said = self.provenance.get("keys")
        listed = said.get(role) if isinstance(said, dict) else None
        if role == "rewards":  # An agent may have joined after the header was written.
            guessed = [key for key in self._keys if key[0] == "next" and key[-1] == "reward"]
        elif named := self.provenance.get("specs", {}).get("action"):
            guessed = [key for key in self._keys if key_name(key) in named]
        else:
            guessed = [k for k in self._keys if k[0] != "next" and "action" in (k[0], k[-1])]
        listed = listed if isinstance(listed, list) else []
        return [key for key in self._keys if key in guessed or list(key) in listed]

    def keys(self) -> list[str | Key]:
        return [spelled(key) for key in self._keys]

    def __contains__(self, key: Any) -> bool:
        return as_key(key) in self._keys

    def present(self, key: Any) -> Array:
        """For each stored step, whether it has the key."""
        found = np.zeros(len(self._rows), bool)
        for _, positions, _ in self._sources(as_key(key), np.arange(len(found))):
            found[positions] = True
        return found

    def __getitem__(self, key: Any) -> Array:
        return self._read(as_key(key), slice(None))

    def read(self, key: Any, index: int | slice) -> Any:
        """``episode[key][index]``, without reading or decompressing the other steps."""
        if isinstance(index, slice):
            return self._read(as_key(key), index)
        position = range(len(self._rows))[index]
        return self._read(as_key(key), slice(position, position + 1))[0]

    def _sources(self, key: Key, wanted: Array) -> list[tuple[fmt.Column, Array, Array]]:
        """Where a key's values are: each a column, positions in ``wanted``, and rows."""
        shard, sources = self._shard, []
        rows = self._row_numbers
        missing = np.ones(len(wanted), bool)

        def draw_on(table: str, stored: Key, usable: Array, from_rows: Array) -> None:
            column = shard.columns.get((table, stored))
            positions = (missing & usable).nonzero()[0]
            if column is not None and len(positions):
                positions = positions[shard.present(column, from_rows[positions])]
                missing[positions] = False
                if len(positions):
                    sources.append((column, positions, from_rows[positions]))

        draw_on("steps", key, missing, rows[wanted])
        if ("starts", key) in shard.columns and missing.any():
            numbers = shard.table("steps")["step"]
            steps, before = (numbers[rows[at]].astype(np.int64) for at in (wanted, wanted - 1))
            draw_on("starts", key, steps == 0, np.full(len(wanted), self._index))
            draw_on("steps", ("next", *key), before + 1 == steps, rows[wanted - 1])
        return sources

    @functools.cached_property
    def _row_numbers(self) -> Array:
        rows = self._rows
        return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def _read(self, key: Key, index: slice, *, writable: bool = False) -> Array:
        span = range(len(self._rows))[index]
        if span.step < 0:
            return self._read(key, slice(None))[index]
        wanted = np.arange(span.start, span.stop, span.step)
        columns = [self._shard.columns.get((table, key)) for table in ("steps", "starts")]
        sources = self._sources(key, wanted)
        if not sources and key not in self._keys:
            present = ", ".join(map(key_name, self._keys))
            raise KeyError(f"This episode has no {key_name(key)!r}. Its keys are: {present}.")
        if len(sources) == 1 and len(sources[0][1]) == len(wanted):
            return self._shard.read(sources[0][0], as_range(sources[0][2]), writable=writable)
        model = next(column for column in columns if column is not None)
        dtype, output = model.numpy_dtype, self._shard.columns.get(("steps", ("next", *key)))
        is_derived = columns[0] is None and output is not None and output.shape == model.shape
        if is_derived and output is not None and output.dtype != model.dtype:
            kinds = {dtype.kind, output.numpy_dtype.kind}  # A reset may give another dtype.
            dtype = np.result_type(dtype, output.numpy_dtype) if kinds <= set("biuf") else dtype
        values = np.zeros((len(wanted), *model.shape), dtype)
        absent = np.ones(len(wanted), bool)
        for column, positions, rows in sources:
            is_alike = column.dtype == model.dtype or (is_derived and column.numpy_dtype <= dtype)
            if column.shape != model.shape or not is_alike:
                continue  # What the env returned is not what the next step was given.
            values[positions] = self._shard.read(column, as_range(rows))
            absent[positions] = False
        if not absent.any():
            return values
        mask = np.broadcast_to(absent.reshape(-1, *[1] * len(model.shape)), values.shape)
        return np.ma.MaskedArray(values, mask)

    def _pieces(self) -> list[slice]:
        """The stored steps, in slices that are small enough to hold in memory."""
        step_bytes = sum(column.value_bytes for column in self._shard.columns.values())
        size = max(_PIECE_BYTES // (step_bytes + 1), 1)
        return [slice(start, start + size) for start in range(0, len(self._rows), size)]

    def tensordict(self) -> Any:
        """What ``env.rollout()`` returned for this episode. Writing to it leaves the file alone.

        A missing terminal observation is NaN (0 for integers), and ``("present", *key)`` false.
        """
        from recordkit.reading.tensordicts import to_tensordict

        return to_tensordict(self, slice(None), marked=self._marked_keys)

    def __repr__(self) -> str:
        return (
            f"Episode(id={self.id!r}, env={self.env}, length={self.length}, "
            f"total_reward={self.total_reward:.6g}, end={self.end!r})"
        )
