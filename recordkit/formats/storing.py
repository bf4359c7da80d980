"""Writes a dataset's trajectories into a shard, a few steps at a time."""

from __future__ import annotations

import functools
import json
import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import DTYPE_NAMES, FLAGS, Array, Key, is_float, key_name, name_of
from recordkit.errors import warn
from recordkit.formats.dataset import Rows, Trajectory
from recordkit.reading.meanings import KeyMeanings
from recordkit.store import format as fmt
from recordkit.store.compression import Compression
from recordkit.store.files import Folder
from recordkit.store.labels import checked_labels
from recordkit.store.privacy import cleaned_arguments
from recordkit.store.writer import ShardWriter

_PIECE_BYTES, _COMMIT_BYTES = 8 << 20, 1 << 20


def _is_storable(rows: Rows) -> bool:
    is_text = rows.dtype.kind in "SU" or "vlen" in (rows.dtype.metadata or ())
    return is_text or name_of(rows.dtype) in DTYPE_NAMES


def _stored(values: Array) -> Array:
    """Little-endian numbers, or JSON for text."""
    if values.dtype.kind not in "SUO":
        return values.astype(values.dtype.newbyteorder("<"), copy=False)

    def text(value: bytes | Array) -> object:
        return value.decode(errors="replace") if isinstance(value, bytes) else value.tolist()

    return np.array([json.dumps(value, default=text).encode() for value in values.tolist()], object)


@dataclass
class _Columns:
    """Rows to append: each key's ``values``, and where some rows lack the key, its ``present``."""

    values: dict[Key, Array]
    present: dict[Key, Array] = field(default_factory=dict)

    def add(self, key: Key, values: Array, count: int) -> None:
        """Add ``count`` rows. Those that are masked, or beyond ``values``, are absent."""
        present = np.arange(count) < len(values)
        if np.ma.is_masked(values):
            present[: len(values)] = ~np.ma.getmaskarray(values).reshape(len(values), -1).all(1)
        plain = _stored(np.asarray(np.ma.getdata(values)))
        if len(plain) < count:
            padding = np.zeros((count - len(plain), *plain.shape[1:]), plain.dtype)
            plain = np.concatenate([plain, padding])
        self.values[key] = plain
        if not present.all():
            self.present[key] = present

    def append_to(self, writer: ShardWriter, table: str, records: Array) -> None:
        writer.append(table, records, self.values, self.present)
        if writer.pending_bytes > _COMMIT_BYTES:
            writer.commit()


class Storer:
    """Writes trajectories into a new recording, with a new shard wherever their header changes.

    ``left_out`` collects the names of what could not be stored.
    """

    def __init__(self, folder: Path, compression: Compression, imported: dict[str, Any]) -> None:
        self.left_out: dict[str, None] = {}
        self._folder, self._compression, self._imported = folder, compression, imported
        self._writer: ShardWriter | None = None
        self._header: dict[str, Any] | None = None
        self._steps, self._time = 0, time.time()

    def _open(self, first: Trajectory, meanings: KeyMeanings) -> ShardWriter:
        compression, is_first_shard = self._compression, not self._steps
        for key, rows in (first.inputs | first.outputs).items():
            if is_first_shard and (refusal := compression.refusal(key, rows.shape[1:], rows.dtype)):
                warn(refusal)
        shapes = {key: rows.shape[1:] for key, rows in first.inputs.items()}
        groups = {"observation": first.observation_keys, "action": meanings.actions}
        spaces = {
            kind: {key_name(key): {"shape": shape} for key, shape in shapes.items() if key in keys}
            for kind, keys in groups.items()
        }
        header = {
            **({} if "specs" in first.header else {"spaces": spaces}),
            "replay": {"imported": True},
            **first.header,
            "keys": meanings.to_header(),
            "imported": self._imported,
            "may_lack_terminal": any(len(rows) < first.length for rows in first.outputs.values()),
        }
        compresses = functools.partial(meanings.is_compressed, compression=compression)
        return ShardWriter(Folder(self._folder), header, compresses, video=compression)

    def add(self, index: int, trajectory: Trajectory) -> None:
        for group in (trajectory.inputs, trajectory.outputs):
            for key in [key for key, rows in group.items() if not _is_storable(rows)]:
                trajectory.left_out.append(key_name(key))
                del group[key]
        observed = trajectory.observation_keys
        trajectory.observation_keys = [key for key in observed if key in trajectory.inputs]
        self.left_out |= dict.fromkeys(trajectory.left_out)
        meanings = trajectory.meanings()
        if self._writer is None or trajectory.header != self._header:
            self.close()
            self._writer, self._header = self._open(trajectory, meanings), trajectory.header
        writer = self._writer
        number, start = writer.rows["starts"], np.zeros(1, fmt.TABLES["starts"])
        start["number"], start["time"], start["row"] = index, self._time, writer.rows["steps"]
        start["global_step"] = start["env_step"] = self._steps
        start["stride"], start["whole"] = 1, trajectory.from_reset
        _start_columns(trajectory).append_to(writer, "starts", start)
        sums, total = _write_steps(writer, trajectory, number, meanings.rewards)
        end = np.zeros(1, fmt.TABLES["ends"])
        end["episode"], end["stop"] = number, writer.rows["steps"]
        unterminated = fmt.TRUNCATED if trajectory.is_truncated else fmt.CUT
        end["end"] = fmt.TERMINATED if trajectory.is_terminated else unterminated
        end["length"], end["total_reward"] = trajectory.length, total
        _Columns(sums).append_to(writer, "ends", end)
        if trajectory.labels:
            writer.label([number], checked_labels(trajectory.labels))
        self._steps += trajectory.length

    def close(self) -> None:
        if self._writer is not None:
            self._writer.commit(closed=True)
            self._writer.release()


