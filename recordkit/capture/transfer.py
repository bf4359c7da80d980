"""Brings a chunk from its device to the host. This is all that differs between devices."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from recordkit.dtypes import Array

Arrival = Callable[[], None]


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

    def before_write(self) -> None:
        """Called on the env's thread before each row is written."""

    def start(self, buffer: torch.Tensor, mirror: torch.Tensor, parts: Sequence[slice]) -> Arrival:
        """Begin to copy ``parts``, without waiting. The worker calls the result to wait."""
        return lambda: None


class PlainTransfer(Transfer):
    """Any other device, such as MPS: one blocking copy per chunk."""

    def allocate(self, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        buffer = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        return buffer, super().allocate(nbytes)[1]

    def start(self, buffer: torch.Tensor, mirror: torch.Tensor, parts: Sequence[slice]) -> Arrival:
        for part in parts:
            mirror[part].copy_(buffer[part])
        return lambda: None


class CudaTransfer(Transfer):
    """Copies into pinned memory on a side stream, ordered by events."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._writer = torch.cuda.current_stream(device)

    def allocate(self, nbytes: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.before_write()
        buffer = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        buffer.record_stream(self._side)
        return buffer, torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def before_write(self) -> None:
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
