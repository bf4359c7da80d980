"""What a server has yet to receive. It waits on disk, so an outage costs no memory."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from recordkit._base.journal import Entry, append_to, append_unshared, read_lines
from recordkit._base.names import naming
from recordkit._base.worker import Inbox, Worker

FOLDER = "outbox"
BATCH_SECONDS = 1.0
RETRY_SECONDS = 5.0
# How long a flush waits before it asks whether the server is still there.
_PATIENCE_SECONDS = 2.0
_FILE_BYTES = 128 << 10
_REFUSED = "refused.jsonl"


def _waiting_numbers(folder: Path) -> list[int]:
    return [int(path.stem) for path in folder.glob("*.jsonl") if path.stem.isdecimal()]


def has_backlog(run: Path) -> bool:
    return bool(_waiting_numbers(run / FOLDER))


def refused(run: Path) -> list[Entry]:
    """The entries that have been given up, each with its ``reason``."""
    return list(read_lines(run / FOLDER / _REFUSED))


class Outbox:
    """A queue on disk of what a server has yet to receive, with a thread that sends it.

    Entries are lines in numbered files, and a file is deleted once it has been sent. An entry that
    the server refuses is given up, and whoever opens the folder next tries it once more.

    Args:
        run: the run folder, in which the files wait.
        send: sends entries. It must be safe to repeat: a file sent in part is sent again whole.
        check: raises, quickly, if the server cannot be reached.
        describe: the warning for an outage, given its error.
        inbox: where that warning goes.
    """

    def __init__(
        self,
        run: Path,
        send: Callable[[list[Entry]], None],
        check: Callable[[], None],
        describe: Callable[[Exception], str],
        inbox: Inbox,
    ) -> None:
        folder = self._folder = run / FOLDER
        self._send, self._check, self._describe, self._inbox = send, check, describe, inbox
        self._worker = Worker("outbox", inbox)
        self._lock = threading.Lock()
        # The file that new entries go to.
        self._file: io.FileIO | None = None
        self._is_down = self._is_closed = False
        self._outages = 0
        waiting = _waiting_numbers(folder)
        # The files numbered from `_oldest` up to, but not including, `_next` are waiting.
        self._oldest, self._next = min(waiting, default=0), max(waiting, default=-1) + 1
        with suppress(FileNotFoundError):
            (folder / _REFUSED).rename(self._path(self._next))
            self._next += 1
        if not self.is_empty:
            self._worker.later(BATCH_SECONDS, self._send_all)

    @property
    def is_empty(self) -> bool:
        return self._oldest == self._next

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:012d}.jsonl"

    def put(self, entry: Entry) -> None:
        with self._lock:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = io.FileIO(self._path(self._next), "a+")
                self._next += 1
                self._worker.later(BATCH_SECONDS, self._send_all)
            try:
                append_to(self._file, entry)
            except OSError:
                with naming(self._path(self._next - 1)):
                    raise
            if self._file.tell() > _FILE_BYTES:
                self._close_file()

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def give_up(self, entry: Entry, reason: str) -> None:
        """Set a refused entry aside, so that it doesn't hold up the rest. ``send`` calls this."""
        append_unshared(self._folder / _REFUSED, entry | {"reason": reason})

    def _send_all(self) -> None:
        if self.is_empty or self._is_closed:
            return
        try:
            self._check()
            with self._lock:
                self._close_file()
                stop = self._next
            while self._oldest < stop and not self._is_closed:
                path = self._path(self._oldest)
                self._send(list(read_lines(path)))
                path.unlink(missing_ok=True)
                self._oldest, self._is_down = self._oldest + 1, False
        except Exception as error:
            self.report_outage(error)
        if not self.is_empty:
            self._worker.later(RETRY_SECONDS if self._is_down else BATCH_SECONDS, self._send_all)

    def report_outage(self, error: Exception) -> None:
        if not self._is_down:
            self._is_down, self._outages = True, self._outages + 1
            self._inbox.warn_once(f"outage {self._outages}", self._describe(error))

    def flush(self) -> None:
        """Return once everything has been sent, or the server has turned out to be down."""
        self._worker.submit(self._send_all)
        while True:
            with suppress(TimeoutError):
                return self._worker.wait(_PATIENCE_SECONDS)
            try:
                self._check()
            except Exception as error:
                return self.report_outage(error)

    def close(self) -> None:
        """Stop sending. What has not been sent stays for whoever opens the folder next."""
        self._is_closed = True
        self._worker.cancel(self._send_all)
        with self._lock:
            self._close_file()
        with suppress(OSError):
            self._folder.rmdir()
