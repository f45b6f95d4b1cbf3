"""Makes every open file description again in the engine, and gives each process its descriptors."""

import ctypes
import fcntl
import os
import select
import socket
import stat
import struct
import sys
from collections.abc import Mapping, Sequence
from typing import TypeVar

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors import events, internet_sockets, locks, pipes, positions
from harvester_checkpoint.process.descriptors.passing import DescriptorChannel
from harvester_checkpoint.process.descriptors.unix_sockets import UnixSocketBuilder
from harvester_checkpoint.process.files.folders import make_special_files
from harvester_checkpoint.process.files.provider import FileProvider
from harvester_checkpoint.process.image.records import (
    AgentStream,
    Description,
    Descriptor,
    Epoll,
    EpollEntry,
    InternetSocket,
    Job,
    OpenFile,
    PipeEnd,
    UnixSocket,
)
from harvester_checkpoint.process.kernel.calls import Call, call
from harvester_checkpoint.process.tasks.remote import Remote

_Kind = TypeVar("_Kind")
_CREATING_FLAGS = os.O_CREAT | os.O_EXCL | os.O_TRUNC
_EPOLL_CTL_ADD = 1
_EPOLL_CTL_MOD = 3


class TableBuilder:
    """Makes the open file descriptions. The processes must exist by then, since one may lead to a process."""

    def __init__(self, job: Job, files: FileProvider, agent_streams: Sequence[int]) -> None:
        self._job = job
        self._files = files
        self._agent_streams = agent_streams
        make_special_files(job.special_files, stat.S_IFIFO)
        unix = UnixSocketBuilder(self._of_kind(UnixSocket))
        make_special_files(job.special_files, stat.S_IFSOCK)
        self._sockets: dict[int, socket.socket] = unix.sockets | internet_sockets.make_all(
            self._of_kind(InternetSocket)
        )
        self._made = {
            position: sock.fileno() for position, sock in self._sockets.items()
        } | self._make_pipes()
        for position, description in enumerate(job.descriptions):
            if position not in self._made:
                self._made[position] = self._make(description)
        unix.fill(self._made)
        for position, description in enumerate(job.descriptions):
            if not description.flags & os.O_PATH:
                fcntl.fcntl(self._made[position], fcntl.F_SETFL, description.flags)
            for lock in description.locks:
                locks.take_on_description(self._made[position], lock)

    def install(self, remote: Remote, descriptors: Sequence[Descriptor], channel: DescriptorChannel) -> None:
        """Gives a process its descriptors, and takes the channel from it."""
        numbers = {each.number for each in descriptors}
        channel.move_far_end(remote, min(set(range(len(numbers) + 1)) - numbers))
        for number, description, closes_on_exec, _ in descriptors:
            received = channel.give(remote, self._made[description])
            if received != number:
                remote.call(Call.DUP3, received, number, 0)
                remote.call(Call.CLOSE, received)
            if closes_on_exec:
                remote.call(Call.FCNTL, number, fcntl.F_SETFD, fcntl.FD_CLOEXEC)
        channel.close_in(remote)
        for descriptor in descriptors:
            for lock in descriptor.locks:
                locks.take_in_process(remote, descriptor.number, lock)

    def finish(self, remotes: Mapping[int, Remote]) -> None:
        """Starts what waits for events, and closes the engine's copies. `remotes` are by first threads."""
        for position, epoll in self._of_kind(Epoll).items():
            _fill_epoll(self._made[position], epoll, remotes)
        for position, (target, _, _) in enumerate(self._job.descriptions):
            if isinstance(target, events.Saved):
                events.start(target, self._made[position])
        for sock in self._sockets.values():
            sock.detach()
        for descriptor in self._made.values():
            os.close(descriptor)

    def _of_kind(self, kind: type[_Kind]) -> dict[int, _Kind]:
        targets = enumerate(description.target for description in self._job.descriptions)
        return {position: target for position, target in targets if isinstance(target, kind)}

    def _make_pipes(self) -> dict[int, int]:
        both_ends = [pipes.make(pipe) for pipe in self._job.pipes]
        ends = self._of_kind(PipeEnd)
        made = {
            position: pipes.reopen(both_ends[end.pipe], self._job.descriptions[position].flags)
            for position, end in ends.items()
            if not end.awaits_writer
        }
        for descriptor in both_ends:
            os.close(descriptor)
        for position in ends.keys() - made.keys():
            made[position] = os.open(
                self._job.pipes[ends[position].pipe].path or "", os.O_RDONLY | os.O_NONBLOCK
            )
        return made

    def _make(self, description: Description) -> int:
        target, flags, _ = description
        match target:
            case AgentStream():
                own = self._agent_streams[target.stream]
                descriptor = pipes.reopen(own, flags) if target.is_reopened else os.dup(own)
            case OpenFile():
                is_unnamed = flags & os.O_TMPFILE == os.O_TMPFILE
                descriptor = self._files.open(
                    target.file, flags & ~_CREATING_FLAGS & ~(os.O_TMPFILE if is_unnamed else 0)
                )
                if target.is_at_end:
                    positions.go_to_end(descriptor)
                    return descriptor
            case Epoll():
                return call(Call.EPOLL_CREATE1, 0)
            case _:
                assert isinstance(target, events.Saved)
                return events.make(target, flags)
        if target.position:
            os.lseek(descriptor, target.position, os.SEEK_SET)
        return descriptor


def _fill_epoll(descriptor: int, epoll: Epoll, remotes: Mapping[int, Remote]) -> None:
    """Adds the entries. One that had fired once and for all is made to fire again, if it is ready."""

    def control(operation: int, entry: EpollEntry, wanted: int) -> None:
        event = struct.pack("=IQ", wanted, entry.data)
        remotes[entry.tid].call(Call.EPOLL_CTL, entry.epoll, operation, entry.target, event)

    # The kernel adds EPOLLHUP to every entry that is armed.
    for entry in sorted(epoll.entries, key=lambda entry: entry.events & select.EPOLLHUP):
        if entry.events & select.EPOLLHUP:
            control(_EPOLL_CTL_ADD, entry, entry.events)
            continue
        control(_EPOLL_CTL_ADD, entry, entry.events | select.EPOLLIN | select.EPOLLOUT)
        if not call(Call.EPOLL_WAIT, descriptor, ctypes.create_string_buffer(12), 1, 0):
            control(_EPOLL_CTL_MOD, entry, entry.events)
