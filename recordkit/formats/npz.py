"""Writes .npz files, with an array a key and episodes end to end. Reads those and others'."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import DTypeLike

from recordkit._base.dtypes import Array, Key, distinct, key_name, standard
from recordkit.errors import FormatError, InputError
from recordkit.formats import layouts, notes
from recordkit.formats.dataset import Dataset, ReadOptions, Rows, Trajectory, as_format_error
from recordkit.formats.job import Job, own_name
from recordkit.store.labels import Label

# Parts of a name that would take an unpacked member out of its folder.
_UNSAFE_PARTS = {"": "%", ".": "%2E", "..": "%2E%2E"}
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError)
_COUNTERS = {("episode",), ("step",)}


def _member(key: Key) -> str:
    parts = key_name(key).replace("\\", "%5C").replace("\0", "%00").split("/")
    return "/".join(_UNSAFE_PARTS.get(part, part) for part in parts)


def write_npz(job: Job) -> None:
    episodes, keys, taken = job.episodes, job.numeric_keys(), set[str]()
    job.require_one_form(keys)
    names = {key: distinct(_member(key), taken) for key in sorted(keys, key=len)}
    total, partial = int(episodes.stored_steps.sum()), set()

    def values_of(key: Key) -> Iterator[Array]:
        for block in episodes.blocks([key]):
            if np.ma.isMaskedArray(values := block[key]):
                partial.add(key)
            yield np.ma.filled(values, 0)

    with zipfile.ZipFile(job.draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, dtype: DTypeLike, shape: tuple[int, ...], rows: Iterable[Array]) -> None:
            dtype = standard(np.dtype(dtype))
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_2_0(file, header)
                for piece in rows:
                    file.write(piece.astype(dtype, copy=False).tobytes())

        counters = [own_name(name, taken) for name in ("episode", "step")]
        add(counters[0], "i8", (total,), (block.episode for block in episodes.blocks(())))
        add(counters[1], "i8", (total,), (block.steps for block in episodes.blocks(())))
        for done, key in enumerate(keys):
            job.report(len(episodes) * done // len(keys))
            add(names[key], job.schema[key].dtype, (total, *job.schema[key].shape), values_of(key))
            if key in partial:
                masks = (block.present(key) for block in episodes.blocks(()))
                add(own_name(f"present/{names[key]}", taken), bool, (total,), masks)
        places: dict[str, list[Key]] = {names[key]: [key] for key in keys}
        places |= {name: [] for name in counters}
        described, lengths = notes.describe_all(job, places), episodes.stored_steps
        thinned = (lengths < episodes.values("length")).tolist()
        for at, (entry, length) in enumerate(zip(described, lengths.tolist(), strict=True)):
            entry.update(length=length, thinned=thinned[at], ids=counters[0], id=at)
        labels = job.all_labels()
        texts = {"labels": json.dumps(labels)} if labels else {}
        for name, text in (texts | {notes.NAME: notes.as_list(described)}).items():
            array = np.array(text.encode())
            add(own_name(name, taken), array.dtype, (), [array])


class _Member(Rows):
    """An array in an .npz file. Reading on from the last row read doesn't unpack it anew."""

    def __init__(self, archive: zipfile.ZipFile, name: str, stack: ExitStack) -> None:
        self._archive, self._name, self._stack = archive, name, stack
        self._problem = f"{name} in {archive.filename} is damaged"
        with as_format_error(self._problem, *_DAMAGE), archive.open(name) as file:
            npy = np.lib.format
            is_first_version = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read(file)
            self._start = file.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        whole = self._start + math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and whole != archive.getinfo(name).file_size:
            raise FormatError(f"{name} in {archive.filename} is not of the size that it says.")
        self._file: IO[bytes] | None = None
        self._whole: Array | None = None
        # The index of the first row that was read last, and the bytes from that row on.
        self._buffer: tuple[int, bytes] = (0, b"")

    def whole(self) -> Array:
        if self._whole is None:
            with as_format_error(self._problem, *_DAMAGE), self._archive.open(self._name) as file:
                self._whole = np.lib.format.read_array(file)
        return self._whole

    def read(self, start: int, stop: int) -> Array:
        if self.dtype.hasobject:
            raise InputError(f"{self._name} holds Python objects. Save it as a numeric array.")
        if self._is_fortran:
            return self.whole()[start:stop]
        count, size = max(min(stop, len(self)) - start, 0), self._row_bytes
        first, buffered = self._buffer
        # An observation's rows are read twice, a row apart, and going back means starting over.
        kept = buffered[(start - first) * size :] if start >= first else b""
        with as_format_error(self._problem, *_DAMAGE):
            self._file = self._file or self._stack.enter_context(self._archive.open(self._name))
            if (lacking := count * size - len(kept)) > 0:
                self._file.seek(self._start + start * size + len(kept))
                kept += self._file.read(lacking)
                self._buffer = (start, kept)
        return np.frombuffer(kept[: count * size], self.dtype).reshape(count, *self.shape[1:])


