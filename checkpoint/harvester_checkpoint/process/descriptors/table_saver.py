"""Describes the descriptors of all the job's processes, and each open file description behind them once.

The engine takes a copy of each description, and looks at that. It must close those before the job runs on.
"""

import os
import re
import select
import socket
import stat
import struct
import sys
from collections.abc import Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors import (
    events,
    internet_sockets,
    locks,
    pipes,
    positions,
    unix_sockets,
)
from harvester_checkpoint.process.descriptors.fetching import fetch
from harvester_checkpoint.process.descriptors.outside_connections import OutsideConnections
from harvester_checkpoint.process.errors import Postponed, Refused, blaming
from harvester_checkpoint.process.files.catalogue import Catalogue, kind_of
from harvester_checkpoint.process.files.folders import OwnFolders
from harvester_checkpoint.process.image.records import (
    AgentStream,
    Description,
    Descriptor,
    Epoll,
    EpollEntry,
    Message,
    OpenFile,
    Pipe,
    PipeEnd,
    Target,
)
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import Shared, is_shared
from harvester_checkpoint.process.tasks.remote import Remote

_IO_URING = "anon_inode:[io_uring]"
_EPOLL = "anon_inode:[eventpoll]"
_EPOLL_ENTRY = re.compile(r"^tfd: *(\d+) events: *(\w+) data: *(\w+)", re.MULTILINE)


class _Found:
    """One description, with the engine's copy of it and the descriptors that lead to it."""

    def __init__(self, copy: int, pid: int) -> None:
        self.copy = copy
        self.pid = pid
        """Refusals name this process."""
        self.holders: list[tuple[int, int]] = []
        self.status = os.fstat(copy)
        self.link = os.readlink(f"/proc/self/fd/{copy}")
        self.info = procfs.read(f"/proc/self/fdinfo/{copy}")
        fields = procfs.fields(self.info)
        self.flags = int(fields["flags"], 8) & ~os.O_CLOEXEC
        self.position = int(fields["pos"])
        is_a_socket = stat.S_ISSOCK(self.status.st_mode) and not self.flags & os.O_PATH
        self.socket = socket.socket(fileno=copy) if is_a_socket else None
        self.queue: tuple[Message, ...] = ()

    @property
    def is_a_unix_socket(self) -> bool:
        return self.socket is not None and self.socket.family == socket.AF_UNIX

    def close(self) -> None:
        os.close(self.socket.detach() if self.socket else self.copy)


