"""The ring: the env's thread copies rows in, and the worker reads them a chunk at a time."""

from __future__ import annotations

import bisect
import math
import operator
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from recordkit._base.arrays import Form, Value, form_of
from recordkit._base.dtypes import DTYPE_NAMES, Array, Key, key_name
from recordkit._base.worker import Inbox, Job, Worker
from recordkit.errors import InputError
from recordkit.store.format import CHANGES, START
from recordkit.tape.batch import KIND, POSITION, Columns
from recordkit.tape.source import Keys, Row

if TYPE_CHECKING:
    from recordkit.tape.transfer import Transfer

# The rows of a chunk that is not full are read after this long, so a slow env is recorded too.
SEAL_SECONDS = 0.4
# The env's thread goes on in Python after it fills a chunk, and a worker that began at once would
# take the GIL from it. A little later that thread may well be in a renderer or a simulator.
_HEAD_START_SECONDS = 0.001
_CHUNKS = 4
_DEFAULT_BYTES = 32 << 20
_FEW_ROWS, _MANY_ROWS, _LARGE_CHUNK_BYTES = 32, 256, 20 << 20
_ROOMY_BYTES = 256 << 20
# numpy lets go of the GIL to copy more elements than this. That hands it to the worker, and the env
# then waits far longer to get it back than the copy takes. A memoryview keeps it.
NUMPY_KEEPS_GIL = 500
_ALIGNMENT = 64
# Columns below this size cross to the host together, whole. Larger ones go alone, as far as used.
_SMALL_COLUMN = 1 << 20
# If a reset's value has this many bytes, only the lanes that were reset are copied.
_WORTH_PICKING = 128 << 10
# What a Python object is taken to cost, since its size is not known in advance. A start or a note
# on a world costs less, because most of their cells share one of a few short texts.
_OBJECT_BYTES, _REPLAY_BYTES = 4096, 32

Forms = dict[Key, Form]


def value_bytes(key: Key, form: Form) -> int:
    """The room that one row of a key takes."""
    dtype = form.numpy_dtype
    object_bytes = _REPLAY_BYTES if key[-2:] in (START, CHANGES) else _OBJECT_BYTES
    return math.prod(form.shape) * (object_bytes if dtype.hasobject else dtype.itemsize)


def row_bytes(forms: Forms) -> int:
    return sum(value_bytes(key, form) for key, form in forms.items())


class Count(NamedTuple):
    """A step's number on the env's clock and in the run, and the frames that each step adds."""

    env_step: int = 0
    global_step: int = 0
    frames: int = 0

    def after(self, steps: int) -> Count:
        return Count(self.env_step + steps, self.global_step + steps * self.frames, self.frames)


class Rows(NamedTuple):
    """Some rows of a table, on the host. They are valid until their chunk is used again."""

    columns: Columns
    env_step: Array
    global_step: Array


