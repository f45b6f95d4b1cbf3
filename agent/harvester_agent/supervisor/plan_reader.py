"""Waits for the agent's plan, and takes on the working folder and the descriptors that come with it."""

import _socket  # The public module would add a third to the supervisor's start.
import marshal
import os
import sys

assert sys.platform != "win32"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DESCRIPTORS_MAX = 253
"""Linux passes no more than this in one message."""
_INT_BYTES = 4


def read_plan(inherited_socket: int) -> "tuple[int, dict[str, Any]]":
    """Returns the agent's socket, which may have a new number, and the plan. Exits if none will come."""
    received = _receive_descriptors(inherited_socket)
    if not received:
        os._exit(0)
    with open(inherited_socket, "rb", closefd=False) as file:
        plan = marshal.load(file)
    folder, *descriptors = received
    os.fchdir(folder)
    os.close(folder)

    # The numbers that are wanted may be in use, so everything first moves out of their way.
    first_free = 1 + max(inherited_socket, *received, *plan["descriptors"])
    for number, descriptor in enumerate((inherited_socket, *descriptors), first_free):
        _move(descriptor, number)
    for descriptor, wanted in enumerate(plan["descriptors"], first_free + 1):
        _move(descriptor, wanted)
    agent_socket = os.dup(first_free)  # A low number suits `select`, and the guest does not inherit a copy.
    os.close(first_free)
    return agent_socket, plan


def _receive_descriptors(descriptor: int) -> list[int]:
    agent = _socket.socket(fileno=descriptor)
    _, attachments, _, _ = agent.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTORS_MAX * _INT_BYTES))
    agent.detach()
    return [number for _, _, data in attachments for number in memoryview(data).cast("i")]


def _move(descriptor: int, number: int) -> None:
    os.dup2(descriptor, number)
    os.close(descriptor)
