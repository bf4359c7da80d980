"""Searches every byte of a folder's files, within whatever packs them."""

import base64
import gzip
import io
import re
import zipfile
from contextlib import suppress

import pyarrow.parquet
import zstandard

_EMBEDDED = re.compile(rb'octet-stream" id="[^"]*">([^<]*)<')


def _unpacked(data):
    yield data
    inner = [base64.b64decode(text) for text in _EMBEDDED.findall(data)]
    if data.startswith(b"\x1f\x8b\x08"):
        inner.append(gzip.decompress(data))
    elif data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            inner += map(archive.read, archive.namelist())
    elif data.startswith(b"PAR1"):
        inner.append(str(pyarrow.parquet.read_table(io.BytesIO(data)).to_pydict()).encode())
    for frame in re.finditer(re.escape(zstandard.FRAME_HEADER), data):
        with suppress(zstandard.ZstdError):
            inner.append(
                zstandard.ZstdDecompressor().decompressobj().decompress(data[frame.start() :])
            )
    for part in inner:
        yield from _unpacked(part)


def files_with(text, folder):
    """Those that have the text in their name or content. numpy keeps text as UTF-32."""
    forms = [text.encode(encoding) for encoding in ("utf-8", "utf-16-le", "utf-32-le")]
    found = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        parts = [name.encode(), *(_unpacked(path.read_bytes()) if path.is_file() else ())]
        if any(form in part for part in parts for form in forms):
            found.append(name)
    return found
