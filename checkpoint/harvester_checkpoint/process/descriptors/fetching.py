"""Gets the engine copies of a halted process's descriptors, by having the process send them.

`pidfd_getfd` would be simpler, but containers forbid it.
"""

import array
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.tasks.remote import Remote

_PER_MESSAGE = 250
_MESSAGE_HEADER = struct.Struct("QI20xQQ8x")
"""This is a `msghdr` that has the address and the size of its destination, and those of its control data."""
_CONTROL_HEADER = struct.Struct("Qii")
_CONTROL_BYTES = 2048


def fetch(remote: Remote, numbers: Sequence[int]) -> Iterator[int]:
    """Yields a copy of each of these descriptors, which the caller must close."""
    for first in range(0, len(numbers), _PER_MESSAGE):
        yield from _fetch_some(remote, numbers[first : first + _PER_MESSAGE])


def _fetch_some(remote: Remote, numbers: Sequence[int]) -> list[int]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver, remote.with_scratch():
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        receiver.bind("")  # The kernel chooses an abstract name.
        address = struct.pack("H", socket.AF_UNIX) + receiver.getsockname()
        rights = array.array("i", numbers).tobytes()
        control = (
            _CONTROL_HEADER.pack(_CONTROL_HEADER.size + len(rights), socket.SOL_SOCKET, socket.SCM_RIGHTS)
            + rights
        )
        sender = remote.call(Call.SOCKET, socket.AF_UNIX, socket.SOCK_DGRAM, 0)
        try:
            header = _MESSAGE_HEADER.pack(
                remote.put(address), len(address), remote.put(control), len(control)
            )
            remote.call(Call.SENDMSG, sender, header, socket.MSG_DONTWAIT)
        finally:
            remote.call(Call.CLOSE, sender)
        received = {kind: array.array("i", data) for _, kind, data in receiver.recvmsg(0, _CONTROL_BYTES)[1]}
    copies = list(received.get(socket.SCM_RIGHTS, ()))
    is_from_the_job = received[socket.SCM_CREDENTIALS][0] != 0  # Any other sender has no id here.
    if not is_from_the_job or len(copies) != len(numbers):
        for copy in copies:
            os.close(copy)
        raise OSError("its descriptors did not all reach the engine")
    return copies
