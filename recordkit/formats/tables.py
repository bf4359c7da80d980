"""Exports with one row for each step: npz, CSV and TensorDict's memmaps."""

from __future__ import annotations

import csv
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key, key_name, standard
from recordkit.errors import InputError, warn
from recordkit.reading.episode import Episode

_CSV_VALUES = 256
Progress = Callable[[int, int], object]


class Counted:
    """Episodes, reporting progress as a writer takes them."""

    def __init__(self, episodes: Sequence[Episode], progress: Progress | None) -> None:
        self.all, self._progress = episodes, progress or (lambda done, total: None)

    def __iter__(self) -> Iterator[Episode]:
        for done, episode in enumerate(self.all):
            self._progress(done, len(self.all))
            yield episode
        self._progress(len(self.all), len(self.all))


def _pieces(episode: Episode, key: Key, column: Any) -> Iterator[Array]:
    """A key's values in bounded pieces, masked where the episode lacks them."""
    for piece in episode._pieces():
        if key in episode:
            values = episode._read(key, piece)
            if values.shape[1:] != column.shape or values.dtype != column.numpy_dtype:
                raise InputError(
                    f"{key_name(key)!r} differs in shape or dtype between the episodes."
                )
            yield values
        else:
            count = len(range(len(episode._rows))[piece])
            yield np.ma.MaskedArray(np.zeros((count, *column.shape), column.numpy_dtype), True)


def _numeric(keys: dict[Key, Any], format: str) -> dict[Key, Any]:
    if texts := [key_name(key) for key, column in keys.items() if column.encoding == "json"]:
        warn(f"Left out of the {format} export, which holds numbers only: {', '.join(texts)}.")
    return {key: column for key, column in keys.items() if column.encoding != "json"}


def write_npz(episodes: Counted, draft: Path, keys: dict[Key, Any]) -> None:
    """Each key with the episodes end to end; ``episode``, ``step`` and ``present/<key>``."""
    keys, listed = _numeric(keys, "npz"), episodes.all
    total = sum(len(episode._rows) for episode in episodes)
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, dtype: Any, shape: tuple[int, ...], pieces: Iterable[Array]) -> None:
            dtype = standard(np.dtype(dtype))
            header = {"descr": dtype.str, "fortran_order": False, "shape": (total, *shape)}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_2_0(file, header)
                for piece in pieces:
                    file.write(np.ma.filled(piece, 0).astype(dtype, copy=False).tobytes())

        taken = {key_name(key) for key in keys}
        own = {name: f"_{name}" if name in taken else name for name in ("episode", "step")}
        add(own["episode"], np.int64, (), (np.full(len(e._rows), n) for n, e in enumerate(listed)))
        add(own["step"], np.int64, (), (episode.steps for episode in listed))
        for key, column in keys.items():
            pieces = (piece for episode in listed for piece in _pieces(episode, key, column))
            add(key_name(key), column.numpy_dtype, column.shape, pieces)
            if not all(episode.present(key).all() for episode in listed):
                add(
                    f"present/{key_name(key)}",
                    bool,
                    (),
                    (episode.present(key) for episode in listed),
                )


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    text = value if isinstance(value, str) else json.dumps(value)
    return (
        f"'{text}"
        if text[:1] in ("=", "+", "-", "@", "\t", "\r") and isinstance(value, str)
        else text
    )


def write_csv(episodes: Counted, draft: Path, keys: dict[Key, Any]) -> None:
    if large := [key for key, column in keys.items() if np.prod(column.shape) > _CSV_VALUES]:
        warn(
            f"Left out of the CSV, having over {_CSV_VALUES} values a step: "
            f"{', '.join(map(key_name, large))}."
        )
    keys = {key: column for key, column in keys.items() if key not in large}
    names = [
        key_name((*key, *map(str, index))) if np.prod(column.shape) > 1 else key_name(key)
        for key, column in keys.items()
        for index in np.ndindex(column.shape)
    ]
    with draft.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", "env", "step", *map(_cell, names)])
        for episode in episodes:
            columns = [_pieces(episode, key, column) for key, column in keys.items()]
            for piece, *values in zip(episode._pieces(), *columns, strict=True):
                cells = [_cells(each) for each in values]
                for step, *row in zip(episode.steps[piece].tolist(), *cells, strict=True):
                    writer.writerow(
                        [episode.id, episode.env, step, *(c for part in row for c in part)]
                    )


def _cells(values: Array) -> list[list[Any]]:
    flat = np.ma.getdata(values).reshape(len(values), -1)
    if flat.dtype == object:
        texts = np.frompyfunc(_cell, 1, 1)(flat)
    else:  # numpy writes the shortest text that reads back as the same float32.
        texts = flat.astype(standard(flat.dtype)).astype(str)
    return np.where(np.ma.getmaskarray(values).reshape(flat.shape), "", texts).tolist()  # type: ignore[no-any-return]


def write_tensordict(episodes: Counted, draft: Path, keys: dict[Key, Any]) -> None:
    from recordkit.reading.tensordicts import write_memmap

    keys = _numeric(keys, "tensordict")
    whole = [key for key in keys if all(episode._is_whole(key) for episode in episodes.all)]
    if partly := [key_name(key) for key in keys if key not in whole]:
        warn(f"Left out of the tensordict, because some steps lack them: {', '.join(partly)}.")
    write_memmap(episodes, episodes.all, whole, draft)
