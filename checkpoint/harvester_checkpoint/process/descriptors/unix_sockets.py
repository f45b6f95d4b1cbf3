"""Saves and restores Unix sockets whose other ends are all within the job, with what waits in them."""

import array
import contextlib
import ctypes
import errno
import os
import select
import socket
import struct
import sys
import termios
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors import socket_options
from harvester_checkpoint.process.descriptors.pipes import count_of, events_of
from harvester_checkpoint.process.errors import Postponed, Refused
from harvester_checkpoint.process.files.folders import OwnFolders
from harvester_checkpoint.process.image.records import Message, UnixName, UnixSocket
from harvester_checkpoint.process.kernel.calls import Call, call

_NETLINK_SOCK_DIAG = 4
_REQUEST = struct.Struct("IHHII BBHIIIii")
_SOCK_DIAG_BY_FAMILY = 20
_SHOW_FILE_PEER_WAITING_AND_LENGTHS = 0x1E
_REPLY_HEADER_BYTES = 32
_REPLY_STATE = 18
_LISTENING = 10
_FILE = 1
_PEER = 2
_WAITING = 3
_LENGTHS = 4
_SHUTDOWN = 6
_READING_IS_SHUT = 1
_WRITING_IS_SHUT = 2
_MESSAGE_BYTES_MAX = 8 << 20
_MESSAGE_HEADER = struct.Struct("16xQQ24x")
"""This is a `msghdr` that has only the address and the number of its buffers."""
_CONTROL_BYTES = 2048
_LARGEST_BUFFER = 1 << 30


class Diagnosis(NamedTuple):
    """What the kernel's `sock_diag` says of a socket. It names other sockets by their inodes."""

    file_inode: int | None
    peer: int | None
    """This is 0 if the other end has been closed, or has not been accepted."""
    backlog: int | None
    waiting: tuple[int, ...]
    shutdown: int


