"""A logger in a process of its own."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from typing import Self

from recordkit.errors import ServiceError
from recordkit.loggers.service.client import DEFAULT_TIMEOUT, ServiceOwner
from recordkit.loggers.service.host import Host
from recordkit.loggers.service.wire import Address, Server, SocketChannel

_BOOTSTRAP = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from recordkit.loggers.service.process import serve; serve()"
)
# After SIGTERM to a whole job, its workers may outlive the owner while they finish their files.
_LINGER_SECONDS = 5.0


class ProcessLogger(ServiceOwner):
    """A logger that runs in a new process, for any number of clients on this machine.

    The service ends, having finished its files, when this object is shut down or its process dies.

    Args:
        logger_cls: the logger's class, or a function that makes it.
        args, kwargs: its arguments, which must be picklable.
        mp_context: has no effect. The service is always a fresh interpreter, which imports neither
            the main script nor, unless the logger does, torch.
        max_queue_size: the most calls that a ``client(wait=False)`` holds before it waits.
        startup_timeout: seconds for the logger to be made.
        timeout: the deadline of each call, in seconds. A logger that has this argument gets it.
        close_on_sigterm: False leaves SIGTERM alone. By default every file is finished first.
    """

    service_backend = "process"

    def __init__(
        self,
        logger_cls: type,
        *args: object,
        mp_context: object = None,  # For users of torchrl.record.
        max_queue_size: int = 1000,
        startup_timeout: float = 60.0,
        timeout: float = DEFAULT_TIMEOUT,
        close_on_sigterm: bool | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(logger_cls, args, kwargs, timeout, max_queue_size, close_on_sigterm)
        self._startup_timeout = startup_timeout
        self._address = Address.create()
        self._process: subprocess.Popen[bytes] | None = None
        self.start()

    @property
    def is_alive(self) -> bool:
        """Whether the service's process is running, and has not been shut down."""
        return not self._is_closed and self._process is not None and self._process.poll() is None

    def start(self) -> Self:
        """Start the service again if it has died. Its clients then reconnect by themselves."""
        self._check_open()
        self._check_owner()
        if self.is_alive:
            return self
        self._stop()
        process = self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP], stdin=subprocess.PIPE, start_new_session=True
        )
        try:
            assert process.stdin is not None
            address_and_owner = (self._address, os.getpid())
            process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(address_and_owner))
            process.stdin.flush()
            self._create_when_listening(process)
        except BaseException:
            self._stop()
            raise
        return self

    def _create_when_listening(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + self._startup_timeout
        while True:
            try:
                return self._create(SocketChannel(self._address), deadline - time.monotonic())
            except ServiceError as error:
                is_early = isinstance(error.__cause__, FileNotFoundError | ConnectionRefusedError)
                if not is_early or process.poll() is not None or time.monotonic() > deadline:
                    raise
            time.sleep(0.005)

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        with contextlib.suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()
        try:
            process.wait(min(self._timeout, 10))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        self._address.remove()

    def _after_fork(self) -> None:
        super()._after_fork()
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
            self._process.returncode = 0  # Not this process's child, so nothing to wait for.


def serve() -> None:
    """Be the service process: answer calls until the owner ends the run, or has gone."""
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
