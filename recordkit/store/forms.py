"""Values that are stored one by one, since they are packed or differ in dtype and shape."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import zstandard

from recordkit._base.dtypes import DTYPE_NAMES, Array, name_of, numpy_dtype, standard
from recordkit.store import format as fmt
from recordkit.store.format import Column, KeyInfo
from recordkit.store.pictures import Decoder


def as_objects(values: Array) -> Array:
    """Return an object array that has each row as an array of its own. Objects stay as they are."""
    if values.dtype.hasobject:
        return values
    return np.fromiter((values[row, ...] for row in range(len(values))), object, len(values))


def split_by_form(entries: Array, present: Array | None) -> Iterator[tuple[Array, list[Any]]]:
    """Yield a mask and the values of each form in an object array of arrays and JSON bytes."""
    rows_by_form: dict[object, list[int]] = defaultdict(list)
    for row in range(len(entries)) if present is None else present.nonzero()[0].tolist():
        entry = entries[row]
        form = None if isinstance(entry, bytes) else (entry.dtype, entry.shape)
        rows_by_form[form].append(row)
    for rows in rows_by_form.values():
        mask = np.zeros(len(entries), bool)
        mask[rows] = True
        yield mask, entries[rows].tolist()


def common_info(forms: Sequence[KeyInfo]) -> KeyInfo:
    """Describe one array for values of all these forms: of a wider dtype, or else of objects."""
    first = next((form for form in forms if form.is_lossy), forms[0])
    if all(form.shape == first.shape for form in forms):
        if all(form.dtype == first.dtype and form.varies == first.varies for form in forms):
            return first
        dtypes = [standard(form.dtype) for form in forms]
        if all(dtype.kind in "biufc" and not dtype.metadata for dtype in dtypes):
            return KeyInfo(first.shape, np.result_type(*dtypes), first.encoding)
    return varying_info(first.is_lossy)


def varying_info(is_lossy: bool) -> KeyInfo:
    return KeyInfo((), np.dtype(object), "video" if is_lossy else "array")


def fits_exactly(values: Array, dtype: np.dtype[Any]) -> bool:
    """Whether the real numbers ``values`` are all the same numbers in ``dtype``."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        for integers, floats in ((values, cast), (cast, values)):
            # What a float beyond the largest integer is cast to depends on the processor.
            is_mixed = integers.dtype.kind in "iu" and floats.dtype.kind == "f"
            if is_mixed and (floats >= float(np.iinfo(integers.dtype).max + 1)).any():
                return False
        # Comparing alone would round large integers, and casting back alone would let -1 wrap.
        return bool(((cast == values) & (cast.astype(values.dtype) == values)).all())


def pack_array(value: Array, compressor: zstandard.ZstdCompressor | None) -> bytes:
    """An entry of an "array" column: a line of JSON with the value's form, and then its bytes."""
    name = name_of(value.dtype)
    plain = np.asarray(value, numpy_dtype(name)).tobytes()
    if compressor is None:
        return fmt.json_line([name, value.shape, "raw"]) + plain
    return fmt.json_line([name, value.shape, "zstd"]) + compressor.compress(plain)


def packed_form(line: bytes) -> KeyInfo:
    """Parse the first line of an entry. A malformed one gives a ``ValueError`` or ``TypeError``."""
    name, shape, encoding = json.loads(line)
    if name not in DTYPE_NAMES or encoding not in ("raw", "zstd"):
        raise ValueError("a value has an unknown dtype or encoding")
    # A column checks the limits on one value.
    return fmt.Column(0, "steps", ("value",), name, tuple(shape), encoding, 0).info


def decode(column: Column, file: str, entries: Array, blob_at: Callable[[int], bytes]) -> Array:
    """Decode entries of a column that isn't raw. Damage gives ``ValueError`` or ``ZstdError``."""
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
            values[index] = _unpack(payload, packed_form(line), decompressor).copy()
        else:
            values[index] = _unpack(blob, column.info, decompressor)
    return values


def _unpack(payload: bytes, form: KeyInfo, decompressor: zstandard.ZstdDecompressor) -> Array:
    if form.encoding == "zstd":
        if zstandard.frame_content_size(payload) != math.prod(form.shape) * form.dtype.itemsize:
            raise ValueError("a compressed value has the wrong size")
        payload = decompressor.decompress(payload)
    return np.frombuffer(payload, form.dtype).reshape(form.shape)
