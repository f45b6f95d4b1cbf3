"""Recognises the connections that a program outside the job has made to it over loopback.

The agent makes those, for `harvester forward` and for a service's probe. They cannot follow the job, and must
not keep it from being saved. So they stay open if the job runs on, and are found reset after a resume.
"""

import functools
import os
import socket
from collections.abc import Collection

from harvester_checkpoint import tcp_table
from harvester_checkpoint.process.image.records import Address


class OutsideConnections:
    """Finds them in the kernel's table of sockets, as those whose other end the job does not hold."""

    def __init__(self, sockets: Collection[socket.socket]) -> None:
        """`sockets` are all of the job's TCP and UDP sockets."""
        self._inodes = {os.fstat(each.fileno()).st_ino for each in sockets}
        self._listening_ports = {
            each.getsockname()[1]
            for each in sockets
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        }

    def is_listening_on(self, port: int) -> bool:
        """Says whether the job listens on this port."""
        return port in self._listening_ports

    def includes(self, local: Address, remote: Address) -> bool:
        """Says whether a connection leads to one of the job's listeners, from a process outside the job."""
        return self.is_listening_on(local[1]) and any(
            (each.local, each.remote) == (remote, local) and each.inode and each.inode not in self._inodes
            for each in self._table
        )

    def are_all_unaccepted_at(self, port: int, waiting: int) -> bool:
        """Says whether all of the connections that a listener has yet to accept come from outside."""
        unheld = (each for each in self._table if each.local[1] == port and not each.inode)
        return sum(self.includes(each.local, each.remote) for each in unheld) >= waiting

    @functools.cached_property
    def _table(self) -> list[tcp_table.TcpSocket]:
        return tcp_table.read()
