"""Writes a dataset's trajectories into a shard, a few steps at a time."""

from __future__ import annotations

import json
import math
import time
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
Values = tuple[dict[Key, Array], dict[Key, Array]]


def _is_storable(rows: Rows) -> bool:
    is_text = rows.dtype.kind in "SU" or "vlen" in (rows.dtype.metadata or ())
    return is_text or name_of(rows.dtype) in DTYPE_NAMES


def _stored(values: Array) -> Array:
    """Little-endian numbers, or JSON for text."""
    if values.dtype.kind not in "SUO":
        return values.astype(values.dtype.newbyteorder("<"), copy=False)

    def text(value: Any) -> Any:
        return value.decode(errors="replace") if isinstance(value, bytes) else value.tolist()

    return np.array([json.dumps(each, default=text).encode() for each in values.tolist()], object)


def _add(found: Values, key: Key, values: Array, count: int) -> None:
    """Of ``count`` rows, ``values`` are the first. Those that are masked are absent."""
    has = np.arange(count) < len(values)
    if np.ma.is_masked(values):
        has[: len(values)] = ~np.ma.getmaskarray(values).reshape(len(values), -1).all(1)
    plain = _stored(np.asarray(np.ma.getdata(values)))
    if len(plain) < count:
        plain = np.concatenate(
            [plain, np.zeros((count - len(plain), *plain.shape[1:]), plain.dtype)]
        )
    found[0][key] = plain
    if not has.all():
        found[1][key] = has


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
        compression, observed = self._compression, first.observation_keys
        for key, rows in (first.inputs | first.outputs).items():
            if not self._steps and (
                refusal := compression.refusal(key, rows.shape[1:], rows.dtype)
            ):
                warn(refusal)
        spaces = {
            kind: {
                key_name(k): {"shape": it.shape[1:]} for k, it in first.inputs.items() if k in keys
            }
            for kind, keys in (("observation", observed), ("action", meanings.actions))
        }
        header = {
            **({} if "specs" in first.header else {"spaces": spaces}),
            "replay": {"imported": True},
            **first.header,
            "keys": meanings.to_header(),
            "imported": self._imported,
            "may_lack_terminal": any(len(it) < first.length for it in first.outputs.values()),
        }

        def compresses(key: Key) -> bool:
            return meanings.is_compressed(key, compression)

        return ShardWriter(Folder(self._folder), header, compresses, video=compression)

    def add(self, index: int, found: Trajectory) -> None:
        for group in (found.inputs, found.outputs):
            for key in [key for key, rows in group.items() if not _is_storable(rows)]:
                found.left_out.append(key_name(key))
                del group[key]
        found.observation_keys = [key for key in found.observation_keys if key in found.inputs]
        self.left_out |= dict.fromkeys(found.left_out)
        meanings = found.meanings()
        if self._writer is None or found.header != self._header:
            self.close()
            self._writer, self._header = self._open(found, meanings), found.header
        writer = self._writer
        number, start = writer.rows["starts"], np.zeros(1, fmt.TABLES["starts"])
        start["number"], start["time"], start["row"] = index, self._time, writer.rows["steps"]
        start["global_step"] = start["env_step"] = self._steps
        start["stride"], start["whole"] = 1, found.from_reset
        self._append("starts", start, _firsts(found))
        sums, total = self._write_steps(found, number, meanings.rewards)
        end = np.zeros(1, fmt.TABLES["ends"])
        end["episode"], end["stop"], end["length"] = number, writer.rows["steps"], found.length
        unterminated = fmt.TRUNCATED if found.is_truncated else fmt.CUT
        end["end"] = fmt.TERMINATED if found.is_terminated else unterminated
        end["total_reward"] = total
        self._append("ends", end, (sums, {}))
        if found.labels:
            writer.label([number], checked_labels(found.labels))
        self._steps += found.length

    def _append(self, table: str, records: Array, found: Values) -> None:
        writer = self._writer
        assert writer is not None
        writer.append(table, records, *found)
        if writer.pending_bytes > _COMMIT_BYTES:
            writer.commit()

    def _write_steps(
        self, found: Trajectory, number: int, reward_keys: list[Key]
    ) -> tuple[Any, float]:
        everything = [*found.inputs.values(), *found.outputs.values()]
        row_bytes = sum(math.prod(rows.shape[1:]) * rows.dtype.itemsize for rows in everything)
        size, total = max(_PIECE_BYTES // (row_bytes + 64), 1), 0.0
        sums: dict[Key, Array] = {}
        # Each observation's latest output, which the next input should equal.
        latest: dict[Key, Array] = {}
        for start in range(0, found.length, size):
            steps = np.arange(start, min(start + size, found.length))
            piece = _piece(found, steps, latest, reward_keys)
            rewards = np.zeros(len(steps))
            for key in (key for key in reward_keys if key in piece[0]):
                values = piece[0][key].astype(np.float64)
                values[~piece[1].get(key, np.ones(len(steps), bool))] = 0
                sums[key] = sums.get(key, 0) + values.sum(0, keepdims=True)
                rewards += values.reshape(len(steps), -1).sum(1)
            records = np.zeros(len(steps), fmt.TABLES["steps"])
            records["episode"], records["step"] = number, steps
            records["total_reward"] = total + rewards.cumsum()
            total = float(records["total_reward"][-1])
            self._append("steps", records, piece)
        return sums, total

    def close(self) -> None:
        if self._writer is not None:
            self._writer.commit(closed=True)
            self._writer.release()


def _firsts(found: Trajectory) -> Values:
    firsts: Values = ({(flag,): np.zeros((1, 1), bool) for flag in FLAGS}, {})
    for key, rows in found.inputs.items():
        if key in found.outputs:
            _add(firsts, key, rows.read(0, 1), 1)
    given = {"seed": found.seed, "options": cleaned_arguments(found.options)}
    if start := {name: value for name, value in given.items() if value is not None}:
        firsts[0][fmt.START] = np.array([json.dumps(start).encode()], object)
    return firsts


def _piece(found: Trajectory, steps: Array, latest: dict[Key, Array], rewards: list[Key]) -> Values:
    start, stop, count = int(steps[0]), int(steps[-1]) + 1, len(steps)
    is_last = (steps == found.length - 1)[:, None]
    flags = [is_last & found.is_terminated, is_last & found.is_truncated]
    flags = [flags[0] | flags[1], *flags]
    piece: Values = ({("next", name): each for name, each in zip(FLAGS, flags, strict=True)}, {})
    for key, rows in found.outputs.items():
        values = rows.read(start, stop)
        if ("next", *key) in rewards:  # A list of them may happen to hold whole numbers only.
            values = values if is_float(values.dtype) else values.astype(np.float64)
            values = values[:, None] if values.ndim == 1 else values
        _add(piece, ("next", *key), values, count)
    for key, rows in found.inputs.items():
        if key not in found.chained:
            _add(piece, key, rows.read(start, stop), count)
        if key not in found.chained and key in found.outputs:
            _drop_repeated(piece, key, latest.get(key), is_first=not start)
            outputs, has = piece[0]["next", *key], piece[1].get(("next", *key), [True])
            latest[key] = outputs[-1:].copy() if has[-1] else outputs[:0]
    return piece


def _drop_repeated(piece: Values, key: Key, earlier: Array | None, is_first: bool) -> None:
    """An observation is stored once, unless it differs from what the step before gave."""
    values, present = piece
    inputs, outputs = values[key], values["next", *key]
    if (inputs.shape, inputs.dtype) != (outputs.shape, outputs.dtype) or inputs.dtype.hasobject:
        return

    def same(first: Array, second: Array) -> Array:
        pair = (np.ascontiguousarray(each).view(np.uint8) for each in (first, second))
        return np.asarray(np.equal(*pair).reshape(len(first), inputs[:1].nbytes).all(1))

    is_known = np.zeros(len(inputs), bool)
    is_known[1:] = same(inputs[1:], outputs[:-1]) & present.get(("next", *key), ~is_known)[:-1]
    is_known[0] = is_first or (
        earlier is not None and len(earlier) and same(inputs[:1], earlier)[0]
    )
    present[key] = present.get(key, True) & ~is_known
    if not present[key].any():
        del values[key], present[key]
