"""Saves and restores TCP and UDP sockets that lead nowhere outside the job.

A connection is made again between the same addresses, and what had not been read is written again.
"""

import contextlib
import select
import socket
import struct
import sys
import termios
import time
from collections.abc import Iterator, Mapping

assert sys.platform == "linux"

from harvester_checkpoint.process import namespaces
from harvester_checkpoint.process.descriptors import socket_options
from harvester_checkpoint.process.descriptors.outside_connections import OutsideConnections
from harvester_checkpoint.process.descriptors.pipes import count_of, events_of
from harvester_checkpoint.process.errors import Postponed, Refused
from harvester_checkpoint.process.image.records import Address, InternetSocket
from harvester_checkpoint.process.kernel import procfs

_TCP_INFO = struct.Struct("B23xII")
"""This reads the state, and for a listener the number of connections that wait and the most that may."""
_ESTABLISHED = 1
_FIN_WAIT_1 = 4
_FIN_WAIT_2 = 5
_CLOSED = 7
_CLOSE_WAIT = 8
_LAST_ACK = 9
_LISTENING = 10
_CLOSING = 11
_WITH_UNSENT_END = (_FIN_WAIT_1, _LAST_ACK, _CLOSING)
_WITH_WRITING_SHUT = (*_WITH_UNSENT_END, _FIN_WAIT_2, _CLOSED)
_SO_PEERNAME = 28
_TCP_REPAIR = 19
_TCP_REPAIR_QUEUE = 20
_SEND_QUEUE = 2
_REPAIR_OFF_QUIETLY = -1
_SIOCOUTQNSD = 0x894B
_SETTLING_S = 0.25
_SEND_BUFFERS = "/proc/sys/net/ipv4/tcp_wmem"
_FITS_ANY_CONNECTION_BYTES = 64 << 10
_MAPPED_PREFIX = "::ffff:"
_LINGER_FOR_NO_TIME = struct.pack("ii", 1, 0)


def is_known(sock: socket.socket) -> bool:
    protocol = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL)
    is_ip = sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type != socket.SOCK_RAW
    return is_ip and protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP)


def ends_of(sock: socket.socket) -> tuple[Address, Address] | None:
    """Returns a connection's two addresses, in a form that is the same for both of its sockets."""
    if sock.type != socket.SOCK_STREAM or not (remote := _remote_address(sock)):
        return None
    return _plain(sock.getsockname()[:2]), _plain(remote)


def save(
    sock: socket.socket,
    peer: tuple[int, socket.socket] | None,
    outside: OutsideConnections,
    *,
    has_network: bool,
) -> InternetSocket:
    """`peer` is the description and the socket at the other end, if the job has that."""
    local = sock.getsockname()[:2]
    remote = _remote_address(sock)
    if remote and not _is_loopback(remote):
        raise Refused(f"has a connection to {_plain(remote)[0]} port {remote[1]}")
    if not (_is_loopback(local) or local[0] in ("0.0.0.0", "::")):
        raise Refused(f"has a socket on {local[0]}, which is an address of this machine")
    events = events_of(sock.fileno())
    saved = InternetSocket(int(sock.family), int(sock.type), socket_options.save(sock), local, remote)
    is_incoming = sock.type == socket.SOCK_STREAM and remote and outside.is_listening_on(local[1])
    if is_incoming and peer is None and events & select.POLLERR:  # The job may never look at it again.
        return saved._replace(is_reset=True, unread=_unread(sock, None, has_network))
    if events & (select.POLLERR | select.POLLPRI):
        raise Postponed("has a socket with urgent data or an error waiting")
    if sock.type == socket.SOCK_DGRAM:
        if events & select.POLLIN:
            raise Postponed("has a UDP socket in which messages wait")
        if has_network and local[1] and not _is_loopback(local):
            raise Refused(f"has a UDP socket on port {local[1]} that other machines may write to")
        return saved
    state, waiting, backlog = _tcp_info(sock)
    if state == _LISTENING:
        if waiting and not outside.are_all_unaccepted_at(local[1], waiting):
            raise Postponed("has a connection that waits to be accepted")
        return saved._replace(backlog=backlog)
    if not remote:
        return saved
    if peer is None and outside.includes(_plain(local), _plain(remote)):
        return saved._replace(is_reset=True)
    if peer is None and state not in (_CLOSE_WAIT, _CLOSED):
        raise Postponed(f"has a connection to port {remote[1]} whose other end is not in the job")
    return saved._replace(
        peer=peer[0] if peer else None,
        unread=_unread(sock, peer[1] if peer else None, has_network),
        has_shut_writing=state in _WITH_WRITING_SHUT,
        has_shut_reading=bool(events & select.POLLRDHUP)
        and state in (_ESTABLISHED, _FIN_WAIT_1, _FIN_WAIT_2),
    )


