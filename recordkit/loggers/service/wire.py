"""The local channel: a private Unix socket or a named pipe, authenticated before any unpickling."""

from __future__ import annotations

import contextlib
import multiprocessing.connection as ipc
import os
import queue
import select
import shutil
import socket
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from pathlib import Path
from typing import Any

from recordkit.errors import ServiceError

_PREFIX = "recordkit-service-"
# Anything larger travels as a file. A message this small fits in the socket's buffer, so that
# sending it never blocks, even to a frozen service.
_INLINE_BYTES = 64 << 10 if sys.platform == "linux" else 4 << 10
_INLINE, _FILE = b"i", b"f"
_HANDSHAKE_SECONDS = 10.0
_MAX_HANDLES = 60


@dataclass(frozen=True)
class Address:
    """Where a service listens: a private folder on one machine, and the key to connect with."""

    folder: Path
    key: bytes = field(repr=False)
    machine: str = field(default_factory=socket.gethostname)

    @classmethod
    def create(cls) -> Address:
        # A socket's path is limited to about 100 bytes.
        root = tempfile.gettempdir()
        root = "/tmp" if os.name == "posix" and len(os.fsencode(root)) > 50 else root
        _remove_abandoned(Path(root))
        return cls(
            Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=root)), os.urandom(32)
        )

    @property
    def name(self) -> str:
        return (
            str(self.folder / "socket") if os.name == "posix" else rf"\\.\pipe\{self.folder.name}"
        )

    @property
    def is_from_here(self) -> bool:
        return self.machine == socket.gethostname()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _remove_abandoned(root: Path) -> None:
    """Remove what is left of services that were killed together with their owners."""
    if os.name != "posix":
        return
    for folder in root.glob(f"{_PREFIX}*"):
        try:
            os.kill(int(folder.name.split("-")[2]), 0)
        except ProcessLookupError:
            try:  # The id may be from another container, so make sure that nothing listens.
                ipc.Client(str(folder / "socket")).close()
            except ConnectionRefusedError:
                shutil.rmtree(folder, ignore_errors=True)
            except OSError:
                continue
        except (OSError, ValueError):
            continue


def send(connection: ipc.Connection, address: Address, message: bytes) -> None:
    if len(message) <= _INLINE_BYTES:
        connection.send_bytes(_INLINE + message)
        return
    path = address.folder / uuid.uuid4().hex
    try:
        path.write_bytes(message)
        connection.send_bytes(_FILE + path.name.encode())
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def receive(connection: ipc.Connection, address: Address) -> bytes:
    message = connection.recv_bytes()
    if message[:1] == _INLINE:
        return message[1:]
    path = address.folder / Path(message[1:].decode()).name
    try:
        return path.read_bytes()
    finally:
        path.unlink(missing_ok=True)


def _readable(connections: list[ipc.Connection], seconds: float) -> list[ipc.Connection]:
    if not hasattr(select, "poll"):
        return _readable_in_groups(connections, seconds)
    # A third of the cost of ipc.wait, which builds a selector each time.
    poller = select.poll()
    by_descriptor = {connection.fileno(): connection for connection in connections}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(max(seconds, 0) * 1000)]


def _readable_in_groups(connections: list[ipc.Connection], seconds: float) -> list[ipc.Connection]:
    """The connections that can be read, on Windows, which waits on at most 63 handles at once."""
    offsets = range(0, len(connections), _MAX_HANDLES)
    groups = [connections[offset : offset + _MAX_HANDLES] for offset in offsets]
    if len(groups) == 1:
        ready = ipc.wait(connections, seconds)
    else:
        ready = [connection for group in groups for connection in ipc.wait(group, 0)]
        ready = ready or ipc.wait(groups[0], min(seconds, 0.001))
    return [connection for connection in connections if connection in ready]


class _TimedConnection:
    """A connection whose reads have a deadline, for the standard library's handshake."""

    def __init__(self, connection: ipc.Connection, deadline: float) -> None:
        self._connection, self._deadline = connection, deadline
        self.send_bytes = connection.send_bytes

    def recv_bytes(self, limit: int) -> bytes:
        if not _readable([self._connection], self._deadline - time.monotonic()):
            raise TimeoutError
        return self._connection.recv_bytes(limit)


