"""Hands the engine's descriptors to a process that is being restored, through a socket that both hold."""

import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.tasks.remote import Remote

_MESSAGE_HEADER = struct.Struct("32xQQ8x")
"""This is a `msghdr` that has only the address and the size of its control data."""
_CONTROL = struct.Struct("16xi4x")


class DescriptorChannel:
    def __init__(self) -> None:
        self._near_end, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._numbers: dict[int, int] = {}

    def move_far_end(self, remote: Remote, number: int) -> None:
        """Gives a process's copy of the socket another number."""
        if number != (present := self._number_in(remote)):
            remote.call(Call.DUP3, present, number, 0)
            remote.call(Call.CLOSE, present)
        self._numbers[remote.pid] = number

    def give(self, remote: Remote, descriptor: int) -> int:
        """Returns the number that the descriptor has in the process, which is the lowest free one."""
        socket.send_fds(self._near_end, [b""], [descriptor])
        control = remote.put(bytes(_CONTROL.size))
        remote.call(Call.RECVMSG, self._number_in(remote), _MESSAGE_HEADER.pack(control, _CONTROL.size), 0)
        received = remote.read(control, _CONTROL.size)
        if not any(received):
            raise OSError("a process may not have so many descriptors here")
        number: int = _CONTROL.unpack(received)[0]
        return number

    @contextmanager
    def lend(self, remote: Remote, descriptor: int) -> Iterator[int]:
        number = self.give(remote, descriptor)
        yield number
        remote.call(Call.CLOSE, number)

    def close_in(self, remote: Remote) -> None:
        remote.call(Call.CLOSE, self._number_in(remote))

    def close(self) -> None:
        self._near_end.close()
        self.far_end.close()

    def _number_in(self, remote: Remote) -> int:
        return self._numbers.get(remote.pid, self.far_end.fileno())
