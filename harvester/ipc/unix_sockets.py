"""Provides the local socket on Linux and macOS."""

import os
import select
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harvester.ipc.connection import Caller, Stream

assert sys.platform != "win32"

_WRITE_S = 2.0


class _Connection:
    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(_WRITE_S)
        self._socket = connected
        self._poller = select.poll()
        self._poller.register(connected, select.POLLIN)

    def read(self, timeout_s: float | None) -> bytes:
        if not self._poller.poll(None if timeout_s is None else timeout_s * 1000):
            raise TimeoutError
        return self._socket.recv(1 << 14)

    def write(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except TimeoutError:
            self._socket.shutdown(socket.SHUT_RDWR)  # Half a line has gone, so nothing more may follow.
            raise

    def close(self) -> None:
        self._socket.close()


class Listener:
    def __init__(self, path: Path, *, for_everyone: bool) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        path.unlink(missing_ok=True)
        with _shortened(path) as name:
            self._socket.bind(name)
        path.chmod(0o666 if for_everyone else 0o600)
        self._socket.listen()

    def accept(self) -> tuple[Stream, Caller]:
        connected, _ = self._socket.accept()
        user, pid = _peer_of(connected)
        return _Connection(connected), Caller(str(user), pid, user in (0, os.getuid()))


def connect(path: Path) -> Stream:
    connection = _Connection(unconnected := socket.socket(socket.AF_UNIX))
    try:
        with _shortened(path) as name:
            unconnected.connect(name)
    except OSError:
        connection.close()
        raise
    return connection


if sys.platform == "darwin":

    def _peer_of(connected: socket.socket) -> tuple[int, int]:
        sol_local = 0
        local_peercred = 1
        local_peerpid = 2
        xucred_bytes = 76
        _, user = struct.unpack_from("II", connected.getsockopt(sol_local, local_peercred, xucred_bytes))
        return user, connected.getsockopt(sol_local, local_peerpid)

    @contextmanager
    def _shortened(path: Path) -> Iterator[str]:
        yield str(path)

else:

    def _peer_of(connected: socket.socket) -> tuple[int, int]:
        pid, user, _ = struct.unpack("iII", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return user, pid

    @contextmanager
    def _shortened(path: Path) -> Iterator[str]:
        """Yields a short name for the path, since a socket's path may have only about 100 bytes."""
        descriptor = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
        try:
            yield f"/proc/self/fd/{descriptor}/{path.name}"
        finally:
            os.close(descriptor)
