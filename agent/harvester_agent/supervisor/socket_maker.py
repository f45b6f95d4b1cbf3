"""Makes sockets inside a guest's network namespace, and hands them to the agent.

This runs as a program of its own, because a process with threads cannot enter a user namespace.
"""

import socket
import sys

from . import joining

assert sys.platform == "linux"


def main(agent_socket: int, guest: int, family: int, count: int) -> None:
    """`guest` is the folder in /proc of one of the guest's processes."""
    joining.join_network(guest)
    made = [socket.socket(family).detach() for _ in range(count)]
    socket.send_fds(socket.socket(fileno=agent_socket), [b"!"], made)
