"""Brings a chunk from its device to the host. This is all that differs between devices.

It is imported at the first tensor that is on a device.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Arrival = Callable[[], None]
# In all but the newest torch, _foreach_copy_ has no kernel for these, so their bits are copied.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_POLL_SECONDS = 0.001
# A copy that takes this long has failed, or is behind very long kernels.
_POLL_LIMIT_SECONDS = 10


class Transfer:
    """The way to the host from any device, such as MPS: one blocking copy per chunk."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> tuple[Tensor, Tensor]:
        """A zeroed buffer on the device, and its mirror on the host."""
        buffer = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        return buffer, torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def write(self, copies: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Copy each value into its target, on the device, with one operation for each dtype."""
        by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for target, value in copies:
            if value.requires_grad:
                value = value.detach()
            if (signed := _SIGNED.get(value.dtype)) is not None:
                target, value = target.view(signed), value.view(signed)
            by_dtype[value.dtype].append((target, value))
        for pairs in by_dtype.values():
            targets, values = zip(*pairs, strict=True)
            torch._foreach_copy_(targets, values)

    def start(self, buffer: Tensor, mirror: Tensor, parts: Sequence[slice]) -> Arrival:
        """Begin to copy ``parts`` to the host. The worker calls the result to wait for them."""
        for part in parts:
            mirror[part].copy_(buffer[part])
        return lambda: None


class CudaTransfer(Transfer):
    """The way to the host from a CUDA device: a copy into pinned memory, on a side stream.

    The worker makes no CUDA call to wait, since that would break a graph that the user is
    capturing. It watches a stamp in pinned memory, which the side stream writes after the data.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._env_stream = torch.cuda.current_stream(device)
        self._written = torch.cuda.Event()  # type: ignore[no-untyped-call]
        self._sent = 0
        with torch.inference_mode(False):
            self._stamp = torch.zeros(1, dtype=torch.int64, device=device)
            self._stamp.record_stream(self._side)
            self._arrived = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)

    def allocate(self, nbytes: int) -> tuple[Tensor, Tensor]:
        self._follow_stream()
        buffer = torch.zeros(nbytes, dtype=torch.uint8, device=self.device)
        buffer.record_stream(self._side)
        self._written.record(self._env_stream)
        with torch.cuda.device(self.device):
            return buffer, torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def write(self, copies: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._follow_stream()
        super().write(copies)
        # Recorded now, because a chunk may be sent later, while this stream is being captured.
        self._written.record(self._env_stream)

    def _follow_stream(self) -> None:
        """If the env has moved to a new stream, chain the two: waiting for the last is enough."""
        stream = torch.cuda.current_stream(self.device)
        if stream != self._env_stream:
            stream.wait_event(self._written)
            self._env_stream = stream

    def start(self, buffer: Tensor, mirror: Tensor, parts: Sequence[slice]) -> Arrival:
        self._sent = stamp = self._sent + 1
        # A new thread is on device 0, and leaving a stream's context would open a context there.
        previous = torch.cuda.current_device()
        torch._C._cuda_setDevice(self.device.index)
        try:
            with torch.cuda.stream(self._side):
                self._side.wait_event(self._written)
                for part in parts:
                    mirror[part].copy_(buffer[part], non_blocking=True)
                self._arrived.copy_(self._stamp.fill_(stamp), non_blocking=True)
        finally:
            torch.cuda._maybe_exchange_device(previous)
        return lambda: self._wait_for(stamp)

    def _wait_for(self, stamp: int) -> None:
        arrived, limit = self._arrived.numpy(), time.monotonic() + _POLL_LIMIT_SECONDS
        while arrived[0] < stamp:
            if time.monotonic() > limit:
                self._side.synchronize()  # This raises if the device has failed.
            time.sleep(_POLL_SECONDS)


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
