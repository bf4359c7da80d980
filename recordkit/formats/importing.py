"""Makes a recording of a dataset in another tool's format."""

from __future__ import annotations

import functools
import json
import math
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._base.dtypes import (
    DTYPE_NAMES,
    FLAGS,
    Array,
    Key,
    is_float,
    key_name,
    matches,
    name_of,
)
from recordkit._base.values import is_instance
from recordkit.errors import InputError, warn, whole_number
from recordkit.formats import hdf5, lerobot_in, minari, npz, objects
from recordkit.formats.dataset import Dataset, ReadOptions, Rows, Trajectory
from recordkit.formats.drafts import check_target, drafting
from recordkit.formats.job import Progress, overlap, selected_keys
from recordkit.formats.tensordict import read_tensordict
from recordkit.pictures.encoder import checked_fps
from recordkit.reading.folders import foreign_format
from recordkit.reading.meanings import KeyMeanings, find_group
from recordkit.reading.recording import Recording, open_recording
from recordkit.store import format as fmt
from recordkit.store.compression import Compress, Compression
from recordkit.store.files import Folder
from recordkit.store.labels import checked_labels
from recordkit.store.privacy import cleaned_arguments
from recordkit.store.writer import ShardWriter

_IMPORT_CRF = 18.0  # The pictures have been through one encoder already.
_PIECE_BYTES, _COMMIT_BYTES = 8 << 20, 1 << 20


def open_dataset(source: object, stack: ExitStack, options: ReadOptions) -> Dataset:
    """Open a path or a Python object. The dataset's files stay open until ``stack`` is closed."""
    if is_instance(source, "minari", "MinariDataset"):
        return minari.of_dataset(source)
    if not isinstance(source, str | os.PathLike):
        return objects.read_object(source, options)
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no dataset at {path}.")
    match foreign_format(path):
        case "LeRobot":
            return lerobot_in.read_lerobot(path, stack, options)
        case "Minari":
            return minari.read_minari(path)
        case "HDF5":
            return hdf5.read_hdf5(path, stack, options)
        case "npz":
            return npz.read_npz(path, stack, options)
        case "tensordict":
            return read_tensordict(path, options)
        case "pickle":
            return objects.read_pickle(path, options)
    raise InputError(
        f"Cannot read {path}. Datasets are folders of LeRobot, Minari or a TensorDict, and "
        ".h5, .hdf5, .npz or .pkl files."
    )


def import_dataset(
    source: object,
    output: str | os.PathLike[str],
    *,
    episodes: Iterable[int] | None = None,
    keys: Any = None,
    episode_length: int | None = None,
    fps: float | None = None,
    rename: Mapping[str, str] | None = None,
    compress: Compress = True,
    compress_crf: float | None = None,
    force: bool = False,
    allow_pickle: bool = False,
    progress: Progress | None = None,
) -> Recording:
    """Make a recording at ``output``, in bounded memory, and return it. It appears only when whole.

    Args:
        source: the folder of a LeRobot or Minari dataset or of a TensorDict; an HDF5, npz or .pkl
            file; or a ``MinariDataset``, a TensorDict, a replay buffer, a dict of arrays, or a list
            of trajectories or transitions. Arrays are known by their usual names, such as ``obs``,
            ``actions``, ``rewards``, ``terminals`` and ``timeouts``. Only actions are required.
        output: the folder of the new recording. It must not overlap the source.
        episodes: the positions of the episodes to import, from 0. By default all.
        keys: the keys to keep, as the recording will have them. The others are never read.
        episode_length: the env's time limit, for a dataset that doesn't mark its time-outs. With
            arrays that have an axis of episodes, it is the length of their second axis.
        fps: the steps a second, for a dataset that doesn't say.
        rename: new names for the source's arrays or groups, such as ``{"ctrl": "actions"}``.
        compress: True for zstd on all pictures, a list of keys for zstd, or a dict such as
            ``{"pixels": "video"}``, which is lossy. What the source has as video stays video.
        compress_crf: the quality of that video, from 1 (best) to 51.
        force: replace ``output`` if it exists.
        allow_pickle: needed for .pkl files, because loading one runs code.
        progress: called with the episodes done and their total.
    """
    target, report = Path(output).expanduser().absolute(), progress or (lambda done, total: None)
    limit = None if episode_length is None else whole_number("episode_length", episode_length)
    rate = None if fps is None else checked_fps("fps", fps)
    options = ReadOptions(limit, _checked_names(rename or {}), allow_pickle)
    _refuse_overlap(source, target)
    check_target(target, force)
    with ExitStack() as stack:
        dataset = open_dataset(source, stack, options)
        chosen = _chosen(dataset, episodes)
        first = dataset.trajectory(chosen[0])
        if unmatched := ", ".join(map(repr, options.rename.keys() - options.matched)):
            raise InputError(f"rename names {unmatched}, which this dataset cannot rename.")
        wanted = None if keys is None else selected_keys("keys", keys, first.arrays)
        compression = _compression(_narrowed(first, wanted), compress, compress_crf)
        if dataset.doubt:
            raise InputError(dataset.doubt)
        draft = stack.enter_context(drafting(target, force))
        name = Path(source).name if isinstance(source, str | os.PathLike) else None
        storer = _Storer(draft, compression, {"format": dataset.format, "source": name})
        for done, index in enumerate(chosen):
            report(done, len(chosen))
            trajectory = _narrowed(dataset.trajectory(index), wanted) if done else first
            if rate:
                trajectory.header = trajectory.header | {"fps": rate}
            if limit:
                _end_by_limit(trajectory, index, limit)
            storer.add(index, trajectory)
        storer.close()
        report(len(chosen), len(chosen))
        if storer.left_out:
            warn(f"Left out, as they are no values of steps: {', '.join(storer.left_out)[:500]}.")
    return open_recording(target)


