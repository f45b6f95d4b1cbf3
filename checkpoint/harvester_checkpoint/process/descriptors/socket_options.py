"""Saves the options in which a socket differs from a new one, and sets them again."""

import contextlib
import functools
import socket
import sys
from collections.abc import Iterable, Iterator

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Refused
from harvester_checkpoint.process.image.records import SocketOption

PEEK_OFFSET = 42
_GET_FILTER = 26
_BUFFER_LOCKS = 72
_VALUE_BYTES_MAX = 64
_BUFFER_SIZES = {socket.SO_SNDBUF: 1, socket.SO_RCVBUF: 2}
"""The kernel tunes each of these itself, unless the program has set it, which sets this bit of a lock."""

# These are the numbers that the manual pages socket(7), tcp(7), udp(7), ip(7) and ipv6(7) describe.
_OPTIONS = {
    socket.SOL_SOCKET: (
        2,
        5,
        6,
        9,
        10,
        11,
        12,
        13,
        15,
        16,
        18,
        20,
        21,
        25,
        29,
        34,
        35,
        37,
        40,
        42,
        47,
        60,
        76,
    ),
    socket.IPPROTO_TCP: (1, 3, 4, 5, 6, 7, 8, 9, 13, 18, 23, 25),
    socket.IPPROTO_UDP: (1, 103, 104),
    socket.IPPROTO_IP: (1, 2, 8, 10, 11, 12, 13, 15, 20, 24, 33, 34),
    socket.IPPROTO_IPV6: (16, 18, 19, 23, 25, 26, 49, 51, 66, 67),
}
_FOR_MULTICAST = {
    (socket.IPPROTO_IP, 33),
    (socket.IPPROTO_IP, 34),
    (socket.IPPROTO_IPV6, 18),
    (socket.IPPROTO_IPV6, 19),
}
"""The kernel uses these for its own notes in a TCP socket, where they cannot be set."""


def save(sock: socket.socket) -> tuple[SocketOption, ...]:
    try:
        has_filter = bool(sock.getsockopt(socket.SOL_SOCKET, _GET_FILTER, _VALUE_BYTES_MAX))
    except OSError:
        has_filter = True
    if has_filter:
        raise Refused("has a socket with a packet filter")
    defaults = _defaults(sock.family, sock.type)
    changed = [option for option in _read(sock) if option not in defaults]
    return (*changed, *_buffer_sizes(sock))


def restore(sock: socket.socket, options: Iterable[SocketOption], but: tuple[int, int] | None = None) -> None:
    """Gives a socket these options, and the default of every other but one."""
    wanted = {(level, name): value for level, name, value in (*_defaults(sock.family, sock.type), *options)}
    for (level, name), value in wanted.items():
        if (level, name) != but and sock.getsockopt(level, name, _VALUE_BYTES_MAX) != value:
            sock.setsockopt(level, name, value)


def _read(sock: socket.socket) -> Iterator[SocketOption]:
    for level, names in _OPTIONS.items():
        for name in names if level == socket.SOL_SOCKET or sock.family != socket.AF_UNIX else ():
            if sock.type == socket.SOCK_STREAM and (level, name) in _FOR_MULTICAST:
                continue
            with contextlib.suppress(OSError):  # This kind of socket, or this kernel, lacks the option.
                yield SocketOption(level, name, sock.getsockopt(level, name, _VALUE_BYTES_MAX))


def _buffer_sizes(sock: socket.socket) -> Iterator[SocketOption]:
    locks = sock.getsockopt(socket.SOL_SOCKET, _BUFFER_LOCKS)
    for name, lock in _BUFFER_SIZES.items():
        if locks & lock:
            asked = sock.getsockopt(socket.SOL_SOCKET, name) // 2  # The kernel doubles what is asked for.
            yield SocketOption(socket.SOL_SOCKET, name, asked.to_bytes(4, "little"))


@functools.cache
def _defaults(family: int, kind: int) -> tuple[SocketOption, ...]:
    with socket.socket(family, kind) as new:
        return tuple(_read(new))