def _write_steps(
    writer: ShardWriter, trajectory: Trajectory, number: int, reward_keys: list[Key]
) -> tuple[dict[Key, Array], float]:
    """Append an episode's steps. Returns the sum of each reward key, and the total of them all."""
    arrays = trajectory.arrays.values()
    row_bytes = sum(math.prod(rows.shape[1:]) * rows.dtype.itemsize for rows in arrays)
    size, total = max(_PIECE_BYTES // (row_bytes + 64), 1), 0.0
    sums: dict[Key, Array] = {}
    # Each observation's latest output, which the next input should equal.
    latest: dict[Key, Array] = {}
    for start in range(0, trajectory.length, size):
        steps = np.arange(start, min(start + size, trajectory.length))
        piece = _step_columns(trajectory, steps, latest, reward_keys)
        rewards = np.zeros(len(steps))
        for key in filter(piece.values.__contains__, reward_keys):
            values = piece.values[key].astype(np.float64)
            values[~piece.present.get(key, np.ones(len(steps), bool))] = 0
            sums[key] = sums.get(key, 0) + values.sum(0, keepdims=True)
            rewards += values.reshape(len(steps), -1).sum(1)
        records = np.zeros(len(steps), fmt.TABLES["steps"])
        records["episode"], records["step"] = number, steps
        records["total_reward"] = total + rewards.cumsum()
        total = float(records["total_reward"][-1])
        piece.append_to(writer, "steps", records)
    return sums, total


def _start_columns(trajectory: Trajectory) -> _Columns:
    columns = _Columns({(flag,): np.zeros((1, 1), bool) for flag in FLAGS})
    for key, rows in trajectory.inputs.items():
        if key in trajectory.outputs:
            columns.add(key, rows.read(0, 1), 1)
    reset = {"seed": trajectory.seed, "options": cleaned_arguments(trajectory.options)}
    if start := {name: value for name, value in reset.items() if value is not None}:
        columns.values[fmt.START] = np.array([json.dumps(start).encode()], object)
    return columns


def _step_columns(
    trajectory: Trajectory, steps: Array, latest: dict[Key, Array], rewards: list[Key]
) -> _Columns:
    start, stop, count = int(steps[0]), int(steps[-1]) + 1, len(steps)
    is_last = (steps == trajectory.length - 1)[:, None]
    terminated, truncated = is_last & trajectory.is_terminated, is_last & trajectory.is_truncated
    flags = {"done": terminated | truncated, "terminated": terminated, "truncated": truncated}
    piece = _Columns({("next", name): values for name, values in flags.items()})
    for key, rows in trajectory.outputs.items():
        values = rows.read(start, stop)
        if ("next", *key) in rewards:  # A list of rewards may happen to hold whole numbers only.
            values = values if is_float(values.dtype) else values.astype(np.float64)
            values = values[:, None] if values.ndim == 1 else values
        piece.add(("next", *key), values, count)
    for key, rows in trajectory.inputs.items():
        if key in trajectory.chained:
            continue
        piece.add(key, rows.read(start, stop), count)
        if key in trajectory.outputs:
            _drop_repeated(piece, key, latest.get(key), is_first=not start)
            outputs, present = piece.values["next", *key], piece.present.get(("next", *key), [True])
            latest[key] = outputs[-1:].copy() if present[-1] else outputs[:0]
    return piece


def _drop_repeated(piece: _Columns, key: Key, earlier: Array | None, is_first: bool) -> None:
    """Drop the inputs that equal the output of the step before, so each is stored only once."""
    values, present = piece.values, piece.present
    inputs, outputs = values[key], values["next", *key]
    if (inputs.shape, inputs.dtype) != (outputs.shape, outputs.dtype) or inputs.dtype.hasobject:
        return

    def same(first: Array, second: Array) -> Array:
        pair = (np.ascontiguousarray(rows).view(np.uint8) for rows in (first, second))
        return np.asarray(np.equal(*pair).reshape(len(first), inputs[:1].nbytes).all(1))

    is_known = np.zeros(len(inputs), bool)
    is_known[1:] = same(inputs[1:], outputs[:-1]) & present.get(("next", *key), ~is_known)[:-1]
    is_known[0] = is_first or (
        earlier is not None and len(earlier) and same(inputs[:1], earlier)[0]
    )
    present[key] = present.get(key, True) & ~is_known
    if not present[key].any():
        del values[key], present[key]
