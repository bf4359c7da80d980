"""Leases: files that show who is at work, and locks made of them.

A lease's name says which process holds it. On the same machine, a lease is alive while that
process is. On another machine, it is alive while its holder keeps touching it. Nothing here
calls ``flock``, which some NFS and Lustre mounts refuse and others honour on one node only.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from recordkit._base import forks
from recordkit._base.worker import Inbox, Worker

SUFFIX = ".lease"
BEAT_SECONDS = 1.0
# Another machine's lease is dead once it has not been touched for this long.
EXPIRY_SECONDS = 60.0
_HOLDER = re.compile(r".*\.([0-9a-f]{12})-([0-9]{1,9})-[0-9a-f]{8}\.lease", re.DOTALL)

_taken: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()
_heartbeat = Worker("lease", Inbox())


@functools.cache
def machine() -> str:
    """A name for this machine or container, shared by the processes that see each other's ids."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(os.readlink("/proc/self/ns/pid"))
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class Lease:
    """This process's sign that it is at work on ``subject``, which need not exist.

    It is a hidden file beside the subject, until ``release``. A forked child doesn't hold it.
    """

    def __init__(self, subject: Path) -> None:
        self._pid = os.getpid()
        holder = f"{machine()}-{self._pid}-{os.urandom(4).hex()}"
        self.path = subject.with_name(f"{_prefix(subject)}{holder}{SUFFIX}")

    def take(self) -> Lease:
        """Create the lease's file, and keep touching it. A subject may have many leases."""
        _taken[self.path.name] = self
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666))
        _heartbeat.later(BEAT_SECONDS, _beat_all)
        return self

    def take_alone(self) -> bool:
        """Take the lease unless its subject has a live one. Two who ask at once may both fail."""
        if not self._has_rival():
            self.take()
            if not self._has_rival():
                return True
            self.release()
        return False

    def _has_rival(self) -> bool:
        prefix = self.path.name.rsplit(".", 2)[0] + "."
        for path in _list_leases(self.path.parent, prefix):
            if path != self.path:
                if is_alive(path):
                    return True
                with suppress(OSError):
                    path.unlink()
        return False

    @property
    def is_taken(self) -> bool:
        return self.path.name in _taken

    def beat(self) -> None:
        """Called about once a second, on a thread of its own, while the lease is held."""
        os.utime(self.path)

    def release(self) -> None:
        if self._pid == os.getpid() and self.is_taken:
            with suppress(OSError):  # Its folder may have been deleted.
                self.path.unlink()
            _taken.pop(self.path.name, None)

    def __del__(self) -> None:
        with suppress(Exception):  # The interpreter may be ending.
            if self._pid == os.getpid():
                self.path.unlink()


def _prefix(subject: Path) -> str:
    name = os.fsencode(subject.name.lstrip("."))[:180].decode(errors="ignore")
    return f".{name}."


def _list_leases(folder: Path, prefix: str) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        names = (name for name in os.listdir(folder) if name.startswith(prefix))
        on_subject = (name for name in names if name.count(".", len(prefix)) == 1)
        return [folder / name for name in on_subject if _HOLDER.fullmatch(name)]
    return []


def leases_on(subject: Path) -> list[Path]:
    """Every lease on a subject, alive or dead."""
    return _list_leases(subject.parent, _prefix(subject))


def is_held(subject: Path) -> bool:
    return any(map(is_alive, leases_on(subject)))


def is_local(lease: Path) -> bool:
    """Whether the lease's holder is on this machine."""
    return (holder := _HOLDER.fullmatch(lease.name)) is not None and holder[1] == machine()


def as_dead(lease: Path) -> Path:
    """The name of a lease on the same subject that no process holds."""
    subject, token = lease.name.rsplit(".", 2)[0], lease.stem[-8:]
    return lease.with_name(f"{subject}.{machine()}-0-{token}{SUFFIX}")


def touched(lease: Path) -> float | None:
    """When a lease was last touched, or None if it is gone. Opening it makes NFS ask its server."""
    with suppress(FileNotFoundError), lease.open("rb", buffering=0) as file:
        return os.fstat(file.fileno()).st_mtime
    return None


def is_alive(lease: Path) -> bool:
    if (holder := _HOLDER.fullmatch(lease.name)) is None or (last_beat := touched(lease)) is None:
        return False
    is_fresh, pid = time.time() - last_beat < EXPIRY_SECONDS, int(holder[2])
    if holder[1] != machine():
        return is_fresh
    if pid in (os.getpid(), 0):
        return lease.name in _taken
    import psutil

    try:
        process = psutil.Process(pid)
        # A stopped holder touches nothing. A process born after the last beat only reuses its id.
        is_holder = is_fresh or process.create_time() <= last_beat + 1
        return bool(is_holder and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return is_fresh


@contextmanager
def locked(subject: Path) -> Iterator[None]:
    """Wait until no other thread or process is in a block for this subject."""
    lease, backoff = Lease(subject), 0.001
    try:
        while not lease.take_alone():
            # Not the random module, whose state belongs to the experiment.
            time.sleep(backoff * os.urandom(1)[0] / 256)
            backoff = min(2 * backoff, 0.05)
        yield
        lease.release()
    finally:  # Also after a Ctrl-C within that release.
        lease.release()


def _beat_all() -> None:
    for reference in _taken.valuerefs():
        if (lease := reference()) is not None:
            with suppress(OSError):
                lease.beat()
    if _taken:
        _heartbeat.later(BEAT_SECONDS, _beat_all)


forks.in_child(_taken.clear)