class Table:
    """The steps of a chunk, or its resets: a column for each key.

    A row exists once ``rows`` counts it, so a write that is interrupted leaves nothing behind. Only
    the env's thread changes ``rows``, and the worker may read the rows below it at any time.

    Rows come in runs, which have the same keys and follow each other with no step between. So
    nothing but its values is written for a row.
    """

    def __init__(self, forms: Forms, capacity: int, transfers: Mapping[object, Transfer]) -> None:
        self.forms = forms
        self.capacity = capacity
        self.transfers = transfers
        # The columns that the env's thread writes, on the host or on a device.
        self.columns: dict[Key, Value] = {}
        self._host: dict[Key, Array] = {}
        self._extents: dict[Key, slice] = {}
        self._buffers: dict[Transfer, tuple[Value, Value]] = {}
        self.clear()
        for key, form in forms.items():
            if form.device is None:  # numpy's zeros take no memory until they are written to.
                zeros = np.zeros((capacity, *form.shape), form.numpy_dtype)
                self.columns[key] = self._host[key] = zeros
        for device in {form.device for form in forms.values()} - {None}:
            self._allocate(transfers[device])

    def _allocate(self, transfer: Transfer) -> None:
        import torch

        forms = {key: form for key, form in self.forms.items() if form.device == transfer.device}
        end = 0
        for size, key in sorted((value_bytes(key, form), key) for key, form in forms.items()):
            start = end + -end % _ALIGNMENT
            end = start + size * self.capacity
            self._extents[key] = slice(start, end)
        # Ordinary tensors, even under inference_mode: they outlive it.
        with torch.inference_mode(False):
            try:
                buffer, mirror = self._buffers[transfer] = transfer.allocate(end)
            except torch.OutOfMemoryError as error:
                raise MemoryError(str(error)) from error
            for key, form in forms.items():
                extent, shape = self._extents[key], (self.capacity, *form.shape)
                self.columns[key] = buffer[extent].view(getattr(torch, form.dtype)).view(shape)
                self._host[key] = mirror.numpy()[extent].view(form.numpy_dtype).reshape(shape)

    def clear(self) -> None:
        self.rows = 0
        # The keys of the latest run, and for each run its first row, keys and count.
        self.keys: Keys | None = None
        self._runs: list[tuple[int, Keys, Count]] = []

    def begin_run(self, keys: Keys, count: Count | None = None) -> None:
        """Say which keys the coming rows have and, for steps, the count of the first of them."""
        if self._runs:
            first_row, latest_keys, latest_count = self._runs[-1]
            is_next = count is None or latest_count.after(self.rows - first_row) == count
            if latest_keys == keys and is_next:
                self.keys = keys
                return
        self.keys = None
        self._runs.append((self.rows, keys, count or Count()))
        self.keys = keys

    def fits(self, row: Row) -> bool:
        """Whether each of the arrays, or tensors on a device, has a column of its form."""
        for key, value in row.items():
            column = self.columns.get(key)
            if column is None or value.shape != column.shape[1:] or value.dtype != column.dtype:
                return False
            if key in self._extents and value.device != column.device:
                return False
        return True

    def write(self, row: Row, lanes: Array | None = None) -> None:
        """Copy a row that ``fits``. With ``lanes``, only those lanes of large values are copied."""
        index, queued = self.rows, defaultdict(list)
        for key, value in row.items():
            column = self.columns[key]
            if key in self._extents:
                queued[self.forms[key].device].append((column[index], value))
            elif lanes is not None and key[0] and value.nbytes >= _WORTH_PICKING:
                column[index, lanes] = value[lanes]
            elif value.size > NUMPY_KEEPS_GIL and is_plain_memory(value):
                column[index].data.cast("B")[:] = value.data.cast("B")
            else:  # A bare index would store a 0-d array of objects as one object.
                column[index, ...] = value
        for device, copies in queued.items():
            self.transfers[device].write(copies)
        self.rows = index + 1

    def write_block(self, block: Row, length: int) -> None:
        """Copy values ``[length, ...]``. The caller has checked the forms and the room."""
        rows, queued = slice(self.rows, self.rows + length), defaultdict(list)
        for key, value in block.items():
            if key in self._extents:
                queued[self.forms[key].device].append((self.columns[key][rows], value))
            else:
                self.columns[key][rows] = value
        for device, copies in queued.items():
            self.transfers[device].write(copies)
        self.rows = rows.stop

    def read(self, start: int, stop: int) -> Rows:
        """On the worker: return the rows, after waiting for any on a device to reach the host."""
        if start == stop:
            return Rows(Columns(), np.zeros(0, np.int64), np.zeros(0, np.int64))
        self._bring_to_host(start, stop)
        first_row = operator.itemgetter(0)
        first = bisect.bisect_right(self._runs, start, key=first_row) - 1
        last = bisect.bisect_left(self._runs, stop, key=first_row)
        first_rows, keys_of_runs, counts = zip(*self._runs[first:last], strict=True)
        lengths = np.diff([start, *first_rows[1:], stop])
        offsets = np.arange(start, stop) - np.repeat(first_rows, lengths)
        env_step, global_step, frames = np.array(counts, np.int64).repeat(lengths, 0).T

        numbers = {keys: number for number, keys in enumerate(dict.fromkeys(keys_of_runs))}
        run_numbers, key_sets = [numbers[keys] for keys in keys_of_runs], list(map(set, numbers))
        columns = Columns()
        for key in self.forms:
            has_key = [key in keys for keys in key_sets]
            if all(has_key):
                columns.values[key] = self._host[key][start:stop]
            elif any(has_key):
                present = np.take(has_key, run_numbers).repeat(lengths)
                columns.put(key, self._host[key][start:stop], present)
        return Rows(columns, env_step + offsets, global_step + offsets * frames)

    def _bring_to_host(self, start: int, stop: int) -> None:
        arrivals = []
        for transfer, (buffer, mirror) in self._buffers.items():
            parts, small_end = [], 0
            for key, extent in self._extents.items():
                if self.forms[key].device != transfer.device:
                    continue
                if extent.stop - extent.start < _SMALL_COLUMN:
                    small_end = max(small_end, extent.stop)
                else:
                    size = value_bytes(key, self.forms[key])
                    parts.append(slice(extent.start + start * size, extent.start + stop * size))
            if small_end:
                parts.append(slice(0, small_end))
            arrivals.append(transfer.start(buffer, mirror, parts))
        for wait in arrivals:
            wait()


