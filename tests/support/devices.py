"""Imitations of a device, on the CPU."""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recordkit._base import arrays
from recordkit.tape import transfer

SYNCHRONISING = (
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "equal",
    "unique",
    "is_nonzero",
    "allclose",
)


class NoWaiting(TorchDispatchMode):
    """Fails on any operator that would make a GPU wait, and counts copies to the host."""

    def __init__(self):
        super().__init__()
        self.to_host = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        assert not any(word in name for word in SYNCHRONISING), operator
        if name.startswith("index") and isinstance(args[1], list):
            assert not any(each is not None and each.dtype == torch.bool for each in args[1]), (
                operator
            )
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            self.to_host += 1
            return torch.zeros(args[0].shape, dtype=args[0].dtype)
        return operator(*args, **kwargs)


class Blind(transfer.Transfer):
    """For the meta device, whose tensors have no values: any attempt to read one fails."""

    def start(self, buffer, mirror, parts):
        return lambda: None


class Late(transfer.Transfer):
    """Copies only when the worker waits for it, so a slot that was reused early gives wrong data."""

    copies, gate = [], threading.Event()

    def start(self, buffer, mirror, parts):
        mirror.fill_(77)
        self.copies.append(len(parts))

        def arrive():
            assert self.gate.wait(60)
            transfer.Transfer.start(self, buffer, mirror, parts)

        return arrive


@contextmanager
def imitated_device():
    """Every tensor takes the branches for a device, with a transfer that completes late."""

    def device_of(value):
        return value.device if isinstance(value, torch.Tensor) else None

    Late.copies.clear()
    Late.gate.set()
    with (
        mock.patch.object(arrays, "device_of", device_of),
        mock.patch.object(transfer, "transfer_for", Late),
    ):
        yield Late


@contextmanager
def imitated_cuda():
    """The calls that ``CudaTransfer`` makes, with their rules about threads and contexts.

    The CPU plays a GPU other than number 0, which is where each new thread starts.
    """
    seen = SimpleNamespace(own=torch.device("cpu"), contexts=set(), sending_threads=set(), waits=[])
    local, zeros, empty = threading.local(), torch.zeros, torch.empty

    def current_device():
        return getattr(local, "device", 0)

    def set_device(index):
        local.device = index
        seen.contexts.add(index)

    def set_device_lazily(index):
        local.device = index

    @contextmanager
    def on_stream(stream):
        previous = current_device()
        set_device(seen.own.index)
        seen.sending_threads.add(threading.get_ident())
        yield
        set_device(previous)

    def stream_or_event(*args):
        return mock.Mock(
            ["wait_event", "record", "synchronize"], synchronize=lambda: seen.waits.append(1)
        )

    def unpinned(make):
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    default_stream = stream_or_event()
    with ExitStack() as stack:
        for owner, name, imitation in [
            (torch.cuda, "Stream", stream_or_event),
            (torch.cuda, "Event", stream_or_event),
            (torch.cuda, "current_stream", lambda device: default_stream),
            (torch.cuda, "current_device", current_device),
            (torch.cuda, "stream", on_stream),
            (torch.cuda, "device", mock.MagicMock()),
            (torch.cuda, "_maybe_exchange_device", set_device_lazily),
            (torch.Tensor, "record_stream", lambda *args: None),
            (torch, "zeros", unpinned(zeros)),
            (torch, "empty", unpinned(empty)),
        ]:
            stack.enter_context(mock.patch.object(owner, name, imitation))
        stack.enter_context(mock.patch.object(torch._C, "_cuda_setDevice", set_device, create=True))
        yield seen
