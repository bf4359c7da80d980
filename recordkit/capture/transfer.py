"""Brings a chunk from its device to the host. This is all that differs between devices."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from recordkit._util.dtypes import Array

Arrival = Callable[[], None]
_NUMPY_TYPES = (torch.uint8, torch.float32, torch.float64)
_WORTH_PICKING = 128 << 10

# Unlike a torch or numpy copy, this keeps the GIL. Letting go of it for a few microseconds would
# hand it to the worker, and the env would then wait far longer to get it back.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


def copy_into(slot: torch.Tensor, value: torch.Tensor) -> None:
    """``slot.copy_(value)`` on one thread: torch's pool would queue behind the encoder."""
    if slot.is_cpu and value.dtype in _NUMPY_TYPES:
        np.copyto(slot.numpy(), value.numpy(force=True))
    else:
        slot.copy_(value.detach())


class SomeLanes:
    """A value on the host, of which only ``lanes`` are copied. The rest of its slot is stale."""

    __slots__ = ("_lanes", "_value", "device", "dtype", "shape")

    def __init__(self, value: torch.Tensor, lanes: Array) -> None:
        self._value, self._lanes = value, lanes
        self.shape, self.dtype, self.device = value.shape, value.dtype, value.device

    @staticmethod
    def suits(value: Any) -> bool:
        is_plain = type(value) is torch.Tensor and value.is_cpu and value.dtype in _NUMPY_TYPES
        return is_plain and value.nbytes >= _WORTH_PICKING

    def fill(self, slot: torch.Tensor) -> None:
        slot.numpy()[self._lanes] = self._value.numpy(force=True)[self._lanes]


class Transfer:
    """The CPU: the chunk is already where the worker can read it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A zeroed buffer on the device, and its mirror on the host."""
        # numpy's zeros take no memory until they are written to.
        pages: Array = np.zeros(nbytes + 64, np.uint8)
        start = -pages.ctypes.data % 64
        buffer = torch.from_numpy(pages[start : start + nbytes])
        return buffer, buffer

    def write(self, slots: list[torch.Tensor], values: list[Any]) -> None:
        """Copy each value into its slot. One that is not a tensor does that itself, in ``fill``."""
        for slot, value in zip(slots, values, strict=True):
            if type(value) is torch.Tensor and value.is_contiguous() and _is_plain(value):
                _memmove(slot.data_ptr(), value.data_ptr(), value.nbytes)
            elif isinstance(value, torch.Tensor):
                copy_into(slot, value)
            else:
                value.fill(slot)

    def start(self, buffer: torch.Tensor, mirror: torch.Tensor, parts: Sequence[slice]) -> Arrival:
        """Begin to copy ``parts``, without waiting. The worker calls the result to wait."""
        return lambda: None


def _is_plain(value: torch.Tensor) -> bool:
    """Whether its bytes are its values, with no lazy conjugation or negation."""
    return not (value.is_conj() or value.is_neg())


class PlainTransfer(Transfer):
    """Any other device, such as MPS: one blocking copy per chunk."""

    def write(self, slots: list[torch.Tensor], values: list[Any]) -> None:
        targets, sources = [], []
        for slot, value in zip(slots, values, strict=True):
            if isinstance(value, torch.Tensor):
                targets.append(slot)
                sources.append(value.detach() if value.requires_grad else value)
            else:
                value.fill(slot)
        if targets:
            torch._foreach_copy_(targets, sources)

    def allocate(self, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        buffer = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        return buffer, super().allocate(nbytes)[1]

    def start(self, buffer: torch.Tensor, mirror: torch.Tensor, parts: Sequence[slice]) -> Arrival:
        for part in parts:
            mirror[part].copy_(buffer[part])
        return lambda: None


class CudaTransfer(PlainTransfer):
    """Copies into pinned memory on a side stream, ordered by events."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._writer = torch.cuda.current_stream(device)

    def allocate(self, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        self._follow_stream()
        buffer = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        buffer.record_stream(self._side)
        return buffer, torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def write(self, slots: list[torch.Tensor], values: list[Any]) -> None:
        self._follow_stream()
        super().write(slots, values)

    def _follow_stream(self) -> None:
        # A chunk may be sealed from another thread, so remember the stream that filled it. If the
        # env moves to a new stream, chain the two: then waiting for the last is enough.
        stream = torch.cuda.current_stream(self.device)
        if stream != self._writer:
            stream.wait_stream(self._writer)
            self._writer = stream

    def start(self, buffer: torch.Tensor, mirror: torch.Tensor, parts: Sequence[slice]) -> Arrival:
        # A blocking event lets the worker sleep instead of spinning on a core.
        arrived = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        self._side.wait_stream(self._writer)
        with torch.cuda.stream(self._side):
            for part in parts:
                mirror[part].copy_(buffer[part], non_blocking=True)
            arrived.record(self._side)
        return arrived.synchronize


def transfer_for(device: torch.device) -> Transfer:
    kind = {"cpu": Transfer, "cuda": CudaTransfer}.get(device.type, PlainTransfer)
    return kind(device)
