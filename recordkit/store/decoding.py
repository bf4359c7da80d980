"""Turns the entries of a column that isn't raw back into values."""

from __future__ import annotations

import json
from collections.abc import Callable

import numpy as np
import zstandard

from recordkit._base.dtypes import Array
from recordkit.store.format import Column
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
        elif zstandard.frame_content_size(blob) != column.value_bytes:
            raise ValueError("a compressed value has the wrong size")
        else:
            plain = np.frombuffer(decompressor.decompress(blob), column.numpy_dtype)
            values[index] = plain.reshape(column.shape)
    return values