def _checked_names(rename: Mapping[str, str]) -> Mapping[str, str]:
    names = [*rename, *rename.values()] if isinstance(rename, Mapping) else [None]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"Write rename as {{'ctrl': 'actions'}}, with text, got {rename!r}.")
    return dict(rename)


def _narrowed(trajectory: Trajectory, wanted: Sequence[Key] | None) -> Trajectory:
    if wanted is not None:
        inputs, outputs = trajectory.inputs.items(), trajectory.outputs.items()
        trajectory.inputs = {key: rows for key, rows in inputs if matches(key, wanted)}
        trajectory.outputs = {key: rows for key, rows in outputs if matches(("next", *key), wanted)}
        trajectory.videos = [key for key in trajectory.videos if matches(key, wanted)]
    return trajectory


def _end_by_limit(trajectory: Trajectory, index: int, limit: int) -> None:
    """An episode that is over was truncated if it reached the time limit, and else terminated."""
    if trajectory.length > limit:
        raise InputError(
            f"episode_length is {limit:,}, but the dataset says that episode {index} has "
            f"{trajectory.length:,} steps. Drop it, or raise it."
        )
    if trajectory.is_only_done:
        trajectory.is_terminated = trajectory.length < limit
        trajectory.is_truncated = trajectory.length == limit
    elif trajectory.length == limit and not trajectory.is_terminated:
        trajectory.is_truncated = True


def _refuse_overlap(source: Any, target: Path) -> None:
    if is_instance(source, "minari", "MinariDataset"):
        source = source.storage.data_path
    if isinstance(source, str | os.PathLike) and overlap(Path(source).expanduser(), target):
        raise InputError(f"{target} overlaps the source, which an import never changes.")


def _chosen(dataset: Dataset, episodes: Iterable[int] | None) -> list[int]:
    count, chosen = len(dataset.lengths), []
    for index in range(count) if episodes is None else episodes:
        if whole_number("Each of episodes", index, least=0) >= count:
            raise InputError(f"There is no episode {index}: the dataset has {count:,}, from 0.")
        chosen.append(int(index))
    if empty := [index for index in chosen if not dataset.lengths[index]]:
        warn(f"Left out, as they have no steps: the episodes {str(empty)[:200]}.")
    if len(empty) == len(chosen):
        raise InputError("There are no episodes with steps to import.")
    return [index for index in chosen if dataset.lengths[index]]


def _compression(first: Trajectory, compress: Compress, crf: float | None) -> Compression:
    asked = Compression.of(compress).resolved(lambda key: find_group(key, first.arrays))
    selected_keys("compress", list(asked.named), first.arrays)
    videos = tuple(key for key in first.videos if not asked.names(key))
    crf = _IMPORT_CRF if crf is None and first.videos and (videos or asked.video) else crf
    return replace(asked, video=asked.video + videos).with_crf(crf)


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


class _Storer:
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
