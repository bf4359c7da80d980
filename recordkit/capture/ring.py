"""The ring: the env's thread copies rows in, and a worker takes whole chunks out."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from recordkit._util.dtypes import DTYPE_NAMES, Key, key_name
from recordkit._util.worker import Worker
from recordkit.capture import transfer
from recordkit.capture.chunk import Block, Chunk, Spec
from recordkit.capture.tensors import dtype_name
from recordkit.errors import InputError

# A chunk that is not full leaves after this long, so a slow or stalled env is still recorded.
SEAL_SECONDS = 0.4
_MAX_ROWS = 8192
_DEFAULT_BUDGET = 32 << 20


# A row's keys, and which of them go through each device's transfer.
Plan = tuple[tuple[Key, ...], list[tuple[transfer.Transfer, list[Key]]]]


@dataclass(frozen=True)
class Limits:
    chunk_bytes: int = 8 << 20
    chunk_rows: int = 256
    max_default_budget: int = 512 << 20
    fixed_shapes: bool = False


class Ring:
    """Holds at most ``budget`` bytes per side (device and host). When full, ``write`` waits.

    The caller holds ``lock`` around ``write`` and ``flush``.
    """

    def __init__(
        self,
        worker: Worker,
        consume: Callable[[list[Block]], None],
        settle: Callable[[], None],
        budget: int | None,
        limits: Limits,
        lock: threading.RLock,
    ) -> None:
        self._lock = lock
        self.waited_seconds = 0.0
        self.allocated_bytes = 0
        self.specs: dict[Key, Spec] = {}
        self._limits = limits
        self._worker = worker
        self._consume = consume
        self._settle = settle
        self._asked_budget = budget
        self._budget = 0
        self._capacity = 0
        self._chunks = 0
        self._transfers: dict[torch.device, transfer.Transfer] = {}
        self._plans: dict[Any, Plan] = {}
        self._chunk: Chunk | None = None
        self._free: list[Chunk] = []
        self._released = threading.Condition()

    def write(self, note: Any, row: Mapping[Key, Any]) -> None:
        """Copy a row of values. ``note`` travels with it, on the host."""
        values = list(row.values())
        signature = (*row, *[(value.shape, value.dtype, value.device) for value in values])
        keys, groups = self._plans.get(signature) or self._plan(signature, row)
        chunk = self._chunk or self._acquire()
        free = chunk.free_slots
        try:
            for device, own_keys in groups:
                own = values if len(groups) == 1 else [row[key] for key in own_keys]
                device.write([next(free[key]) for key in own_keys], own)
            chunk.rows.append((keys, note))
        except BaseException:  # Ctrl-C included: the rows so far must stay aligned.
            chunk.rewind()
            raise
        if len(chunk.rows) >= self._capacity and chunk.is_full():
            self._seal()

    def flush(self) -> None:
        """Hand over what there is, and have the worker call ``settle`` after it. Never waits."""
        self._seal()
        self._worker.submit(self._settle)

    def _seal(self) -> None:
        """Hand the current chunk to the worker, however full. Never waits."""
        chunk = self._chunk
        if chunk is not None and chunk.rows:
            chunk.send()
            self._chunk = None
            nbytes = chunk.nbytes * min(len(chunk.rows), self._capacity) // self._capacity
            self._worker.submit(lambda: self._drain(chunk), nbytes)

    def free(self) -> None:
        """Give the memory back. Call it when the worker has finished."""
        with self._released:
            self._free, self._chunk, self.allocated_bytes, self._chunks = [], None, 0, 0

    def _drain(self, chunk: Chunk) -> None:
        try:
            self._consume(chunk.receive())
        finally:
            chunk.rows = []
            self._release(chunk)

    def _release(self, chunk: Chunk) -> None:
        with self._released:
            if chunk.specs is self.specs:
                self._free.append(chunk)
            else:
                self.allocated_bytes -= chunk.nbytes
            self._released.notify_all()

    def _seal_when_late(self) -> None:
        # The env's thread may hold the lock while it waits for this very worker.
        if self._lock.acquire(blocking=False):
            try:
                self.flush()
            finally:
                self._lock.release()
        else:
            self._worker.later(0.01, self._seal_when_late)

    def _acquire(self) -> Chunk:
        with self._released:
            while not self._free and not self._grow():
                started = time.perf_counter()
                self._released.wait()
                self.waited_seconds += time.perf_counter() - started
            # The newest first: it is warm, and those never needed take no memory on the CPU.
            self._free[-1].rewind()
            chunk = self._chunk = self._free.pop()
        self._worker.later(SEAL_SECONDS, self._seal_when_late)
        return chunk

    def _grow(self) -> bool:
        size = Chunk.size(self.specs, self._capacity)
        too_big = self.allocated_bytes and self.allocated_bytes + size > self._budget
        if too_big or self._chunks * self._limits.chunk_rows >= _MAX_ROWS:
            return False
        try:
            chunk = Chunk(self.specs, self._capacity, self._transfers)
        except (torch.OutOfMemoryError, MemoryError) as error:
            raise InputError(
                f"Out of memory while reserving the recorder's buffer of {self._budget:,} bytes. "
                "Record fewer sub-envs (envs=) or smaller frames (size=), or lower buffer_bytes."
            ) from error
        self.allocated_bytes += chunk.nbytes
        self._chunks += 1
        self._free.append(chunk)
        return True

    def _plan(self, signature: Any, row: Mapping[Key, Any]) -> Plan:
        specs = {key: Spec(tuple(v.shape), v.dtype, v.device) for key, v in row.items()}
        for key, new in specs.items() if self._limits.fixed_shapes else ():
            old = self.specs.get(key, new)
            if old[:2] != new[:2]:
                raise InputError(
                    f"{key_name(key).removeprefix('/first/')!r} was {old.dtype} {list(old.shape)} "
                    f"and is now {new.dtype} {list(new.shape)}. The steps before this one are "
                    "kept. Pad or cast the value, or leave it out with in_keys=."
                )
        if not self._capacity or any(self.specs.get(key) != spec for key, spec in specs.items()):
            self._lay_out(self.specs | specs)
        groups = [
            (each, own)
            for device, each in self._transfers.items()
            if (own := [key for key, spec in specs.items() if spec.device == device])
        ]
        plan = self._plans[signature] = (tuple(row), groups)
        return plan

    def budget_for(self, row_bytes: int) -> int:
        """The budget for rows of this size, or an error if they cannot fit."""
        budget = self._asked_budget or min(
            max(_DEFAULT_BUDGET, 8 * row_bytes), self._limits.max_default_budget
        )
        # By default, insist on room for one row to be written while another is read.
        if row_bytes * (1 if self._asked_budget else 2) > budget:
            raise InputError(
                f"One step takes {row_bytes:,} bytes, too much for the recorder's budget of "
                f"{budget:,}. Record fewer sub-envs (envs=[0, 1, 2, 3]), smaller frames (size=) "
                "or fewer keys (in_keys=), or raise buffer_bytes."
            )
        return budget

    def _lay_out(self, specs: dict[Key, Spec]) -> None:
        """Switch to chunks for a new set of keys. Old ones count until the worker is done."""
        for key, spec in specs.items():
            if dtype_name(spec.dtype) not in DTYPE_NAMES:
                raise InputError(f"{key_name(key)!r} is {spec.dtype}, which cannot be recorded.")
            if spec.device not in self._transfers:
                self._transfers[spec.device] = transfer.transfer_for(spec.device)
        row_bytes = max(sum(spec.nbytes for spec in specs.values()), 1)
        budget = self.budget_for(row_bytes)
        self._seal()
        with self._released:
            unused = [*self._free, *([self._chunk] if self._chunk else [])]
            self.allocated_bytes -= sum(chunk.nbytes for chunk in unused)
            del unused
            self._free, self._chunk, self._plans, self._chunks = [], None, {}, 0
            self.specs, self._budget = specs, budget
            rows = min(self._limits.chunk_bytes, budget // 4) // row_bytes
            self._capacity = max(1, min(rows, self._limits.chunk_rows))
            # Device memory is claimed now, so that a shortage shows at the first frame.
            if any(spec.device.type != "cpu" for spec in specs.values()):
                while self._grow():
                    pass
