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

_VARIABLE = "RECORDKIT_RESERVE_BYTES"
# What recording leaves free: this much, or this share of a small disk.
_RESERVE_BYTES, _RESERVE_SHARE = 4 << 30, 1 / 4
# A writer looks at the disk this often, and whenever it has used its part of what was spare.
_LOOK_SECONDS, _PARTS = 1.0, 64
# A writer that has stopped waits for this much more room, so as not to stop again at once.
_MARGIN_BYTES = 1 << 20
# After a refusal it waits twice as long as before, unless it had been writing for a while.
_LONGEST_WAIT_SECONDS, _RECOVERED_SECONDS = 3600.0, 600.0
_REMOTE_FILE_SYSTEMS = ("nfs", "cifs", "smb", "9p", "fuse.")


def reserve_bytes(disk_bytes: int) -> int:
    """How much of a disk of this size is left to the rest of the program."""
    if not (text := os.environ.get(_VARIABLE)):
        return min(_RESERVE_BYTES, int(disk_bytes * _RESERVE_SHARE))
    if not text.isdecimal():
        raise InputError(f"{_VARIABLE} must be a whole number of bytes, got {text!r}.")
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

    ``measure`` gives the spare bytes, and ``what`` names the writer's output for the warning.
    """

    def __init__(self, measure: Callable[[], int], what: str, inbox: Inbox) -> None:
        self._measure, self._what, self._inbox = measure, what, inbox
        self._is_stopped = False
        self._allowance, self._look_due = 0, 0.0
        self._wait, self._retried_at = _LOOK_SECONDS, -math.inf

    def admits(self, nbytes: int, unwritten_bytes: int = 0) -> bool:
        """Whether ``nbytes`` may follow what was admitted, of which some is still unwritten."""
        self._allowance -= nbytes
        if time.monotonic() >= self._look_due or (self._allowance < 0 and not self._is_stopped):
            self._look_due = time.monotonic() + _LOOK_SECONDS
            with suppress(OSError):  # If the disk or the service has failed, the write says so.
                self._look(nbytes + unwritten_bytes)
        return not self._is_stopped

    def _look(self, nbytes: int) -> None:
        left = self._measure() - nbytes
        self._is_stopped = left < (nbytes + _MARGIN_BYTES) * self._is_stopped
        self._allowance = min(left, _RESERVE_BYTES) // _PARTS
        if self._is_stopped:
            self._inbox.warn_once(
                f"reserve for {self._what}",
                f"The disk is nearly full, so no more {self._what} are stored until there is room "
                "again. What is free is left for your checkpoints. Nothing has been deleted, and "
                "training and its statistics go on. `recordkit prune` frees room, max_bytes= with "
                f"on_full='drop_oldest' keeps the latest, and {_VARIABLE} sets what stays free.",
            )

    def on_refusal(self) -> None:
        """A write found no room. If the disk shows some, it is a quota: try ever more rarely."""
        now = time.monotonic()
        with suppress(OSError):
            self._look(0)
        is_quota_again = not self._is_stopped and now < self._retried_at + _RECOVERED_SECONDS
        self._wait = min(2 * self._wait, _LONGEST_WAIT_SECONDS) if is_quota_again else _LOOK_SECONDS
        self._is_stopped, self._look_due = True, now + self._wait
        self._retried_at = self._look_due


def is_safe_to_map(path: Path) -> bool:
    """Not on NFS and the like, where reading a file that another machine deleted is SIGBUS."""
    folder = os.path.realpath(path) if os.path.islink(path) else os.path.dirname(path)
    return not _file_system(folder).startswith(_REMOTE_FILE_SYSTEMS)


@functools.lru_cache(maxsize=1024)
def _file_system(folder: str) -> str:
    import psutil

    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = Path(folder).resolve()
    return next((kinds[path] for path in (real, *real.parents) if path in kinds), "")


def private_folder(path: Path) -> Path:
    """Make a folder of ours, or close it to others if it is open. Windows does that by itself."""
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