def diagnose(inode: int) -> Diagnosis:
    request = _REQUEST.pack(
        *(_REQUEST.size, _SOCK_DIAG_BY_FAMILY, 1, 0, 0),
        *(socket.AF_UNIX, 0, 0, 0xFFFFFFFF, inode, _SHOW_FILE_PEER_WAITING_AND_LENGTHS, -1, -1),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as link:
        link.send(request)
        reply = link.recv(1 << 16)
    if struct.unpack_from("H", reply, 4)[0] != _SOCK_DIAG_BY_FAMILY:
        raise Refused("has a Unix socket that this kernel cannot describe; load its module unix_diag")
    found: dict[int, bytes] = {}
    offset = _REPLY_HEADER_BYTES
    while offset < len(reply):
        size, kind = struct.unpack_from("HH", reply, offset)
        found[kind] = reply[offset + 4 : offset + size]
        offset += size + -size % 4
    numbers = {kind: tuple(array.array("I", data)) for kind, data in found.items() if kind != _SHUTDOWN}
    return Diagnosis(
        file_inode=numbers[_FILE][0] if _FILE in numbers else None,
        peer=numbers[_PEER][0] if _PEER in numbers else None,
        backlog=numbers[_LENGTHS][1] if reply[_REPLY_STATE] == _LISTENING else None,
        waiting=numbers.get(_WAITING, ()),
        shutdown=found[_SHUTDOWN][0],
    )


def peek_queue(sock: socket.socket, adopt: Callable[[int], int]) -> tuple[Message, ...]:
    """Reads what waits in a socket without taking it.

    `adopt` is given a copy of each descriptor that is in flight, and returns its description.
    """
    if not events_of(sock.fileno()) & select.POLLIN or sock.getsockopt(
        socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    ):
        return ()
    is_a_stream = sock.type == socket.SOCK_STREAM
    if events_of(sock.fileno()) & (select.POLLPRI | (0 if is_a_stream else select.POLLERR)):
        raise Postponed("has a socket with urgent data or an error waiting")
    own_offset = sock.getsockopt(socket.SOL_SOCKET, socket_options.PEEK_OFFSET)
    queue: list[Message] = []
    offset = 0
    size = count_of(sock.fileno()) if is_a_stream else sys.maxsize
    peeked = None
    try:
        # A read past a stream's end would take the error that may wait there.
        while offset < size and (peeked := _peek(sock, offset)) and any(peeked):
            data, passed = peeked
            descriptions = tuple(map(adopt, passed))
            plain_bytes = _bytes_before_descriptors(sock, offset, len(data)) if passed else 0
            queue += [Message(data[:plain_bytes])] if plain_bytes else []
            queue.append(Message(data[plain_bytes:], descriptions))
            offset += len(data)
    finally:
        sock.setsockopt(socket.SOL_SOCKET, socket_options.PEEK_OFFSET, own_offset)
    if (
        sock.type != socket.SOCK_STREAM
        and (not queue or peeked)
        and not events_of(sock.fileno()) & select.POLLRDHUP
    ):
        raise Postponed("has a socket in which an empty message waits")
    return tuple(queue)


def save(
    sock: socket.socket,
    queue: tuple[Message, ...],
    descriptions: Mapping[int, int],
    unaccepted: set[int],
    folders: OwnFolders,
) -> UnixSocket:
    """`descriptions` has those of all the job's Unix sockets, and `unaccepted` some of them, by inode."""
    inode = os.fstat(sock.fileno()).st_ino
    found = diagnose(inode)
    if 0 in found.waiting or (inode in unaccepted and count_of(sock.fileno(), termios.TIOCOUTQ)):
        raise Postponed("has written to a connection that has not been accepted")
    if not descriptions.keys() >= {*found.waiting, *filter(None, [found.peer])}:
        raise Refused("is connected to a program outside the job, by a Unix socket")
    if queue and sock.type == socket.SOCK_DGRAM and not (found.peer and diagnose(found.peer).peer == inode):
        raise Postponed("has a datagram socket in which messages wait")
    has_lost_peer = found.peer == 0 and inode not in unaccepted
    if (
        has_lost_peer
        and sock.type != socket.SOCK_DGRAM
        and found.shutdown != _READING_IS_SHUT | _WRITING_IS_SHUT
    ):
        raise Refused("is connecting to a program outside the job, by a Unix socket")
    return UnixSocket(
        int(sock.type),
        socket_options.save(sock),
        name=_name(sock.getsockname(), found.file_inode, folders),
        peer=descriptions[found.peer] if found.peer else None,
        closed_peer=(_name(sock.getpeername(), None, folders) or UnixName(b"")) if has_lost_peer else None,
        backlog=found.backlog,
        waiting=tuple(descriptions[each] for each in found.waiting),
        queue=queue,
        shutdown=found.shutdown,
        was_reset=bool(events_of(sock.fileno()) & select.POLLERR),
    )


class UnixSocketBuilder:
    """Makes the sockets. `fill` comes once every description exists, since any may be in flight."""

    def __init__(self, saved: Mapping[int, UnixSocket]) -> None:
        self.sockets: dict[int, socket.socket] = {}
        self._saved = saved
        self._closed_peers: dict[int, socket.socket] = {}
        # A connection is made through a passing listener, so it comes before the lasting ones.
        for position, each in saved.items():
            if position not in self.sockets and self._is_one_of_a_pair(position):
                self._connect(position, each)
        for position, each in sorted(
            saved.items(), key=lambda item: bool(item[1].name and item[1].name.has_file)
        ):
            if position not in self.sockets:
                self.sockets[position] = _new_socket(each.type, each.name)
        for position, each in saved.items():
            if each.backlog is not None:
                self.sockets[position].listen(each.backlog)
            for client in each.waiting:
                _connect_to(self.sockets[client], each.name)
            if each.peer is not None and not self._is_one_of_a_pair(position):
                _connect_to(self.sockets[position], saved[each.peer].name)

    def fill(self, descriptors: Mapping[int, int]) -> None:
        for position, each in self._saved.items():
            for message in each.queue:
                sender = self._closed_peers[position] if each.peer is None else self.sockets[each.peer]
                _send(sender, message.data, [descriptors[passed] for passed in message.descriptions])
        for position, peer in self._closed_peers.items():
            if self._saved[position].was_reset:
                self.sockets[position].send(b"unread")
            peer.close()
        for position, each in self._saved.items():
            socket_options.restore(self.sockets[position], each.options)
            if each.shutdown:
                self.sockets[position].shutdown(each.shutdown - 1)

    def _is_one_of_a_pair(self, position: int) -> bool:
        each = self._saved[position]
        if each.peer is None:
            return each.closed_peer is not None
        other = self._saved[each.peer]
        return each.type != socket.SOCK_DGRAM or (other.peer == position and not (each.name or other.name))

    def _connect(self, position: int, saved: UnixSocket) -> None:
        peers_name = saved.closed_peer if saved.peer is None else self._saved[saved.peer].name
        peers_name = peers_name if peers_name and peers_name.address else None
        listened = [
            each.name.address for each in self._saved.values() if each.name and each.backlog is not None
        ]
        if saved.type == socket.SOCK_DGRAM or not (saved.name or peers_name):
            own, peer = socket.socketpair(socket.AF_UNIX, saved.type)
            if saved.name:
                _bind(own, saved.name)
        elif saved.name and (not peers_name or saved.name.address in listened):
            own, peer = _accept(saved.type, saved.name, peers_name)
        else:
            assert peers_name
            peer, own = _accept(saved.type, peers_name, saved.name)
        self.sockets[position] = own
        if saved.peer is None:
            self._closed_peers[position] = peer
        else:
            self.sockets[saved.peer] = peer


def _peek(sock: socket.socket, offset: int) -> tuple[bytes, list[int]] | None:
    sock.setsockopt(socket.SOL_SOCKET, socket_options.PEEK_OFFSET, offset)
    try:
        data, control, flags, _ = sock.recvmsg(
            _MESSAGE_BYTES_MAX, _CONTROL_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT
        )
    except BlockingIOError:
        return None
    passed = [each for _, kind, raw in control if kind == socket.SCM_RIGHTS for each in array.array("i", raw)]
    if flags & socket.MSG_CTRUNC or (data and any(kind != socket.SCM_RIGHTS for _, kind, _ in control)):
        for descriptor in passed:
            os.close(descriptor)
        raise Postponed("has a socket in which credentials wait")
    return data, passed


def _bytes_before_descriptors(sock: socket.socket, offset: int, size: int) -> int:
    """Finds where the message that carries descriptors starts, among the bytes that one read has returned.

    In a stream a read joins earlier messages to that one. If its last byte cannot be stored, it returns only
    the earlier ones.
    """
    if sock.type != socket.SOCK_STREAM:
        return 0
    sock.setsockopt(socket.SOL_SOCKET, socket_options.PEEK_OFFSET, offset)
    buffer = ctypes.create_string_buffer(size)
    vectors = (ctypes.c_size_t * 4)(ctypes.addressof(buffer), size - 1, 0, 1)
    header = ctypes.create_string_buffer(_MESSAGE_HEADER.pack(ctypes.addressof(vectors), 2))
    try:
        return call(Call.RECVMSG, sock.fileno(), header, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    except OSError as error:
        if error.errno == errno.EFAULT:
            return 0
        raise


def _name(given: str | bytes, file_inode: int | None, folders: OwnFolders) -> UnixName | None:
    address = os.fsencode(given)
    if not address or address.startswith(b"\0"):
        return UnixName(address) if address else None
    name = os.path.normpath(os.fsdecode(address))
    path = folders.path_of(file_inode) if file_inode else None
    if os.path.isabs(name):
        folder = "/"
    else:
        folder = path.removesuffix(name) if path and path.endswith(f"/{name}") else folders.roots[0]
    bound = os.path.realpath(os.path.join(folder, name))
    if not (folders.holds(bound) and os.path.isdir(os.path.dirname(bound))) or path not in (None, bound):
        raise Refused(f"uses the socket {name}, which is not where it was made in the job's own folders")
    return UnixName(address, folder, has_file=path is not None)


def _new_socket(kind: int, name: UnixName | None) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, kind)
    if name:
        _bind(sock, name)
    return sock


def _bind(sock: socket.socket, name: UnixName) -> None:
    with contextlib.chdir(name.folder):
        sock.bind(name.address)
    if not name.has_file:
        _remove_file(name)


def _connect_to(sock: socket.socket, name: UnixName | None) -> None:
    assert name
    sock.setblocking(False)
    with contextlib.chdir(name.folder):
        sock.connect(name.address)


def _accept(kind: int, server: UnixName, client: UnixName | None) -> tuple[socket.socket, socket.socket]:
    """Returns both ends of a new connection, with the accepted one first. It leaves no file behind."""
    connecting = _new_socket(kind, client and client._replace(has_file=False))
    with _new_socket(kind, server._replace(has_file=True)) as listener:
        listener.listen()
        _connect_to(connecting, server)
        _remove_file(server)
        return listener.accept()[0], connecting


def _remove_file(name: UnixName) -> None:
    if not name.address.startswith(b"\0"):
        os.unlink(os.path.join(name.folder, os.fsdecode(name.address)))


def _send(sender: socket.socket, data: bytes, descriptors: list[int]) -> None:
    control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    with _roomy(sender):
        if sender.sendmsg([data], control, socket.MSG_DONTWAIT) != len(data):
            raise OSError("a socket cannot hold here what it held before")


@contextlib.contextmanager
def _roomy(sock: socket.socket) -> Iterator[None]:
    size = sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _LARGEST_BUFFER)
    yield
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size // 2)
