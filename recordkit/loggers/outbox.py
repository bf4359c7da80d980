"""What a server has yet to receive. It waits on disk, so an outage costs no memory."""

from __future__ import annotations

import io
import json
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from recordkit._base.journal import read_lines
from recordkit._base.names import naming
from recordkit._base.worker import Inbox, Worker

FOLDER = "outbox"
BATCH_SECONDS = 1.0
RETRY_SECONDS = 5.0
# How long a flush waits before it asks whether the server is still there.
_PATIENCE_SECONDS = 2.0
_FILE_BYTES = 128 << 10

Entry = dict[str, Any]


class Outbox:
    """A queue on disk of what a server has yet to receive, with a thread that sends it.

    Entries are lines in numbered files, and a file is deleted once it has been sent.

    Args:
        folder: where the files wait.
        send: sends entries. It must be safe to repeat: a file sent in part is sent again whole.
        check: raises, quickly, if the server cannot be reached.
        describe: the warning for an outage, given its error.
        inbox: where that warning goes.
    """

    def __init__(
        self,
        folder: Path,
        send: Callable[[list[Entry]], None],
        check: Callable[[], None],
        describe: Callable[[Exception], str],
        inbox: Inbox,
    ) -> None:
        self._folder, self._send, self._check, self._describe = folder, send, check, describe
        self._inbox = inbox
        self._worker = Worker("outbox", inbox)
        self._lock = threading.Lock()
        self._file: io.FileIO | None = None
        self._size = 0
        self._is_down = self._is_closed = False
        self._outages = 0
        left = [int(path.stem) for path in folder.glob("*.jsonl") if path.stem.isdecimal()]
        # The files from the first number up to the second are waiting.
        self._oldest, self._next = min(left, default=0), max(left, default=-1) + 1
        if left:
            self._worker.later(BATCH_SECONDS, self._send_all)

    @property
    def is_empty(self) -> bool:
        return self._oldest == self._next

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:012d}.jsonl"

    def put(self, entry: Entry) -> None:
        line = json.dumps(entry).encode() + b"\n"
        with self._lock:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file, self._size = io.FileIO(self._path(self._next), "a"), 0
                self._next += 1
                self._worker.later(BATCH_SECONDS, self._send_all)
            try:
                written = self._file.write(line)
                while written < len(line):
                    written += self._file.write(line[written:])
            except OSError:
                self._end_file()  # Nothing may follow a torn line.
                with naming(self._path(self._next - 1)):
                    raise
            self._size += written
            if self._size > _FILE_BYTES:
                self._end_file()

    def _end_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _send_all(self) -> None:
        if self.is_empty or self._is_closed:
            return
        try:
            self._check()
            with self._lock:
                self._end_file()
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
        """What has not been sent stays for whoever opens the folder next."""
        self._is_closed = True
        self._worker.cancel(self._send_all)
        with self._lock:
            self._end_file()
        with suppress(OSError):
            self._folder.rmdir()
