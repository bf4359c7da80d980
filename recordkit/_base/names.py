"""File names that are safe on every system, and files that never replace another."""

from __future__ import annotations

import hashlib
import multiprocessing
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
import unicodedata
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recordkit._base.leases import locked

_FORBIDDEN = re.compile(r'[\x00-\x1f\x7f<>:"\\|?*~\ud800-\udfff]|^[.\s=+@-]|[.\s]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³])\s*(\..*)?", re.IGNORECASE)
_OUR_SUFFIX = re.compile(r"\.(csv|mp4|pt|memmap|jsonl?|npy|png|txt)$", re.IGNORECASE)
_MAX_BYTES = 120


def safe_stem(name: str, *, distinct: bool = False) -> str:
    """Map a name to a relative path without suffix; ``/`` makes folders.

    A name that is already safe maps to itself. Any other gets a digest after ``~``, which safe
    names never hold, so two names never share a stem. ``distinct`` forces the digest.
    """
    parts = [_safe_part(part) for part in unicodedata.normalize("NFC", name).split("/") if part]
    stem = "/".join(parts).encode()[:_MAX_BYTES].decode(errors="ignore").rstrip("/. ") or "_"
    if stem == name and not distinct:
        return stem
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()
    return f"{stem}~{digest[:10]}"


def _safe_part(part: str) -> str:
    part = _OUR_SUFFIX.sub(r"_\1", _FORBIDDEN.sub("_", part))
    return f"_{part}" if _DEVICE.fullmatch(part) else part


# Players know this suffix too, and rsl_rl uploads every *.mp4 that it finds under its log folder.
_PARTIAL_MP4 = ".m4v"


def partial_path(folder: Path, name: str, suffix: str) -> Path:
    """A fresh name for a file that is still being written."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = safe_stem(name).replace("/", "_")
    suffix = _PARTIAL_MP4 if suffix == ".mp4" else suffix
    return folder / f"{stem}.{uuid.uuid4().hex[:8]}.partial{suffix}"


def finished_suffix(path: Path) -> str:
    """The suffix that a file has, or will have once it is finished."""
    return ".mp4" if path.suffix == _PARTIAL_MP4 and is_partial(path) else path.suffix


def is_partial(path: Path) -> bool:
    return re.search(r"\.[0-9a-f]{8}\.partial\.", path.name) is not None


def publish(source: Path, target: Path, *, may_link: bool = True) -> Path:
    """Give a finished file the name ``target``, or ``target~2`` and so on if that is taken.

    The source stays. Pass ``may_link=False`` to copy it, if its owner might write to it again.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    if may_link:
        with suppress(OSError):  # Perhaps another file system: copy, and fail there if it is worse.
            return _claim_free_name(target, lambda final: os.link(source, final))
    with scratch_file(target.parent, "copy", target.suffix) as copy, locked(copy):
        shutil.copyfile(source, copy)
        with suppress(OSError):
            return _claim_free_name(target, lambda final: os.link(copy, final))
        with locked(target):  # This file system has no hard links.
            return _claim_free_name(target, lambda final: _move_if_free(copy, final))


def _move_if_free(source: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError(target)
    replace(source, target)


def replace(source: Path, target: Path) -> None:
    """``os.replace``, which Windows refuses for the moment that anyone has either file open."""
    for pause in (0.001, 0.01, 0.1, 0.5):
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(pause)
    os.replace(source, target)


def _claim_free_name(target: Path, create: Callable[[Path], object]) -> Path:
    final, count = target, 1
    while True:
        try:
            create(final)
        except FileExistsError:
            count += 1
            final = target.with_stem(f"{target.stem}~{count}")
        else:
            return final


@contextmanager
def scratch_file(folder: Path, name: str, suffix: str) -> Iterator[Path]:
    """A partial path that is removed afterwards, unless it has been moved away."""
    path = partial_path(folder, name, suffix)
    try:
        with naming(path):
            yield path
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """Add the file's name to an OSError that lacks one, as a failed ``write`` does."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno is not None:
            raise OSError(error.errno, error.strerror, str(path)) from error
        if error.filename is None:
            raise OSError(f"{error}: {str(path)!r}") from error
        raise


def shell_command(*words: str | os.PathLike[str]) -> str:
    """A command line, quoted for this system's shell."""
    texts = [os.fspath(word) for word in words]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)


def printable(text: str) -> str:
    """Text for a terminal, with control characters spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def worker_name() -> str:
    """This process's host, id and name, which are stored with its clips and episodes."""
    return f"{socket.gethostname()}:{os.getpid()}:{multiprocessing.current_process().name}"
