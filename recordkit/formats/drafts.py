"""Writes an output under a hidden name, and then gives it its real name in one step."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recordkit._base.leases import Lease, is_held, leases_on
from recordkit._base.names import replace
from recordkit.errors import InputError

# The name of a scratch folder, or of its lease. It has the draft in "new", and the target in "old".
_SCRATCH = re.compile(r"\.recordkit-draft-[0-9a-f]{8}")


def check_target(target: Path, force: bool) -> None:
    """Raise unless an output may be written at ``target``, after clearing up killed drafts."""
    if Path.cwd().resolve().is_relative_to(target.resolve()):
        raise InputError(f"{target} holds the working directory. Name a new file or folder.")
    _clear_abandoned(target.parent)
    if os.path.lexists(target) and not force:
        raise FileExistsError(f"{target} exists. Choose another name, or replace it with --force.")


@contextmanager
def drafting(target: Path, force: bool) -> Iterator[Path]:
    """Yield the path to write a file or folder at. It moves to ``target`` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".recordkit-draft-{os.urandom(4).hex()}")
    draft, lease = scratch / "new" / target.name, Lease(scratch).take()
    try:
        scratch.mkdir(0o700)
        draft.parent.mkdir()
        yield draft
        check_target(target, force)  # Another program may have taken the name meanwhile.
        _move(draft, target, scratch)
    finally:
        _clear(scratch)
        lease.release()


def _move(draft: Path, target: Path, scratch: Path) -> None:
    # A rename replaces only a file by a file, so a folder is swapped or first moved aside.
    if not (target.is_dir() or (os.path.lexists(target) and draft.is_dir())):
        replace(draft, target)
    elif not _exchange(draft, target):
        (scratch / "old").mkdir()
        target.rename(scratch / "old" / target.name)
        replace(draft, target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step, if the system can. Windows, NFS and Lustre cannot."""
    names, swap, from_cwd = (os.fsencode(first), os.fsencode(second)), 2, -100
    with suppress(AttributeError):  # glibc has had the function since 2.28.
        if sys.platform == "linux":
            return not ctypes.CDLL(None).renameat2(from_cwd, names[0], from_cwd, names[1], swap)
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(*names, swap)
    return False


def _clear(scratch: Path) -> None:
    """Delete a scratch folder. A target that was moved aside is put back, if its name is free."""
    if (scratch / "old").is_dir():
        for old in (scratch / "old").iterdir():
            if not os.path.lexists(target := scratch.with_name(old.name)):
                old.rename(target)
        (scratch / "old").rename(scratch / "replaced")  # Half deleted, it must not be put back.
    shutil.rmtree(scratch, ignore_errors=True)


def _clear_abandoned(folder: Path) -> None:
    names = os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []
    for scratch in {folder / match[0] for match in map(_SCRATCH.match, names) if match}:
        with suppress(OSError):  # It is another user's, or another process is clearing it.
            if not is_held(scratch) and not scratch.is_symlink():
                _clear(scratch)
                for lease in leases_on(scratch):
                    lease.unlink()
