"""The ring: the env's thread copies rows in, and the worker takes whole chunks out."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from recordkit._base.arrays import Value
from recordkit._base.dtypes import DTYPE_NAMES, Key, key_name
from recordkit._base.worker import Inbox, Worker
from recordkit.errors import InputError
from recordkit.tape.chunk import RESETS, STEPS, Chunk, Field, Rows, Table
from recordkit.tape.copiers import MisfitError

# A chunk that is not full leaves after this long, so a slow or stalled env is still recorded.
SEAL_SECONDS = 0.4
# The env's thread goes on in Python after it fills a chunk, and a worker that began at once would
# take the GIL from it. A little later that thread may well be in a renderer or a simulator.
_HEAD_START_SECONDS = 0.001
_CHUNKS = 4
_DEFAULT_BYTES = 32 << 20
_ROOMY_BYTES = 256 << 20

Fields = dict[Key, Field]


@dataclass(frozen=True)
class Limits:
    """The size of a ring. ``asked_bytes`` is the user's ``buffer_bytes``."""

    chunk_rows: int
    # What to tell a user whose env has to wait.
    advice: str = ""
    asked_bytes: int | None = None
    chunk_bytes: int = 8 << 20
    max_default_bytes: int = 512 << 20
    # A chunk costs the worker much the same however few its rows. To have this many, it may
    # outgrow chunk_bytes, and the ring its default size, up to _ROOMY_BYTES.
    wanted_rows: int = 0
    # A lone env resets now and then. A batch may have a reset at every step.
    steps_per_reset: int = 1

    def budget(self, row_bytes: int) -> int:
        """The bytes that a ring of such rows may take, or an error if they cannot fit."""
        roomy = min(_CHUNKS * self.wanted_rows * 2 * row_bytes, _ROOMY_BYTES)  # With a reset each.
        default = min(max(_DEFAULT_BYTES, 4 * row_bytes, roomy), self.max_default_bytes)
        budget = self.asked_bytes or default
        # By default, insist on room for one row to be written while another is read.
        if row_bytes * (1 if self.asked_bytes else 2) > budget:
            raise InputError(
                f"One step takes {row_bytes:,} bytes, too much for the recorder's budget of "
                f"{budget:,}. Record fewer sub-envs (envs=[0, 1, 2, 3]), smaller frames (size=) "
                "or fewer keys (in_keys=), or raise buffer_bytes. Under record(), the episodes "
                "have episode_envs= and episode_keys=."
            )
        return budget


class Reader(Protocol):
    """The worker's side of a ring."""

    def reserve(self, steps: Fields, resets: Fields, ring_bytes: int) -> None:
        """Raise if a ring for these keys, and what follows from it, is too large."""

    def read(self, steps: Rows, resets: Rows) -> None: ...

    def settle(self) -> None:
        """Finish what ``read`` put off. It follows every row within about ``SEAL_SECONDS``."""


