"""The service process."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import time

from recordkit.loggers.service.host import Host
from recordkit.loggers.service.wire import Server

# After SIGTERM to a whole job, its workers may outlive the owner while they finish their files.
_LINGER_SECONDS = 5.0


def main() -> None:
    orphaned, signalled = threading.Event(), threading.Event()
    # Ctrl-C is for the owner, which then drains this service.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    address, owner_pid = pickle.load(sys.stdin.buffer)
    # A scheduler signals every process of a job, and the owner's recorders have yet to deliver.
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    # On Windows, loading a library hangs while a thread is reading the standard input.
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())

    def watch_owner() -> None:
        os.read(pipe, 1)
        orphaned.set()

    threading.Thread(target=watch_owner, daemon=True).start()
    parent_pid, host = os.getppid(), Host()

    def is_over() -> bool:
        # A process that the owner forked may hold the pipe open, so the parent is watched too.
        is_alone = orphaned.is_set() or parent_pid == owner_pid != os.getppid()
        is_awaited = signalled.is_set() and time.monotonic() - host.called_at < _LINGER_SECONDS
        return host.is_finished or (is_alone and not is_awaited)

    try:
        Server(address).serve(host.handle, is_over)
    finally:
        try:
            if not host.is_finished:
                host.shutdown("killed")
        finally:
            address.remove()
