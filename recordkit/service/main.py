"""The service process."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading

from recordkit.service.host import Host
from recordkit.service.wire import Server


def main() -> None:
    orphaned = threading.Event()
    # Ctrl-C is for the owner, which then drains this service.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: orphaned.set())
    address, owner = pickle.load(sys.stdin.buffer)

    def watch_owner() -> None:
        os.read(sys.stdin.fileno(), 1)
        orphaned.set()

    threading.Thread(target=watch_owner, daemon=True).start()
    parent, host = os.getppid(), Host()
    try:
        # A process that the owner forked may hold the pipe open, so the parent is watched too.
        Server(address).serve(
            host.handle,
            lambda: host.is_finished or orphaned.is_set() or (parent == owner != os.getppid()),
        )
    finally:
        try:
            if not host.is_finished:
                host.shutdown()
        finally:
            address.remove()
