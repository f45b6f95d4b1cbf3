"""Reads Linux's list of the TCP sockets in a network namespace."""

import contextlib
import socket
import sys
from typing import NamedTuple

LISTENING = 10
_MAPPED_PREFIX = "::ffff:"
_WORD_DIGITS = 8


class TcpSocket(NamedTuple):
    """One socket. An IPv4 address has its plain form even if the socket is for IPv6."""

    local: tuple[str, int]
    remote: tuple[str, int]
    state: int
    user: int
    inode: int
    """This is 0 if no process holds the socket, because it has been closed or has yet to be accepted."""


def read(pid: int | str = "self") -> list[TcpSocket]:
    """Lists the sockets in the namespace of a process. There are none if the process has gone."""
    sockets = []
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/net/{name}") as table:
            for line in table.readlines()[1:]:
                _, local, remote, state, _, _, _, user, _, inode, *_ = line.split()
                ends = _address(family, local), _address(family, remote)
                sockets.append(TcpSocket(*ends, int(state, 16), int(user), int(inode)))
    return sockets


def _address(family: int, text: str) -> tuple[str, int]:
    host, port = text.split(":")
    words = (int(host[start : start + _WORD_DIGITS], 16) for start in range(0, len(host), _WORD_DIGITS))
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return socket.inet_ntop(family, packed).removeprefix(_MAPPED_PREFIX), int(port, 16)