def make_all(saved: Mapping[int, InternetSocket]) -> dict[int, socket.socket]:
    sockets: dict[int, socket.socket] = {}
    with _room_for(max((len(each.unread) for each in saved.values()), default=0)):
        for position, each in saved.items():
            if each.type == socket.SOCK_STREAM and each.remote and position not in sockets:
                sockets |= _reconnect(position, each, None if each.peer is None else saved[each.peer])
    for position, each in saved.items():
        if position not in sockets:
            sock = sockets[position] = _bound(each)
            if each.backlog is not None:
                sock.listen(each.backlog)
            if each.remote:
                sock.connect(each.remote)
    for position, each in saved.items():
        # Whether an IPv6 socket also takes IPv4 is settled once it is bound.
        socket_options.restore(sockets[position], each.options, but=(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))
    return sockets


def _reconnect(position: int, saved: InternetSocket, peer: InternetSocket | None) -> dict[int, socket.socket]:
    assert saved.remote
    other = peer or InternetSocket(saved.family, saved.type, (), saved.remote, saved.local)
    connecting = _bound(saved)
    with _bound(other) as listener:
        listener.listen()
        connecting.connect(saved.remote)
        accepted = listener.accept()[0]
    for sender, data in ((accepted, saved.unread), (connecting, other.unread)):
        sender.settimeout(_SETTLING_S)
        sender.sendall(data)
    for sock, each in ((connecting, saved), (accepted, other)):
        if each.has_shut_writing:
            sock.shutdown(socket.SHUT_WR)
        if each.has_shut_reading:
            sock.shutdown(socket.SHUT_RD)
    if saved.is_reset:
        accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_FOR_NO_TIME)
    if saved.peer is None:
        accepted.close()
        return {position: connecting}
    return {position: connecting, saved.peer: accepted}


def _bound(saved: InternetSocket) -> socket.socket:
    sock = socket.socket(saved.family, saved.type)
    socket_options.restore(sock, saved.options)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # A listener's connections share its port.
    if saved.local[1]:
        sock.bind(saved.local)
    return sock


@contextlib.contextmanager
def _room_for(size: int) -> Iterator[None]:
    """Has the sockets that are made meanwhile take this much without waiting for a reader."""
    if size <= _FITS_ANY_CONNECTION_BYTES:
        yield
        return
    usual = procfs.read(_SEND_BUFFERS)
    room = 4 * size + (1 << 20)
    namespaces.write(_SEND_BUFFERS, f"{usual.split()[0]} {room} {room}")
    yield
    namespaces.write(_SEND_BUFFERS, usual)


def _unread(sock: socket.socket, peer: socket.socket | None, has_network: bool) -> bytes:
    unsent_count = _await_acknowledgement(peer, sock) if peer else 0
    count = count_of(sock.fileno())
    unsent_bytes = (
        max(0, unsent_count - 1) if peer and _tcp_info(peer)[0] in _WITH_UNSENT_END else unsent_count
    )
    if has_network and (unsent_bytes or count > _FITS_ANY_CONNECTION_BYTES):
        raise Postponed("has a connection in which much data waits")
    received = sock.recv(count, socket.MSG_PEEK | socket.MSG_DONTWAIT) if count else b""
    unsent = _send_queue(peer)[-unsent_bytes:] if peer and unsent_bytes else b""
    has_moved = peer is not None and count_of(peer.fileno(), _SIOCOUTQNSD) != unsent_count
    if has_moved or len(received) + len(unsent) != count + unsent_bytes:
        raise Postponed("has a connection in which data is under way")
    return received + unsent


def _await_acknowledgement(sender: socket.socket, receiver: socket.socket) -> int:
    """Waits until what was sent has arrived, and returns how much is unsent, with 1 for a stream's end."""
    deadline = time.monotonic() + _SETTLING_S
    while (unsent := count_of(sender.fileno(), _SIOCOUTQNSD)) != count_of(sender.fileno(), termios.TIOCOUTQ):
        if time.monotonic() > deadline:
            raise Postponed("has a connection in which data is under way")
        receiver.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        time.sleep(0.001)
    return unsent


def _send_queue(sock: socket.socket) -> bytes:
    """Reads what a socket has yet to send, which its repair mode allows. That mode resets SO_REUSEADDR."""
    size = count_of(sock.fileno(), termios.TIOCOUTQ)
    reuses_address = sock.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
    sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR_QUEUE, _SEND_QUEUE)
        # The queue's first segment may begin with bytes that have been sent.
        return sock.recv(size + 2 * _FITS_ANY_CONNECTION_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    finally:
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR_QUEUE, 0)
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, _REPAIR_OFF_QUIETLY)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuses_address)


def _tcp_info(sock: socket.socket) -> tuple[int, ...]:
    return _TCP_INFO.unpack(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size))


def _remote_address(sock: socket.socket) -> Address | None:
    """Unlike `getpeername`, this also works while a connection is being made, and after it has ended."""
    is_version_6 = sock.family == socket.AF_INET6
    try:
        raw = sock.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, 28 if is_version_6 else 16)
    except OSError:
        return None
    return socket.inet_ntop(sock.family, raw[8:24] if is_version_6 else raw[4:8]), int.from_bytes(raw[2:4])


def _plain(address: Address) -> Address:
    return address[0].removeprefix(_MAPPED_PREFIX), address[1]


def _is_loopback(address: Address) -> bool:
    host, _ = _plain(address)
    return host.startswith("127.") or host == "::1"
