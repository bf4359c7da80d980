"""The disk: how much of it recording may take, what is safe to map, and private folders on it."""

from __future__ import annotations

import errno
import functools
import math
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recordkit._base.worker import Inbox
from recordkit.errors import InputError

_RESERVE_VARIABLE = "RECORDKIT_RESERVE_BYTES"
# What recording leaves free: this much, or this share of a small disk.
_RESERVE_BYTES, _RESERVE_SHARE = 4 << 30, 1 / 4
# A writer measures the disk this often, and whenever it has written 1/64 of what was spare.
_CHECK_SECONDS, _ALLOWANCE_DIVISOR = 1.0, 64
# A writer that has stopped waits for this much more room, so as not to stop again at once.
_MARGIN_BYTES = 1 << 20
# After a refused write a writer waits twice as long as before, unless it had recovered for a while.
_LONGEST_WAIT_SECONDS, _RECOVERED_SECONDS = 3600.0, 600.0
_REMOTE_FILE_SYSTEMS = ("nfs", "cifs", "smb", "9p", "fuse.")


def reserve_bytes(disk_bytes: int) -> int:
    """How much of a disk of this size is left to the rest of the program."""
    if not (text := os.environ.get(_RESERVE_VARIABLE)):
        return min(_RESERVE_BYTES, int(disk_bytes * _RESERVE_SHARE))
    if not text.isdecimal():
        raise InputError(f"{_RESERVE_VARIABLE} must be a whole number of bytes, got {text!r}.")
    return int(text)


def spare_bytes(folder: Path) -> int:
    """What recording may still take of the disk that has, or will have, this folder."""
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    return usage.free - reserve_bytes(usage.total)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def if_there_is_room() -> Iterator[None]:
    """Leave the block, with no error, if the disk or the quota is full."""
    try:
        yield
    except OSError as error:
        if not is_disk_full(error):
            raise


class RecorderInbox(Inbox):
    """A recorder's inbox. It makes a warning of a full disk, which must not end the training."""

    def fail(self, error: BaseException) -> None:
        if not is_disk_full(error):
            super().fail(error)
            return
        self.warn_once(
            "full disk",
            f"The disk or your quota is full ({error}). Training goes on, but what cannot be "
            "written is lost until there is room again. `recordkit prune` frees some.",
        )


class Headroom:
    """One writer's watch on its disk. It stops the writer before the reserve is touched.

    ``measure`` returns the spare bytes, and ``what`` names the writer's output in the warning.
    """

    def __init__(self, measure: Callable[[], int], what: str, inbox: Inbox) -> None:
        self._measure, self._what, self._inbox = measure, what, inbox
        self._is_stopped = False
        self._allowance, self._next_check = 0, 0.0
        self._backoff, self._retried_at = _CHECK_SECONDS, -math.inf

    def admits(self, nbytes: int, unwritten_bytes: int = 0) -> bool:
        """Whether ``nbytes`` more may be written, after ``unwritten_bytes`` that still wait."""
        self._allowance -= nbytes
        if time.monotonic() >= self._next_check or (self._allowance < 0 and not self._is_stopped):
            self._next_check = time.monotonic() + _CHECK_SECONDS
            with suppress(OSError):  # If the disk or the service has failed, the write says so.
                self._check(nbytes + unwritten_bytes)
        return not self._is_stopped

    def _check(self, nbytes: int) -> None:
        bytes_left = self._measure() - nbytes
        self._is_stopped = bytes_left < (nbytes + _MARGIN_BYTES if self._is_stopped else 0)
        self._allowance = min(bytes_left, _RESERVE_BYTES) // _ALLOWANCE_DIVISOR
        if self._is_stopped:
            self._inbox.warn_once(
                f"reserve for {self._what}",
                f"The disk is nearly full, so no more {self._what} are stored until there is room "
                "again. What is free is left for your checkpoints. Nothing has been deleted, and "
                "training and its statistics go on. `recordkit prune` frees room, max_bytes= with "
                f"on_full='drop_oldest' keeps the latest, and {_RESERVE_VARIABLE} sets what stays "
                "free.",
            )

    def on_refusal(self) -> None:
        """Stop after a refused write. If the disk shows room, a quota refused, so back off."""
        now = time.monotonic()
        with suppress(OSError):
            self._check(0)
        is_quota_again = not self._is_stopped and now < self._retried_at + _RECOVERED_SECONDS
        doubled = min(2 * self._backoff, _LONGEST_WAIT_SECONDS)
        self._backoff = doubled if is_quota_again else _CHECK_SECONDS
        self._is_stopped = True
        self._next_check = self._retried_at = now + self._backoff


def is_safe_to_map(path: Path) -> bool:
    """False on NFS and the like, where a map of a file that another host deleted gives SIGBUS."""
    try:
        folder = os.path.realpath(path) if os.path.islink(path) else os.path.dirname(path)
    except FileNotFoundError:  # A prune has just taken the link away, as the read will find.
        return False
    return not _file_system(folder).startswith(_REMOTE_FILE_SYSTEMS)


@functools.lru_cache(maxsize=1024)
def _file_system(folder: str) -> str:
    import psutil

    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = Path(folder).resolve()
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), "")


def private_folder(path: Path) -> Path:
    """Make a folder, or restrict one, so that only this user can open it. Windows needs no help."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid"):
        status = path.lstat()
        if status.st_uid != os.getuid():
            raise PermissionError(
                f"{path} belongs to another user, who could read what is put there. Have it "
                "removed, or choose another place with TMPDIR or XDG_STATE_HOME."
            )
        if stat.S_IMODE(status.st_mode) != 0o700:
            path.chmod(0o700)
    return path


def temporary_folder() -> Path:
    """The user's own place for temporary files that may outlive the process."""
    name = f"recordkit-user-{os.getuid()}" if hasattr(os, "getuid") else "recordkit-user"
    return private_folder(Path(tempfile.gettempdir(), name))
