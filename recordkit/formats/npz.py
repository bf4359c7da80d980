"""npz: writes each key as one array, episodes end to end. Reads that, and imitation's."""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from recordkit._base.dtypes import Array, Key, distinct, key_name, standard
from recordkit.errors import FormatError, InputError
from recordkit.formats import layouts
from recordkit.formats.dataset import Dataset, Rows, Trajectory
from recordkit.formats.job import Job, own_name
from recordkit.formats.sharing import labels_json

# Parts of a name that would take an unpacked member out of its folder.
_UNSAFE_PARTS = {"": "%", ".": "%2E", "..": "%2E%2E"}
_OWN = {("episode",), ("step",)}
_READ_HEADER = np.lib.format.read_array_header_2_0


def _member(key: Key) -> str:
    parts = key_name(key).replace("\\", "%5C").replace("\0", "%00").split("/")
    return "/".join(_UNSAFE_PARTS.get(part, part) for part in parts)


def write_npz(job: Job) -> None:
    episodes, keys, taken = job.episodes, job.numeric_keys("npz"), set[str]()
    job.require_one_form(keys)
    names = {key: distinct(_member(key), taken) for key in sorted(keys, key=len)}
    total, partial = int(episodes.stored_steps.sum()), set()

    def values_of(key: Key) -> Iterator[Array]:
        for block in episodes.blocks([key]):
            if np.ma.isMaskedArray(values := block[key]):
                partial.add(key)
            yield np.ma.filled(values, 0)

    with zipfile.ZipFile(job.draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, dtype: Any, shape: tuple[int, ...], pieces: Iterable[Array]) -> None:
            dtype = standard(np.dtype(dtype))
            header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_2_0(file, header)
                for piece in pieces:
                    file.write(piece.astype(dtype, copy=False).tobytes())

        add(own_name("episode", taken), "i8", (total,), (b.episode for b in episodes.blocks(())))
        add(own_name("step", taken), "i8", (total,), (b.steps for b in episodes.blocks(())))
        for done, key in enumerate(keys):
            job.report(len(episodes) * done // len(keys))
            add(names[key], job.schema[key].dtype, (total, *job.schema[key].shape), values_of(key))
            if key in partial:
                masks = (block.present(key) for block in episodes.blocks(()))
                add(own_name(f"present/{names[key]}", taken), bool, (total,), masks)
        if labels := labels_json(job.episodes):
            text = np.array(labels.encode())
            add(own_name("labels", taken), text.dtype, (), [text])


class _Member(Rows):
    """An array in an .npz file. Reading on from where it stopped doesn't unpack it anew."""

    def __init__(self, archive: zipfile.ZipFile, name: str, stack: ExitStack) -> None:
        self._archive, self._name, self._stack = archive, name, stack
        with self._reading(), archive.open(name) as file:
            is_first = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first else _READ_HEADER
            self.shape, self._is_fortran, self.dtype = read(file)
            self._start = file.tell()
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        whole = self._start + math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and whole != archive.getinfo(name).file_size:
            raise FormatError(f"{name} in {archive.filename} is not of the size that it says.")
        self._file: IO[bytes] | None = None
        self._whole: Array | None = None
        # The latest rows that were read, and the first one's index.
        self._held: tuple[int, bytes] = (0, b"")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            where = f"{self._name} in {self._archive.filename}"
            raise FormatError(f"{where} is damaged: {error}.") from error

    def whole(self) -> Array:
        if self._whole is None:
            with self._reading(), self._archive.open(self._name) as file:
                self._whole = np.lib.format.read_array(file)
        return self._whole

    def read(self, start: int, stop: int) -> Array:
        if self.dtype.hasobject:
            raise InputError(f"{self._name} holds Python objects. Save it as a numeric array.")
        if self._is_fortran:
            return self.whole()[start:stop]
        count, size = max(min(stop, len(self)) - start, 0), self._row_bytes
        first, held = self._held
        # An observation's rows are read twice, a row apart, and going back means starting over.
        kept = held[(start - first) * size :] if start >= first else b""
        with self._reading():
            self._file = self._file or self._stack.enter_context(self._archive.open(self._name))
            if (lacking := count * size - len(kept)) > 0:
                self._file.seek(self._start + start * size + len(kept))
                kept += self._file.read(lacking)
                self._held = (start, kept)
        return np.frombuffer(kept[: count * size], self.dtype).reshape(count, *self.shape[1:])


def read_npz(path: Path, stack: ExitStack) -> Dataset:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except zipfile.BadZipFile as error:
        raise FormatError(f"{path} is not an .npz file, or is cut short.") from error
    names = [name for name in archive.namelist() if name.endswith(".npy")]
    arrays = {tuple(name[:-4].split("/")): _Member(archive, name, stack) for name in names}
    if {("indices",), ("acts",), ("obs",)} <= arrays.keys():
        return _read_imitation(path, arrays)
    forms = {(arrays[key].shape, arrays[key].dtype) for key in _OWN if key in arrays}
    is_ours = arrays.keys() >= _OWN and ("next", "done") in arrays
    is_ours = is_ours and forms == {(arrays["next", "done"].shape[:1], np.dtype("i8"))}
    labels = arrays.pop(("labels",), None) if is_ours else None
    dataset = layouts.flat_dataset("npz", arrays, str(path))

    def one(index: int) -> Trajectory:
        found = dataset.trajectory(index)
        steps = found.inputs.pop(("step",)).read(0, found.length)
        if steps[-1] - steps[0] >= found.length:
            raise InputError(f"{path} has thinned episodes, whose rows don't follow one another.")
        number = int(found.inputs.pop(("episode",)).read(0, 1)[0])
        return replace(found, labels=listed[number] if number < len(listed) else {})

    with labels._reading() if labels is not None else nullcontext():
        listed = [] if labels is None else json.loads(labels.whole().item())
    return replace(dataset, trajectory=one) if is_ours else dataset


def _read_imitation(path: Path, arrays: dict[Key, _Member]) -> Dataset:
    """``indices`` splits the actions. Each trajectory has one observation more."""
    splits = arrays.pop(("indices",)).whole().reshape(-1)
    terminal = arrays.pop(("terminal",)).whole() if ("terminal",) in arrays else None
    total = len(arrays["acts",])
    edges = np.concatenate([[0], splits, [total]]).astype(np.int64)
    count = len(edges) - 1
    wanted = {("obs",): total + count, ("acts",): total, ("rews",): total}
    is_fit = all(arrays[key].shape[:1] == (rows,) for key, rows in wanted.items() if key in arrays)
    if not (
        is_fit and (np.diff(edges) >= 0).all() and (terminal is None or terminal.size == count)
    ):
        lengths = ", ".join(f"{key_name(key)} {rows.shape[:1]}" for key, rows in arrays.items())
        raise InputError(
            f"{path} fits no known layout. With imitation's, indices must rise, and its {count} "
            f"trajectories of {total:,} actions need {total + count:,} obs. It has: {lengths}."
        )

    def one(index: int) -> Trajectory:
        start, stop = int(edges[index]), int(edges[index + 1])
        parts: dict[Key, Rows] = {
            key: arrays[key].part(start, stop) for key in wanted if key in arrays
        }
        parts["obs",] = arrays["obs",].part(start + index, stop + index + 1)
        found = layouts.trajectory(parts, str(path))
        found.is_terminated = terminal is not None and bool(terminal.reshape(-1)[index])
        found.left_out += [key_name(key) for key in arrays if key not in wanted]
        return found

    return Dataset("imitation's npz", np.diff(edges), one)
