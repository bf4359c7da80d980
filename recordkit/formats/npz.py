"""Writes each key as one array, with the episodes end to end."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from recordkit._util.dtypes import Array, Key, distinct, key_name, standard
from recordkit.formats.job import Job, own_name

# Parts of a name that would take an unpacked member out of its folder.
_UNSAFE_PARTS = {"": "%", ".": "%2E", "..": "%2E%2E"}


def _member(key: Key) -> str:
    parts = key_name(key).replace("\\", "%5C").replace("\0", "%00").split("/")
    return "/".join(_UNSAFE_PARTS.get(part, part) for part in parts)


def write_npz(job: Job) -> None:
    episodes, keys, taken = job.episodes, job.numeric_keys("npz"), set[str]()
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
        if labels := job.labels_json():
            text = np.array(labels.encode())
            add(own_name("labels", taken), text.dtype, (), [text])