def is_plain_memory(array: Array) -> bool:
    """Whether a memoryview can copy the array as bytes."""
    return array.dtype.kind in "biuf" and array.dtype.isnative and array.flags.c_contiguous


class Chunk(NamedTuple):
    """Room for some steps and resets. Each has its own table, so the steps are one block."""

    steps: Table
    resets: Table


STEPS, RESETS = 0, 1  # The indices of a chunk's tables.


@dataclass(frozen=True)
class Limits:
    """The size of a ring. ``asked_bytes`` is the user's ``buffer_bytes``."""

    chunk_rows: int
    # What to tell a user whose env has to wait.
    advice: str = ""
    asked_bytes: int | None = None
    chunk_bytes: int = 8 << 20
    max_default_bytes: int = 512 << 20
    # A chunk costs the worker much the same however few its rows are. With this set, a chunk may
    # outgrow chunk_bytes to have enough rows, and the ring may grow to _ROOMY_BYTES.
    prefers_many_rows: bool = False
    # A lone env resets now and then. A batch may have a reset at every step.
    steps_per_reset: int = 1

    def wanted_rows(self, row_bytes: int) -> int:
        enough = min(_MANY_ROWS, _LARGE_CHUNK_BYTES // max(row_bytes, 1))
        return max(enough, _FEW_ROWS) if self.prefers_many_rows else 0

    def budget(self, row_bytes: int) -> int:
        """The bytes that a ring of such rows may take, or an error if they cannot fit."""
        roomy = _CHUNKS * self.wanted_rows(row_bytes) * 2 * row_bytes  # With a reset each.
        default = max(_DEFAULT_BYTES, 4 * row_bytes, min(roomy, _ROOMY_BYTES))
        default = min(default, self.max_default_bytes)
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

    def reserve(self, steps: Forms, resets: Forms, ring_bytes: int) -> None:
        """Raise if a ring for these keys, and what follows from it, is too large."""

    def read(self, steps: Rows, resets: Rows) -> None: ...

    def settle(self) -> None:
        """Finish what ``read`` put off. It is called within about ``SEAL_SECONDS`` of any row."""


class _Place(NamedTuple):
    """A point in a ring's rows: the chunks before it, and the next chunk's steps and resets."""

    chunks: int
    steps: int
    resets: int


class Ring:
    """A few chunks, used in turn. When all are waiting for the worker, a write waits too.

    The env's thread owns the counts of rows written and chunks handed over, and the worker those of
    what it has read. So neither takes a lock, and a Ctrl-C loses no row.

    ``on_change`` is called when whoever writes straight into the open chunk must ask for it again.

    A timer has the rows of a chunk read before it is full. It is started once a row exists, since
    a copy may outlast it. It calls ``on_change`` before it reads, so whoever writes straight into
    the chunk need start it again only after that call.
    """

    def __init__(
        self, reader: Reader, limits: Limits, worker: Worker, inbox: Inbox, on_change: Job
    ) -> None:
        self.waited_seconds = 0.0
        self.nbytes = 0
        self.forms: tuple[Forms, Forms] = ({}, {})
        self._reader = reader
        self._limits = limits
        self._worker = worker
        self._inbox = inbox
        self._on_change = on_change
        self._transfers: dict[object, Transfer] = {}  # By device.
        self._chunks: list[Chunk] = []
        # How many chunks have ever been handed over, and the steps in them.
        self._sealed = self._sealed_steps = 0
        # How far the worker has read.
        self._read = _Place(0, 0, 0)
        self._jobs: deque[tuple[_Place, Job]] = deque()
        self._progress = threading.Lock()  # A signal: the worker releases it whenever it has read.
        self._started = time.perf_counter()

    # The env's side.

    def open_chunk(self) -> Chunk:
        """The chunk to write into, which has room for a step and a reset."""
        chunk = self._current()
        if chunk is not None and (
            chunk.steps.rows == chunk.steps.capacity or chunk.resets.rows == chunk.resets.capacity
        ):
            self._seal(can_wait=True)
        while (chunk := self._current()) is None:
            self._wait_for_room()
        return chunk

    def write_step(self, row: Row, count: Count) -> None:
        """Copy a row of arrays, and of tensors on a device."""
        table = self._chunk_for(STEPS, row).steps
        table.begin_run(tuple(row), count)
        table.write(row)
        self.start_timer()

    def write_event(self, kind: int, row: Row, lanes: Array | None = None) -> None:
        """Copy a reset or a gap. With ``lanes``, only those lanes of large values are needed."""
        position = np.array(0)
        row = row | {KIND: np.array(kind), POSITION: position}
        steps, resets = self._chunk_for(RESETS, row)
        position[()] = steps.rows
        resets.begin_run(tuple(row))
        resets.write(row, lanes)
        self.start_timer()

    def write_block(self, block: Row, length: int, count: Count) -> None:
        """Copy steps that follow each other, as values ``[length, ...]``."""
        start, first = 0, {key: value[0, ...] for key, value in block.items()}
        while start < length:
            table = self._chunk_for(STEPS, first).steps
            stop = min(start + table.capacity - table.rows, length)
            table.begin_run(tuple(block), count.after(start))
            table.write_block(
                {key: value[start:stop] for key, value in block.items()}, stop - start
            )
            start = stop
        self.start_timer()

    def _chunk_for(self, table: int, row: Row) -> Chunk:
        if not (self._chunks and self._chunks[0][table].fits(row)):
            self._add_columns(table, {key: form_of(value) for key, value in row.items()})
        return self.open_chunk()

    def _add_columns(self, table: int, forms: Forms) -> None:
        for key, form in forms.items():
            if form.dtype not in DTYPE_NAMES and form.dtype != "object":
                raise InputError(f"{key_name(key)!r} is {form.dtype}, which cannot be recorded.")
            if form.device is not None and form.device not in self._transfers:
                from recordkit.tape import transfer

                self._transfers[form.device] = transfer.transfer_for(form.device)
        tables = list(self.forms)
        tables[table] = tables[table] | forms
        self._make_chunks(*tables)

    def _make_chunks(self, steps: Forms, resets: Forms) -> None:
        """Make new chunks, once the worker has finished with the old ones."""
        limits, step_bytes, reset_bytes = self._limits, row_bytes(steps), row_bytes(resets)
        budget = limits.budget(max(step_bytes, reset_bytes))
        # Until there is a step, one is taken to be as large as a reset.
        pair_bytes = max(step_bytes, reset_bytes, 1) + reset_bytes // limits.steps_per_reset
        rows = max(limits.chunk_bytes // pair_bytes, limits.wanted_rows(pair_bytes))
        rows = max(min(rows, budget // _CHUNKS // pair_bytes, limits.chunk_rows), 1)
        reset_rows = max(rows // limits.steps_per_reset, 1)
        chunk_bytes = max(rows * step_bytes + reset_rows * reset_bytes, 1)
        count = max(min(_CHUNKS, budget // chunk_bytes), 1)
        ring_bytes, transfers = count * chunk_bytes, self._transfers
        self._reader.reserve(steps, resets, ring_bytes if steps else count * rows * pair_bytes)
        self._seal()
        self._wait_until(lambda: self._read.chunks == self._sealed)
        self._chunks, self.nbytes, self.forms = [], 0, (dict(steps), dict(resets))
        try:
            chunks = [
                Chunk(Table(steps, rows, transfers), Table(resets, reset_rows, transfers))
                for _ in range(count)
            ]
        except MemoryError as error:
            raise InputError(
                f"Out of memory while reserving the recorder's buffer of {budget:,} bytes. "
                "Record fewer sub-envs (envs=) or smaller frames (size=), or lower buffer_bytes."
            ) from error
        self._chunks, self.nbytes = chunks, ring_bytes

    def _current(self) -> Chunk | None:
        """The chunk whose turn it is, unless the worker still has it."""
        chunks, sealed = self._chunks, self._sealed
        return None if sealed - self._read.chunks >= len(chunks) else chunks[sealed % len(chunks)]

    def _seal(self, *, can_wait: bool = False) -> None:
        """Hand the open chunk over, if it has any row."""
        self._on_change()
        chunk = self._current()
        if chunk is not None and (chunk.steps.rows or chunk.resets.rows):
            self._sealed_steps += chunk.steps.rows
            self._sealed += 1
        if can_wait and self._sealed - self._read.chunks == 1:
            self._worker.later(_HEAD_START_SECONDS, self._read_chunk, self._inbox)
        else:
            self._ask_worker()

    def _ask_worker(self) -> None:
        for _ in range(self._sealed - self._read.chunks):
            self._worker.submit(self._read_chunk, inbox=self._inbox)

    def _wait_until(self, is_ready: Job) -> None:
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

    # These may be called on any thread.

    @property
    def has_columns(self) -> bool:
        return bool(self._chunks)

    @property
    def step_count(self) -> int:
        """How many steps have ever been written."""
        return self._sealed_steps + self._written().steps

    @property
    def queued_bytes(self) -> int:
        """The size of the full chunks that wait for the worker."""
        return (self._sealed - self._read.chunks) * self.nbytes // max(len(self._chunks), 1)

    def _written(self) -> _Place:
        while True:
            sealed, chunk = self._sealed, self._current()
            if chunk is None:
                return _Place(sealed, 0, 0)
            steps, resets = chunk.steps.rows, chunk.resets.rows
            if (sealed, steps) == (self._sealed, chunk.steps.rows):  # Else the env has moved on.
                return _Place(sealed, steps, resets)

    def flush(self) -> None:
        """Have the worker read the rows so far, and then ``settle``. Never waits."""
        self.after_rows(self._reader.settle)

    def after_rows(self, job: Job) -> None:
        """Have the worker run ``job`` after the rows so far, and ``settle`` soon after that."""
        place = self._written()
        self._jobs.append((place, job))
        self._worker.submit(lambda: self._read_until(place), inbox=self._inbox)
        self.start_timer()

    def start_timer(self) -> None:
        """Have the rows so far read, and settled, within ``SEAL_SECONDS``."""
        self._worker.later(SEAL_SECONDS, self._read_when_late, self._inbox)

    def close(self) -> None:
        """Give the memory back. Call it when the worker has finished."""
        self._worker.cancel(self._read_when_late)
        self._sealed_steps = self.step_count
        self._chunks, self.nbytes = [], 0

    # The worker's side.

    def _read_when_late(self) -> None:
        self._on_change()
        self._read_until(self._written())
        self._reader.settle()

    def _read_chunk(self) -> None:
        self._read_until(_Place(min(self._read.chunks + 1, self._sealed), 0, 0))

    def _read_until(self, place: _Place) -> None:
        """Read the rows before ``place``, and run each job among them where it belongs."""
        while self._jobs and self._jobs[0][0] <= place:
            before_job, job = self._jobs.popleft()
            self._read_rows(before_job)
            try:
                job()
            except Exception as error:
                self._inbox.fail(error)
        self._read_rows(place)

    def _read_rows(self, place: _Place) -> None:
        while self._read < place and (chunks := self._chunks):
            start = self._read
            chunk = chunks[start.chunks % len(chunks)]
            is_to_end = start.chunks < place.chunks
            stop = _Place(start.chunks, chunk.steps.rows, chunk.resets.rows) if is_to_end else place
            try:
                if stop > start:
                    self._pass_to_reader(chunk, start, stop)
            except BaseException as error:
                self._inbox.fail(error)  # Now, so that whoever waits for this chunk hears of it.
            if is_to_end:
                for table in chunk:
                    table.clear()
            self._read = _Place(start.chunks + 1, 0, 0) if is_to_end else stop
            if self._progress.locked():
                self._progress.release()

    def _pass_to_reader(self, chunk: Chunk, start: _Place, stop: _Place) -> None:
        resets = chunk.resets.read(start.resets, stop.resets)
        if POSITION in resets.columns.values:
            resets.columns.values[POSITION] = resets.columns.values[POSITION] - start.steps
        self._reader.read(chunk.steps.read(start.steps, stop.steps), resets)
