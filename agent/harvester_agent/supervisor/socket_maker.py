"""Makes sockets inside a guest's network namespace, and hands them to the agent.

This runs as a program of its own, because a process with threads cannot enter a user namespace.
"""

import fcntl
import os
import socket

from . import restrictions

_NS_GET_USERNS = 0xB701


def main(agent_socket: int, namespace: int, family: int, count: int) -> None:
    if restrictions.libc.setns(namespace, 0):
        # An agent that is not root has the right to enter only from the user namespace that owns this one.
        restrictions.checked(restrictions.libc.setns(fcntl.ioctl(namespace, _NS_GET_USERNS), 0))
        restrictions.checked(restrictions.libc.setns(namespace, 0))
    made = [socket.socket(family).detach() for _ in range(count)]
    socket.send_fds(socket.socket(fileno=agent_socket), [b"!"], made)
    os._exit(0)