class Ring:
    """A few chunks, used in turn. When all are waiting for the worker, a write waits too.

    Handing a chunk over is one assignment, to ``_sealed``, and whatever follows it may be repeated
    or left to the next call. So a Ctrl-C loses no row. The caller holds ``lock``.
    """

    def __init__(
        self, reader: Reader, limits: Limits, worker: Worker, inbox: Inbox, lock: threading.RLock
    ) -> None:
        self.waited_seconds = 0.0
        self.nbytes = 0
        self.fields: tuple[Fields, Fields] = ({}, {})
        self._reader = reader
        self._limits = limits
        self._worker = worker
        self._inbox = inbox
        self._lock = lock
        self._transfers: dict[Any, Any] = {}
        self._chunks: list[Chunk] = []
        self._row_bytes = [0, 0]
        self._open: Chunk | None = None
        # How many chunks have ever been handed over, and how many the worker has finished.
        self._sealed = self._drained = 0
        # Each job for the worker, with the number of chunks that come before it.
        self._jobs: deque[tuple[int, Callable[[], object]]] = deque()
        self._progress = threading.Lock()
        self._started = time.perf_counter()

    def write_step(
        self, keys: Sequence[Key], values: Sequence[Any], row_info: tuple[Any, ...]
    ) -> None:
        """Copy a row, or raise ``MisfitError`` if the ring must first be made to ``fit`` it."""
        if (self._open or self._acquire())[STEPS].write(keys, values, row_info):
            self._seal(can_wait=True)

    def write_reset(
        self, keys: Sequence[Key], values: Sequence[Any], row_info: tuple[Any, ...]
    ) -> None:
        """The same for a reset. Its info begins with the number of steps before it in the chunk."""
        steps, resets = self._open or self._acquire()
        if resets.write(keys, values, (len(steps.row_infos), *row_info)):
            self._seal(can_wait=True)

    def write_steps(
        self, values: Mapping[Key, Value], row_infos: Sequence[tuple[Any, ...]]
    ) -> None:
        """Copy values ``[rows, ...]`` that the ring has been made to fit."""
        start = 0
        while start < len(row_infos):
            table = self._acquire().steps
            rows = slice(start, start + table.capacity - len(table.row_infos))
            table.write_rows({key: value[rows] for key, value in values.items()}, row_infos[rows])
            start = rows.stop

    def fit(self, table: int, fields: Fields) -> None:
        """Make sure that a table has these columns. New chunks wait for the old ones to drain."""
        self._open = None  # So that the next write checks whether the chunk is full.
        if self._chunks and fields.items() <= self.fields[table].items():
            return
        for key, field in fields.items():
            form = field.form
            if form.dtype not in DTYPE_NAMES and form.dtype != "object":
                raise InputError(f"{key_name(key)!r} is {form.dtype}, which cannot be recorded.")
            if form.device is not None and form.device not in self._transfers:
                from recordkit.tape import transfer

                self._transfers[form.device] = transfer.transfer_for(form.device)
        tables = list(self.fields)
        tables[table] = tables[table] | fields
        self._lay_out(*tables)

    def _lay_out(self, steps: Fields, resets: Fields) -> None:
        limits = self._limits
        step_bytes, reset_bytes = (sum(f.nbytes for f in each.values()) for each in (steps, resets))
        budget = limits.budget(max(step_bytes, reset_bytes))
        # Until there is a step, one is taken to be as large as a reset.
        row_bytes = max(step_bytes, reset_bytes, 1) + reset_bytes // limits.steps_per_reset
        rows = max(limits.chunk_bytes // row_bytes, limits.wanted_rows)
        rows = max(min(rows, budget // _CHUNKS // row_bytes, limits.chunk_rows), 1)
        reset_rows = max(rows // limits.steps_per_reset, 1)
        chunk_bytes = max(rows * step_bytes + reset_rows * reset_bytes, 1)
        count = max(min(_CHUNKS, budget // chunk_bytes), 1)
        ring_bytes = count * chunk_bytes
        self._reader.reserve(steps, resets, ring_bytes if steps else count * rows * row_bytes)
        self._seal()
        self._wait_until(lambda: self._drained == self._sealed)
        self._open, self._chunks, self.nbytes = None, [], 0
        try:
            chunks = [
                Chunk(
                    Table(steps, rows, self._transfers), Table(resets, reset_rows, self._transfers)
                )
                for _ in range(count)
            ]
        except MemoryError as error:
            raise InputError(
                f"Out of memory while reserving the recorder's buffer of {budget:,} bytes. "
                "Record fewer sub-envs (envs=) or smaller frames (size=), or lower buffer_bytes."
            ) from error
        self.fields, self._row_bytes = (steps, resets), [step_bytes, reset_bytes]
        self._chunks, self.nbytes = chunks, ring_bytes

    @property
    def queued_bytes(self) -> int:
        """The size of the rows that wait for the worker."""
        chunks = self._chunks
        waiting = [chunks[n % len(chunks)] for n in range(self._drained, self._sealed) if chunks]
        return sum(
            len(chunk[table].row_infos) * self._row_bytes[table]
            for chunk in waiting
            for table in (STEPS, RESETS)
        )

    def flush(self) -> None:
        """Hand over what there is, and have the worker ``settle`` after it. Never waits."""
        self._seal()
        self._worker.submit(self._reader.settle, inbox=self._inbox)

    def after_rows(self, job: Callable[[], object]) -> None:
        """The worker runs ``job`` once it has read the rows so far, and ``settle`` soon after."""
        self._seal()
        self._jobs.append((self._sealed, job))
        self._worker.submit(self._run_jobs, inbox=self._inbox)
        self._worker.later(SEAL_SECONDS, self._flush_when_late, self._inbox)

    def _run_jobs(self) -> None:
        while self._jobs and self._jobs[0][0] <= self._drained:
            try:
                self._jobs.popleft()[1]()
            except Exception as error:
                self._inbox.fail(error)

    def close(self) -> None:
        """Give the memory back. Call it when the worker has finished."""
        self._worker.cancel(self._flush_when_late)
        self._open, self._chunks, self.nbytes = None, [], 0

    def _current(self) -> Chunk | None:
        """The chunk whose turn it is, unless the worker still has it."""
        if self._sealed - self._drained >= len(self._chunks):
            return None
        return self._chunks[self._sealed % len(self._chunks)]

    def _acquire(self) -> Chunk:
        """A chunk with room for a step and a reset."""
        if not self._chunks:
            raise MisfitError
        chunk = self._current()
        if chunk is not None and any(len(table.row_infos) == table.capacity for table in chunk):
            self._seal()
        while (chunk := self._current()) is None:
            self._wait_for_room()
        if self._open is not chunk:
            self._worker.later(SEAL_SECONDS, self._flush_when_late, self._inbox)
            self._open = chunk
        return chunk

    def _seal(self, *, can_wait: bool = False) -> None:
        self._open, chunk = None, self._current()
        if chunk is not None and (chunk.steps.row_infos or chunk.resets.row_infos):
            for table in chunk:
                table.send()
            self._sealed += 1
        if can_wait and self._sealed - self._drained == 1:
            self._worker.later(_HEAD_START_SECONDS, self._drain, self._inbox)
        else:
            self._ask_worker()

    def _ask_worker(self) -> None:
        for _ in range(self._sealed - self._drained):
            self._worker.submit(self._drain, inbox=self._inbox)

    def _wait_until(self, is_ready: Callable[[], object]) -> None:
        self._ask_worker()
        while not is_ready():
            self._progress.acquire()

    def _wait_for_room(self) -> None:
        started = time.perf_counter()
        self._wait_until(self._current)
        now = time.perf_counter()
        self.waited_seconds += now - started
        # A very fast env waits a little whatever is done, since it leaves the worker no GIL.
        if self.waited_seconds > max(1.0, (now - self._started) / 3):
            problem = "The env is waiting for the recorder, which drops nothing."
            self._inbox.warn_once("slow", f"{problem} {self._limits.advice}")

    def _drain(self) -> None:
        if self._drained == self._sealed:
            return
        self._run_jobs()
        chunk = self._chunks[self._drained % len(self._chunks)]
        try:
            self._reader.read(chunk.steps.receive(), chunk.resets.receive())
        except BaseException as error:
            self._inbox.fail(error)  # Now, so that whoever waits for this chunk hears of it.
        for table in chunk:
            table.clear()
        self._drained += 1
        if self._progress.locked():
            self._progress.release()

    def _flush_when_late(self) -> None:
        # The env's thread may hold the lock while it waits for this very worker.
        if not self._lock.acquire(blocking=False):
            self._worker.later(0.01, self._flush_when_late, self._inbox)
            return
        try:
            self.flush()
        finally:
            self._lock.release()
