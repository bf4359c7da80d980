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
    address, owner, owner_handles_sigterm = pickle.load(sys.stdin.buffer)
    # A scheduler signals every process of a job, and the owner's recorders have yet to deliver.
    signal.signal(signal.SIGTERM, lambda *_: None if owner_handles_sigterm else orphaned.set())
    # On Windows, loading a library hangs while a thread is reading the standard input.
    pipe = os.dup(sys.stdin.fileno())
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())

    def watch_owner() -> None:
        os.read(pipe, 1)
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
                host.shutdown("killed")
        finally:
            address.remove()
