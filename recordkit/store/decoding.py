"""Turns the entries of a column that isn't raw back into values."""

from __future__ import annotations

import json
import math
from collections.abc import Callable

import numpy as np
import zstandard

from recordkit._base.dtypes import Array
from recordkit.store.format import Column, KeyInfo
from recordkit.store.forms import packed_form
from recordkit.store.pictures import Decoder


def decode(column: Column, file: str, entries: Array, blob_at: Callable[[int], bytes]) -> Array:
    """Malformed bytes give a ``ValueError`` or a ``ZstdError``."""
    values = np.empty((len(entries), *column.shape), column.numpy_dtype)
    if column.encoding == "video":
        decoder = Decoder.of(file, column.shape)
        for index, entry in enumerate(entries.tolist()):
            values[index] = decoder.read(entry, blob_at)
        return values
    decompressor = zstandard.ZstdDecompressor()
    for index, blob in enumerate(map(blob_at, entries.tolist())):
        if column.encoding == "json":
            values[index] = json.loads(blob)
        elif column.encoding == "array":
            line, _, payload = blob.partition(b"\n")
            values[index] = _array(payload, packed_form(line), decompressor).copy()
        else:
            values[index] = _array(blob, column.info, decompressor)
    return values


def _array(payload: bytes, form: KeyInfo, decompressor: zstandard.ZstdDecompressor) -> Array:
    if form.encoding == "zstd":
        if zstandard.frame_content_size(payload) != math.prod(form.shape) * form.dtype.itemsize:
            raise ValueError("a compressed value has the wrong size")
        payload = decompressor.decompress(payload)
    return np.frombuffer(payload, form.dtype).reshape(form.shape)
