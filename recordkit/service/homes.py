"""A service's run folder, as its clients' recorders need it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from recordkit._base.leases import EXPIRY_SECONDS
from recordkit._base.worker import Inbox, Worker
from recordkit.errors import ServiceError
from recordkit.loggers.home import Home
from recordkit.runs.budget import Room
from recordkit.runs.counts import Counter, Origin, Position, latest_in_process
from recordkit.store.files import Files

PIECE_BYTES = 4 << 20
Call = Callable[..., Any]


class LocalHome(Home):
    """A service's run folder, on a disk that the client shares.

    ``call`` runs a method of the service's ``Host``.
    """

    def __init__(self, path: Path | None, keeps_counts: bool, call: Call) -> None:
        super().__init__(path, partial(call, "admit") if keeps_counts else None)
        self._call = call

    def latest(self) -> int:
        return max(int(self._call("latest")), latest_in_process(self.path))


class RemoteHome(LocalHome):
    """A service's run folder, on a disk that only the service can reach."""

    def files(self, tag: str) -> Files:
        self._folder()
        return _RemoteFiles(self._call, tag)

    def join(self, tag: str, start_step: int | None) -> Counter:
        return _RemoteCounter(self.path, self._call, *self._call("join", tag, start_step))

    def make_room(self, max_bytes: int) -> Room:
        return Room(*self._call("make_room", max_bytes))


class _RemoteCounter(Counter):
    """A recorder's counter, whose file the service writes."""

    def __init__(self, run: Path | None, call: Call, number: int, origin: Origin) -> None:
        super().__init__(run, origin)
        self._call, self._number = call, number

    def _exchange(self, position: Position) -> int:
        return int(self._call("count", self._number, position))

    def release(self) -> None:
        self._call("release", self._number)


class _RemoteFiles:
    """A recording in the service's run folder, written in bounded pieces."""

    def __init__(self, call: Call, tag: str) -> None:
        self._call, self._tag = call, tag

    def write(self, name: str, offset: int, pieces: Sequence[Any], durable: bool) -> None:
        data = memoryview(b"".join(pieces))
        for start in range(0, len(data), PIECE_BYTES):
            piece = bytes(data[start : start + PIECE_BYTES])
            self._call("write_recording", self._tag, name, offset + start, piece, durable)

    def keep_model(self, name: str, content: bytes) -> None:
        self._call("keep_model", self._tag, name, content)

    def size(self) -> int:
        return int(self._call("recording_size", self._tag))

    def spare_bytes(self) -> int:
        return int(self._call("spare_bytes", self._tag))

    def claim(self, shard: str) -> Any:
        return _BorrowedLease(self._call, self._call("claim", self._tag, shard))


class _BorrowedLease:
    """A shard's lease that the service holds, for as long as this writer renews it."""

    def __init__(self, call: Call, name: str) -> None:
        self._call, self._name, self._is_released = call, name, False
        self._heart = Worker("lease", Inbox())
        self._renew_later()

    def _renew_later(self) -> None:
        self._heart.later(EXPIRY_SECONDS / 6, self._renew)

    def _renew(self) -> None:
        if not self._is_released:
            self._renew_later()
            self._call("renew", self._name)

    def release(self) -> None:
        self._is_released = True
        self._heart.cancel(self._renew)
        with suppress(ServiceError):  # The lease has ended with the service.
            self._call("give_back", self._name)
