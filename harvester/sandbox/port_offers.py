"""Lets a Dask scheduler admit the workers that run on its own machine.

A worker reaches no service at its own machine's address, whatever its job claims. So the process that
listens must offer its port, by holding an abstract socket whose name the guest's supervisor looks for.
"""

import contextlib
import socket
import sys
from collections.abc import Iterator

SCHEDULER_VARIABLE = "HARVESTER_DASK_SCHEDULER"
"""This variable of a worker's job holds its scheduler's `host:port`."""


def group_of(scheduler: str) -> str:
    """Returns a name for one cluster's processes that is short enough for a socket's address."""
    import hashlib  # It brings OpenSSL, which an agent needs for nothing else.

    return hashlib.sha256(scheduler.encode()).hexdigest()[:16]


@contextlib.contextmanager
def offer(group: str, address: str, port: int) -> Iterator[None]:
    """Lets this machine's guests of that group reach the listener that is bound to this address and port."""
    with contextlib.ExitStack() as held:
        if sys.platform == "linux":
            name = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            name.bind(f"\0harvester/{group}/{address}/{port}")
        yield