def too_slow(timeout: float) -> ServiceError:
    return ServiceError(
        f"The logger service did not answer within {timeout:g} s. If its backend is just slow, "
        "raise 'timeout' in service_backend_options."
    )


class SocketChannel:
    """A client's end. It connects on first use in each process, so any copy of it is safe."""

    shares_disk = True

    def __init__(self, address: Address) -> None:
        self.address = address
        self._pid = 0
        self._idle: list[ipc.Connection] = []

    def __reduce__(self) -> tuple[object, ...]:
        return SocketChannel, (self.address,)

    def exchange(self, request: bytes, timeout: float) -> bytes:
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), []
        deadline, connection = time.monotonic() + timeout, None
        try:
            # Each call has a connection to itself, so threads need no lock.
            with contextlib.suppress(IndexError):
                connection = self._idle.pop()
            if connection is not None:
                try:
                    send(connection, self.address, request)
                except ConnectionError:  # The request did not arrive, so it is safe to repeat.
                    connection.close()
                    connection, self._idle = None, []
            if connection is None:
                connection = self._connect(deadline)
                send(connection, self.address, request)
            if not _readable([connection], deadline - time.monotonic()):
                raise TimeoutError
            reply = receive(connection, self.address)
        except BaseException as error:  # After Ctrl-C too: the next call must not read this reply.
            if connection is not None:
                connection.close()
            if isinstance(error, TimeoutError):
                raise too_slow(timeout) from None
            if isinstance(
                error, EOFError | ConnectionError | FileNotFoundError | AuthenticationError
            ):
                self._idle = []
                raise ServiceError(
                    "The logger service is gone: it was shut down or killed, or it is on another "
                    "machine. Everything that it had acknowledged is with its logger."
                ) from error
            raise
        self._idle.append(connection)
        return reply

    def _connect(self, deadline: float) -> ipc.Connection:
        connection = ipc.Client(self.address.name)
        timed: Any = _TimedConnection(connection, deadline)
        try:
            ipc.answer_challenge(timed, self.address.key)
            ipc.deliver_challenge(timed, self.address.key)
        except BaseException:
            connection.close()
            raise
        return connection


class Server:
    """The service's end of the channel.

    It answers one request at a time, and a connection has at most one waiting, which bounds memory.
    """

    def __init__(self, address: Address) -> None:
        self._address = address
        address.folder.mkdir(mode=0o700, exist_ok=True)
        (address.folder / "socket").unlink(missing_ok=True)
        self._listener = ipc.Listener(address.name, backlog=1024)
        self._admitted: queue.SimpleQueue[ipc.Connection] = queue.SimpleQueue()
        # A message on this pipe wakes serve() to take a connection that has been admitted.
        self._wake_reader, self._wake_writer = ipc.Pipe(duplex=False)
        self._is_closed = False
        threading.Thread(target=self._accept, name="recordkit-accept", daemon=True).start()

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                connection = self._listener.accept()
            except OSError:  # Closed, or out of descriptors for now.
                time.sleep(0.05)
                continue
            threading.Thread(target=self._admit, args=(connection,), daemon=True).start()

    def _admit(self, connection: ipc.Connection) -> None:
        timed: Any = _TimedConnection(connection, time.monotonic() + _HANDSHAKE_SECONDS)
        try:
            ipc.deliver_challenge(timed, self._address.key)
            ipc.answer_challenge(timed, self._address.key)
            self._admitted.put(connection)
            self._wake_writer.send_bytes(b"")
        except Exception:
            connection.close()

    def serve(self, handle: Callable[[bytes], bytes], is_over: Callable[[], bool]) -> None:
        connections: list[ipc.Connection] = [self._wake_reader]
        try:
            while not is_over():
                for connection in _readable(connections, 0.2):
                    if connection is self._wake_reader:
                        self._wake_reader.recv_bytes()
                        connections.append(self._admitted.get())
                        continue
                    try:
                        send(connection, self._address, handle(receive(connection, self._address)))
                    except (EOFError, OSError):
                        connections.remove(connection)
                        connection.close()
        finally:
            self._is_closed = True
            with contextlib.suppress(OSError):  # Wakes the thread that is waiting in accept().
                ipc.Client(self._address.name).close()
            for connection in (*connections, self._wake_writer):
                with contextlib.suppress(OSError):
                    connection.close()
            with contextlib.suppress(OSError):
                self._listener.close()
