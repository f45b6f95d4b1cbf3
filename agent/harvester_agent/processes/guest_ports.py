"""Connects the agent to a TCP port on which a guest listens, and never to any other program's.

A guest with a network namespace of its own is reached through a socket that was made in there. Where a guest
shares the machine's network, its processes must hold every socket that could take the connection.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

import psutil

from harvester.errors import RequestError
from harvester_agent.processes.tree import ProcessTree
from harvester_checkpoint import tcp_table

_CONNECTING_S = 5.0
_SOCKETS_PER_HELPER = 32
_SOCKET_MAKER = (
    "import sys; sys.path.append(sys.argv[1]); from supervisor.socket_maker import main; "
    "main(*map(int, sys.argv[2:]))"
)
_LOOPBACKS_OF_WILDCARDS = {"0.0.0.0": ("127.0.0.1",), "::": ("::1", "127.0.0.1")}


class _Listener(NamedTuple):
    host: str
    is_the_guests: bool

    @property
    def reachable_at(self) -> tuple[str, ...]:
        return _LOOPBACKS_OF_WILDCARDS.get(self.host, (self.host,))


class GuestPorts:
    """Makes the connections to one guest. Any thread may use it."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._lock = threading.Lock()
        self._spares: dict[int, list[socket.socket]] = {}
        """Starting a helper is slow, so its sockets are kept here, by their family."""
        self._network = 0
        """The spare sockets are in this namespace. A job gets a new one whenever it is launched again."""

    def connect(self, port: int) -> socket.socket:
        """Returns a new connection, or raises with the reason for the job's user."""
        trouble = f"nothing in the job listens on port {port}"
        for pid, host in self._ways_to(port):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            try:
                with contextlib.ExitStack() as unless_connected:
                    made = socket.socket(family) if pid is None else self._socket_beside(pid, family)
                    connection = unless_connected.enter_context(made)
                    connection.settimeout(_CONNECTING_S)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connection.connect((host, port))
                    # Another program may have taken the port meanwhile. Nothing has been sent to it yet.
                    if pid is not None or host in _shared_hosts(self._tree.list_pids(), port):
                        unless_connected.pop_all()
                        return connection
            except OSError as error:
                trouble = f"the job's port {port} takes no connection: {error.strerror or error}"
        raise RequestError(trouble)

    def close(self) -> None:
        with self._lock:
            self._close_spares()

    def _close_spares(self) -> None:
        while self._spares:
            for spare in self._spares.popitem()[1]:
                spare.close()

    def _ways_to(self, port: int) -> Iterator[tuple[int | None, str]]:
        """Yields the addresses to try, each with a process in its namespace unless that is the machine's."""
        pids = self._tree.list_pids()
        for pid in _one_in_each_own_network(pids):
            for each in tcp_table.read(pid):
                if each.state == tcp_table.LISTENING and each.local[1] == port:
                    for host in _Listener(each.local[0], True).reachable_at:
                        yield pid, host
        for host in _shared_hosts(pids, port):
            yield None, host

    def _socket_beside(self, pid: int, family: int) -> socket.socket:
        guest = os.open(f"/proc/{pid}", os.O_RDONLY)
        try:
            with self._lock:
                if (network := os.stat("ns/net", dir_fd=guest).st_ino) != self._network:
                    self._close_spares()
                    self._network = network
                spares = self._spares.setdefault(family, [])
                if not spares:
                    spares += _make_sockets(guest, family)
                return spares.pop()
        finally:
            os.close(guest)


def _network_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/net").st_ino
    return None


def _one_in_each_own_network(pids: list[int]) -> list[int]:
    machines = _network_of(os.getpid())
    by_network = {_network_of(pid): pid for pid in reversed(pids)}
    return [pid for network, pid in by_network.items() if network not in (None, machines)]


def _make_sockets(guest: int, family: int) -> list[socket.socket]:
    if sys.platform != "linux":
        raise OSError("only Linux has network namespaces")
    own_end, helpers_end = socket.socketpair()
    with own_end:
        with helpers_end:
            inherited = helpers_end.fileno(), guest
            numbers = map(str, (*inherited, int(family), _SOCKETS_PER_HELPER))
            command = [sys.executable, "-I", "-S", "-c", _SOCKET_MAKER, str(Path(__file__).parents[1])]
            helper = subprocess.run(
                [*command, *numbers], pass_fds=inherited, capture_output=True, text=True, check=False
            )
        descriptors = socket.recv_fds(own_end, 1, _SOCKETS_PER_HELPER)[1]
    if not descriptors:
        cause = helper.stderr.strip().rpartition("\n")[2]
        raise OSError(f"the agent cannot enter the job's network ({cause})")
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return [socket.socket(fileno=descriptor) for descriptor in descriptors]


def _shared_hosts(pids: list[int], port: int) -> list[str]:
    """Returns the machine's loopback addresses at which only the guest listens on this port."""
    listeners = _machines_listeners(pids, port)
    taken = {host for each in listeners if not each.is_the_guests for host in each.reachable_at}
    hosts = (host for each in listeners for host in each.reachable_at)
    return [host for host in hosts if host not in taken and ip_address(host).is_loopback]


if sys.platform == "linux":

    def _machines_listeners(pids: list[int], port: int) -> list[_Listener]:
        found = [
            each for each in tcp_table.read() if each.state == tcp_table.LISTENING and each.local[1] == port
        ]
        held = set(_open_files(pids)) if found else set()
        return [_Listener(each.local[0], f"socket:[{each.inode}]" in held) for each in found]

    def _open_files(pids: list[int]) -> Iterator[str]:
        for pid in pids:
            with contextlib.suppress(OSError):
                for descriptor in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError):
                        yield os.readlink(f"/proc/{pid}/fd/{descriptor}")

else:

    def _machines_listeners(pids: list[int], port: int) -> list[_Listener]:
        """Asks each process, since macOS lists all sockets only for root. Other accounts' stay unseen."""
        listeners = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                listeners += [
                    _Listener(each.laddr.ip, process.pid in pids)
                    for each in process.net_connections("tcp")
                    if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port
                ]
        return listeners