class TableSaver:
    def __init__(
        self, agent_streams: Sequence[int], catalogue: Catalogue, folders: OwnFolders, *, has_network: bool
    ) -> None:
        """`agent_streams` are the engine's own descriptors that it passed on to the job."""
        self.pipes: list[Pipe] = []
        self._streams = {_inode_of(os.fstat(each)): (index, each) for index, each in enumerate(agent_streams)}
        self._catalogue = catalogue
        self._folders = folders
        self._has_network = has_network
        self._found: list[_Found] = []
        self._by_inode: dict[tuple[int, int], list[int]] = {}
        self._pipe_positions: dict[tuple[int, int], int] = {}
        self._tables: dict[int, set[int]] = {}

    def add_process(self, remote: Remote) -> tuple[Descriptor, ...]:
        pid = remote.pid
        self._tables[pid] = set(map(int, os.listdir(f"/proc/{pid}/fd")))
        descriptors = []
        numbers = sorted(self._tables[pid])
        if any(os.readlink(f"/proc/{pid}/fd/{number}") == _IO_URING for number in numbers):
            raise Refused("uses io_uring")  # Such a descriptor cannot even be sent.
        adopted = [self._adopt(copy, pid) for copy in fetch(remote, numbers)]
        for number, position in zip(numbers, adopted, strict=True):
            self._found[position].holders.append((pid, number))
            info = procfs.read(f"/proc/{pid}/fdinfo/{number}")
            closes_on_exec = bool(int(procfs.fields(info)["flags"], 8) & os.O_CLOEXEC)
            own_locks = tuple(lock for lock in locks.parse(info) if lock.kind == locks.OF_A_PROCESS)
            descriptors.append(Descriptor(number, position, closes_on_exec, own_locks))
        return tuple(descriptors)

    def describe_all(self) -> tuple[Description, ...]:
        for found in self._found:  # The list grows by the descriptors that are in flight.
            if found.socket and found.is_a_unix_socket:
                with blaming(found.pid):
                    found.queue = self._peek_queue(found.socket, found.pid)
        sockets = self._describe_unix_sockets() | self._describe_internet_sockets()
        descriptions = []
        for position, found in enumerate(self._found):
            with blaming(found.pid):
                if found.flags & os.O_ASYNC:
                    raise Refused("has a descriptor that signals when it is ready (O_ASYNC)")
                target = sockets[position] if position in sockets else self._describe(found)
                descriptions.append(Description(target, found.flags, tuple(locks.parse(found.info))))
        return tuple(descriptions)

    def close(self) -> None:
        while self._found:
            self._found.pop().close()

    def _adopt(self, copy: int, pid: int) -> int:
        """Takes over a copy of a descriptor, and returns the position of its description."""
        alike = self._by_inode.setdefault(_inode_of(os.fstat(copy)), [])
        for position in alike:
            if _is_same(copy, self._found[position].copy):
                os.close(copy)
                return position
        alike.append(len(self._found))
        self._found.append(_Found(copy, pid))
        return alike[-1]

    def _peek_queue(self, sock: socket.socket, pid: int) -> tuple[Message, ...]:
        return unix_sockets.peek_queue(sock, lambda copy: self._adopt(copy, pid))

    def _describe_unix_sockets(self) -> dict[int, Target]:
        by_inode = {each.status.st_ino: at for at, each in enumerate(self._found) if each.is_a_unix_socket}
        unaccepted: set[int] = set()
        for inode, position in by_inode.items():
            with blaming(self._found[position].pid):
                unaccepted.update(unix_sockets.diagnose(inode).waiting)
        described: dict[int, Target] = {}
        for position in by_inode.values():
            found = self._found[position]
            assert found.socket
            with blaming(found.pid):
                described[position] = unix_sockets.save(
                    found.socket, found.queue, by_inode, unaccepted, self._folders
                )
        return described

    def _describe_internet_sockets(self) -> dict[int, Target]:
        sockets = {
            position: found.socket
            for position, found in enumerate(self._found)
            if found.socket and internet_sockets.is_known(found.socket)
        }
        by_ends = {internet_sockets.ends_of(sock): (position, sock) for position, sock in sockets.items()}
        outside = OutsideConnections(sockets.values())
        described: dict[int, Target] = {}
        for position, sock in sockets.items():
            ends = internet_sockets.ends_of(sock)
            peer = by_ends.get((ends[1], ends[0])) if ends else None
            with blaming(self._found[position].pid):
                described[position] = internet_sockets.save(
                    sock, peer, outside, has_network=self._has_network
                )
        return described

    def _describe(self, found: _Found) -> Target:
        if stream := self._streams.get(_inode_of(found.status)):
            index, own = stream
            return AgentStream(index, not _is_same(own, found.copy), found.position)
        if found.socket:
            raise Postponed(f"has a socket of the family {getattr(found.socket.family, 'name', 'unknown')}")
        if stat.S_ISFIFO(found.status.st_mode) and not found.flags & os.O_PATH:
            return self._describe_pipe(found)
        if found.link == _EPOLL:
            return self._describe_epoll(found)
        if found.link.startswith("/"):
            may_write = found.flags & os.O_ACCMODE != os.O_RDONLY
            file = self._catalogue.add_open(f"/proc/self/fd/{found.copy}", may_write=may_write)
            return OpenFile(file, found.position, positions.is_at_end(found.copy, found.link, found.position))
        if (event_source := events.save(found.copy, found.link, self._folders.path_of)) is None:
            raise Refused(f"uses {kind_of(found.link)}")
        return event_source

    def _describe_pipe(self, found: _Found) -> PipeEnd:
        if found.flags & os.O_DIRECT:
            raise Refused("has a pipe in packet mode")
        is_named = found.link.startswith("/") and found.status.st_nlink > 0
        if is_named and not self._folders.holds(found.link):
            raise Refused(f"uses the FIFO {found.link}, which programs outside the job can reach")
        if (inode := _inode_of(found.status)) not in self._pipe_positions:
            self._pipe_positions[inode] = len(self.pipes)
            path = self._folders.path_of(found.status.st_ino) if is_named else None
            self.pipes.append(pipes.save(found.copy, path))
        has_writer = any(self._found[each].flags & os.O_ACCMODE for each in self._by_inode[inode])
        awaits_writer = not (has_writer or pipes.events_of(found.copy) & (select.POLLHUP | select.POLLIN))
        return PipeEnd(self._pipe_positions[inode], awaits_writer and is_named)

    def _describe_epoll(self, found: _Found) -> Epoll:
        entries: list[EpollEntry] = []
        earlier: dict[str, int] = {}
        for target, wanted, data in _EPOLL_ENTRY.findall(found.info):
            occurrence = earlier[target] = earlier.get(target, -1) + 1
            for pid, number in found.holders:
                slot = struct.pack("3I", number, int(target), occurrence)
                if int(target) in self._tables[pid] and is_shared(
                    Shared.EPOLL_TARGET, pid, pid, int(target), slot
                ):
                    entries.append(EpollEntry(pid, number, int(target), int(wanted, 16), int(data, 16)))
                    break
            else:
                raise Postponed("waits with epoll for a descriptor that it has closed")
        return Epoll(tuple(entries))


def _inode_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _is_same(descriptor: int, other: int) -> bool:
    return is_shared(Shared.FILE, os.getpid(), os.getpid(), descriptor, other)