def read_npz(path: Path, stack: ExitStack, options: ReadOptions) -> Dataset:
    with as_format_error(f"{path} is not an .npz file, or is cut short", zipfile.BadZipFile):
        archive = stack.enter_context(zipfile.ZipFile(path))
    names = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = {tuple(name[:-4].split("/")): _Member(archive, name, stack) for name in names}
    if {("indices",), ("acts",), ("obs",)} <= arrays.keys():
        return _read_imitation(path, arrays)
    own_notes, labels = (_pop_text(arrays, name) for name in (notes.NAME, "labels"))
    with as_format_error(f"The labels in {path} are damaged", ValueError):
        listed = json.loads(labels or "[]")
    dataset = notes.listed_dataset("npz", own_notes, options.with_names(arrays), str(path))
    if dataset is None:
        return _without_notes(path, arrays, options, listed)
    return dataset.with_labels(listed, f"The entry 'labels' of {path}")


def _pop_text(arrays: dict[Key, _Member], name: str) -> bytes | None:
    """Take out one of an export's texts. Its name begins with underscores if a key had the name."""
    for key, member in arrays.items():
        if key_name(key).lstrip("_") == name and not member.shape and member.dtype.kind == "S":
            return bytes(arrays.pop(key).whole().item())
    return None


def _without_notes(
    path: Path, arrays: dict[Key, _Member], options: ReadOptions, labels: list[dict[str, Label]]
) -> Dataset:
    """Read another program's file, or an export of ours that is older or has been changed."""
    dataset = layouts.flat_dataset("npz", arrays, str(path), options)
    is_ours = arrays.keys() >= {*_COUNTERS, ("next", "done")} and all(
        (arrays[key].shape, arrays[key].dtype) == (arrays["next", "done"].shape[:1], np.dtype("i8"))
        for key in _COUNTERS
    )

    def read(index: int) -> Trajectory:
        trajectory = dataset.trajectory(index)
        steps = trajectory.inputs.pop(("step",)).read(0, trajectory.length)
        if steps[-1] - steps[0] >= trajectory.length:
            raise InputError(f"{path} has thinned episodes, whose rows don't follow one another.")
        number = int(trajectory.inputs.pop(("episode",)).read(0, 1)[0])
        return replace(trajectory, labels=labels[number] if number < len(labels) else {})

    return replace(dataset, trajectory=read) if is_ours else dataset


def _read_imitation(path: Path, arrays: dict[Key, _Member]) -> Dataset:
    """Read imitation's file, whose ``indices`` split the actions. An episode has one obs more."""
    splits = arrays.pop(("indices",)).whole().reshape(-1)
    terminal = arrays.pop(("terminal",)).whole() if ("terminal",) in arrays else None
    total = len(arrays["acts",])
    edges = np.concatenate([[0], splits, [total]]).astype(np.int64)
    count = len(edges) - 1
    wanted: dict[Key, int] = {("obs",): total + count, ("acts",): total, ("rews",): total}
    is_fit = all(arrays[key].shape[:1] == (rows,) for key, rows in wanted.items() if key in arrays)
    has_all_flags = terminal is None or terminal.size == count
    if not (is_fit and has_all_flags and (np.diff(edges) >= 0).all()):
        lengths = ", ".join(f"{key_name(key)} {rows.shape[:1]}" for key, rows in arrays.items())
        raise InputError(
            f"{path} fits no known layout. With imitation's, indices must rise, and its {count} "
            f"trajectories of {total:,} actions need {total + count:,} obs. It has: {lengths}."
        )

    def read(index: int) -> Trajectory:
        start, stop = int(edges[index]), int(edges[index + 1])
        parts = {key: arrays[key].part(start, stop) for key in wanted if key in arrays}
        parts["obs",] = arrays["obs",].part(start + index, stop + index + 1)
        trajectory = layouts.trajectory(parts, str(path))
        if terminal is not None:  # It says that the episode is whole, and not how it ended.
            trajectory.is_only_done = trajectory.is_truncated = bool(terminal.reshape(-1)[index])
        trajectory.left_out += [key_name(key) for key in arrays if key not in wanted]
        return trajectory

    return Dataset("imitation's npz", np.diff(edges), read)
