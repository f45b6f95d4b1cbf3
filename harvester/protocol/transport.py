"""Carries encrypted, authenticated frames over ZeroMQ.

No other module imports ZeroMQ, and there is no plaintext mode.
"""

import contextlib
import math
import os
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import zmq

from harvester.errors import ErrorCode, HarvesterError, RequestError, StandingBy, Unreachable, WrongKey
from harvester.protocol import name_resolution
from harvester.protocol.address import Address, Addresses
from harvester.protocol.backlog import Backlogs
from harvester.protocol.codec import REPLY_BYTES_MAX, REQUEST_BYTES_MAX

_AUTHENTICATOR = "inproc://zeromq.zap.01"
_IPV4_IN_IPV6 = "::ffff:"
_MONITOR = "inproc://connections"
_QUEUED_FRAMES_MAX = 16
_FRAMES_PER_TURN = 64
_HANDSHAKES_PER_TURN = 512
_ADMITTED_PER_TURN = 16
_ADMISSION_S_MAX = 5.0
_LISTEN_BACKLOG = 65535
"""The kernel lowers this to its own limit. A caller that finds the queue full loses at least a second."""
_CONNECT_S = 4.0
_HANDSHAKE_S = 30.0
"""Once TCP has connected, a caller keeps its place this long. Calling again would only lengthen the queue."""
_CONNECTIONS_MAX = 64
_UNHEARD_S_MAX = 2.0
_ABSENT = "it is down, or the network is in the way"
_STANDING_BY = 500
"""A standby ends each handshake with this status of ZeroMQ's authentication protocol."""


class AddressSource(Protocol):
    """Knows where a coordinator is now, which may change while a program runs."""

    def current(self) -> Addresses: ...

    def learn(self, advertised: str) -> None: ...


class Endpoint(NamedTuple):
    """The addresses and the keys that it takes to call a coordinator."""

    addresses: Addresses
    server_key: bytes
    public_key: bytes
    secret_key: bytes
    source: AddressSource | None = None

    @property
    def address(self) -> Address:
        """Returns the first of the addresses."""
        return self.addresses[0]

    def current_addresses(self) -> Addresses:
        return self.source.current() if self.source else self.addresses

    def at(self, address: Address) -> "Endpoint":
        return self._replace(addresses=Addresses([address]), source=None)


class Peer(NamedTuple):
    """The sender of a frame."""

    route: bytes
    """This names one connection."""
    key: str
    """This is the public key that the handshake proved, in hexadecimal."""
    host: str


class _Handshake(NamedTuple):
    """ZeroMQ's question whether a caller may connect."""

    envelope: list[bytes]
    """The answer must begin with these frames."""
    key: str
    asked_at: float


class Listener:
    """A coordinator's socket. A key that `admits` does not know gets no further than the handshake.

    While `admits` is None, every caller is told in the handshake that this coordinator is a standby.

    ZeroMQ reads from its connections in turn, so a request waits behind one from each of the others. When a
    crowd connects, the keys that `can_wait` are therefore admitted only as fast as their requests are read.
    """

    def __init__(self, address: Address, secret_key: bytes, admits: Callable[[str], bool] | None) -> None:
        self.admits = admits
        self.can_wait: Callable[[str], bool] = lambda _: False
        self._waiting: deque[_Handshake] = deque()
        self._context = zmq.Context()
        self._authenticator = self._context.socket(zmq.ROUTER)
        self._socket = _socket(self._context, zmq.ROUTER, REQUEST_BYTES_MAX)
        self._socket.curve_server = True
        self._socket.curve_secretkey = secret_key
        self._socket.zap_domain = b"harvester"
        self._socket.zap_enforce_domain = True  # With no authenticator, refuse everyone.
        self._socket.router_mandatory = True
        self._socket.backlog = _LISTEN_BACKLOG
        self._backlogs = Backlogs()
        self._monitor = self._context.socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # A full queue of events would stop all of ZeroMQ's traffic.
        self._socket.monitor(_MONITOR, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        self._monitor.connect(_MONITOR)
        try:
            self._authenticator.bind(_AUTHENTICATOR)
            first, *others = name_resolution.to_listen_on(address)
            self.port = self._bind(Address(first, address.port))
        except (zmq.ZMQError, OSError) as error:
            self.close()
            cause = os.strerror(error.errno) if isinstance(error, zmq.ZMQError) and error.errno else error
            raise HarvesterError(f"cannot listen on {address}: {cause}; choose another --listen") from error
        for other in others:
            with contextlib.suppress(zmq.ZMQError):  # A name may have an IPv6 address that is not in use.
                self._bind(Address(other, self.port))

    def receive(self, timeout_s: float, wake: int) -> list[tuple[Peer, memoryview]]:
        """Waits for frames, or until the descriptor `wake` can be read."""
        self._wait_and_check_backlogs(0 if self._waiting else timeout_s, wake)
        for _ in range(_HANDSHAKES_PER_TURN):
            if not _readable(self._authenticator):
                break
            self._take_handshake()
        frames = []
        for _ in range(_FRAMES_PER_TURN):
            if not _readable(self._socket):
                break
            route, frame, *surplus = self._socket.recv_multipart(copy=False)
            if not surplus:  # A message of several frames is dropped, and stays in its sender's backlog.
                self._backlogs.note_delivered(int(frame.get(zmq.SRCFD)), len(frame))
                host = str(frame.get("Peer-Address")).removeprefix(_IPV4_IN_IPV6)
                frames.append((Peer(route.bytes, str(frame.get("User-Id")), host), frame.buffer))
        self._admit_waiting(0 if len(frames) == _FRAMES_PER_TURN else _ADMITTED_PER_TURN)
        return frames

    def send(self, peer: Peer, frame: bytes | bytearray) -> bool:
        """Sends without waiting, and returns False if the peer is gone.

        A peer that is not reading loses the frame.
        """
        try:
            self._socket.send_multipart([peer.route, frame], zmq.NOBLOCK, copy=False)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def close(self) -> None:
        self._socket.disable_monitor()
        self._context.destroy(linger=200)

    def _bind(self, address: Address) -> int:
        self._socket.ipv6 = address.is_ipv6
        self._socket.bind(f"tcp://{address}")
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _wait_and_check_backlogs(self, timeout_s: float, wake: int) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            if time.monotonic() >= self._backlogs.due_at:
                self._note_connections()
                self._backlogs.close_the_overfull()
            wait_s = min(deadline, self._backlogs.due_at) - time.monotonic()
            if _wait([self._socket, self._authenticator, wake], wait_s) or time.monotonic() >= deadline:
                return

    def _note_connections(self) -> None:
        while _readable(self._monitor):
            event, descriptor = _next_event(self._monitor)
            if event == zmq.EVENT_ACCEPTED:
                self._backlogs.note_opened(descriptor)
            else:
                self._backlogs.note_closed(descriptor)

    def _take_handshake(self) -> None:
        frames = self._authenticator.recv_multipart()
        route, delimiter, version, request, _domain, _address, _identity, mechanism, *keys = frames
        key = keys[0].hex() if mechanism == b"CURVE" else ""
        handshake = _Handshake([route, delimiter, version, request], key, time.monotonic())
        if self.can_wait(key):
            self._waiting.append(handshake)
        else:
            self._authenticate(handshake)

    def _admit_waiting(self, count: int) -> None:
        """Answers that many, and all that have waited long, so that a busy coordinator shuts nobody out."""
        overdue_at = time.monotonic() - _ADMISSION_S_MAX
        while self._waiting and (count > 0 or self._waiting[0].asked_at < overdue_at):
            self._authenticate(self._waiting.popleft())
            count -= 1

    def _authenticate(self, handshake: _Handshake) -> None:
        self._note_connections()  # A connection must be known before its first message is counted.
        if self.admits is None:
            status = str(_STANDING_BY).encode()
        else:
            status = b"200" if handshake.key and self.admits(handshake.key) else b"400"
        self._authenticator.send_multipart([*handshake.envelope, status, b"", handshake.key.encode(), b""])


class Connection:
    """One connection to an endpoint's first address. After an error, close it and make another."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._address = endpoint.address
        try:
            *preferred, last = name_resolution.resolve(endpoint.address.host)
        except OSError as error:
            raise Unreachable(
                f"cannot reach the coordinator at {self._address}; its name is not known: {error.strerror}"
            ) from error
        for host in preferred:
            try:
                self._open(endpoint, host)
                return
            except (StandingBy, WrongKey):
                raise
            except Unreachable:
                continue
        self._open(endpoint, last)

    def send(self, frame: bytes | bytearray) -> None:
        if len(frame) > REQUEST_BYTES_MAX:
            raise HarvesterError(f"a request of {len(frame)} bytes is over the limit of {REQUEST_BYTES_MAX}")
        try:
            self._socket.send(frame, zmq.NOBLOCK, copy=False)
        except zmq.Again:
            raise Unreachable(f"the coordinator at {self._address} is not reading") from None

    def receive(self, timeout_s: float, wake: int | None = None) -> memoryview | None:
        """Returns the next frame, or None after the timeout or when the descriptor `wake` can be read."""
        _wait([self._socket, self._monitor, *([] if wake is None else [wake])], timeout_s)
        if _readable(self._socket):
            return self._socket.recv(copy=False).buffer
        while _readable(self._monitor):
            if _next_event(self._monitor)[0] == zmq.EVENT_DISCONNECTED:
                raise Unreachable(f"the connection to the coordinator at {self._address} broke")
        return None

    def wait(self, timeout_s: float, descriptor: int, *, to_read: bool, to_write: bool) -> None:
        """Waits until there is something to receive, or the descriptor is ready for what is asked."""
        watched: list[tuple[zmq.Socket[bytes] | int, int]] = [
            (self._socket, zmq.POLLIN),
            (self._monitor, zmq.POLLIN),
        ]
        if wanted := (zmq.POLLIN if to_read else 0) | (zmq.POLLOUT if to_write else 0):
            watched.append((descriptor, wanted))
        zmq.zmq_poll(watched, math.ceil(timeout_s * 1000))

    def close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close(linger=0)

    def _open(self, endpoint: Endpoint, host: str) -> None:
        address = Address(host, endpoint.address.port)
        self._socket = _dealer(zmq.Context.instance(), endpoint, ipv6=address.is_ipv6)
        self._socket.reconnect_ivl = 60_000
        # If ZeroMQ gave the handshake up first, that would look like a coordinator with the wrong key.
        self._socket.handshake_ivl = round(2000 * _HANDSHAKE_S)
        self._monitor = self._socket.get_monitor_socket(addr=f"inproc://monitor-{os.urandom(8).hex()}")
        try:
            self._socket.connect(f"tcp://{address}")
            self._shake_hands()
        except BaseException:
            self.close()
            raise

    def _shake_hands(self) -> None:
        deadline = time.monotonic() + _CONNECT_S
        cause = _ABSENT
        while _wait([self._monitor], deadline - time.monotonic()):
            event, status = _next_event(self._monitor)
            match event:
                case zmq.EVENT_CONNECTED:
                    deadline = time.monotonic() + _HANDSHAKE_S
                    cause = "its port is open but silent, so it may be paused or overloaded"
                case zmq.EVENT_HANDSHAKE_SUCCEEDED:
                    return
                case zmq.EVENT_HANDSHAKE_FAILED_AUTH if status == _STANDING_BY:
                    raise StandingBy(
                        f"the coordinator at {self._address} is a standby, and no leader answers; "
                        "if that lasts, check the database and the coordinators' --advertise"
                    )
                case zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                    raise RequestError(
                        f"the coordinator at {self._address} does not know this key: it was never enrolled; "
                        "ask the pool's admin for an invitation",
                        ErrorCode.DENIED,
                    )
                case zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
                    raise WrongKey(
                        f"what answers at {self._address} does not hold this pool's key, or hung up; "
                        "if the pool was made afresh, join it again"
                    )
                case zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED:
                    cause = _ABSENT
                    break
        raise Unreachable(f"cannot reach the coordinator at {self._address}; {cause}")


class _PeerSocket(NamedTuple):
    addresses: Addresses
    socket: "zmq.Socket[bytes]"
    earlier_dials: int


class Dialer:
    """Sends frames that await no answer to many coordinators. It never waits, and may drop a frame.

    A connection is made anew when a probe on it has had no answer for a while. ZeroMQ does not retry a
    refused handshake, and after a partition TCP's own retries can be minutes apart. Looking a name up would
    mean waiting, so each new connection to a coordinator tries its next address instead, and each round of
    its addresses tries the other of IPv4 and IPv6.
    """

    def __init__(self) -> None:
        self._context = zmq.Context()  # With its own context, a slow name lookup holds up nothing else.
        self._connections: dict[bytes, _PeerSocket] = {}
        """The least recently used connection comes first."""
        self._unheard_since: dict[bytes, float] = {}

    def send(self, endpoint: Endpoint, frame: bytes | bytearray, *, is_probe: bool) -> list[bytes]:
        """Sends a frame, and returns the frames that have come back on that connection meanwhile."""
        key = endpoint.server_key
        now = time.monotonic()
        answers = []
        connection = self._connections.get(key)
        while connection and _readable(connection.socket):
            answers.append(connection.socket.recv())
        if connection and (
            connection.addresses != endpoint.addresses
            or now > self._unheard_since.get(key, now) + _UNHEARD_S_MAX
        ):
            self._hang_up(key)
        if key in self._connections:
            connection = self._connections.pop(key)
        else:
            connection = self._dial(endpoint, connection.earlier_dials + 1 if connection else 0)
        self._connections[key] = connection
        if is_probe:
            self._unheard_since.setdefault(key, now)
        with contextlib.suppress(zmq.Again):
            connection.socket.send(frame, zmq.NOBLOCK)
        return answers

    def note_alive(self, server_key: bytes) -> None:
        self._unheard_since.pop(server_key, None)

    def close(self) -> None:
        self._context.destroy(linger=0)

    def _dial(self, endpoint: Endpoint, earlier_dials: int) -> _PeerSocket:
        if len(self._connections) >= _CONNECTIONS_MAX:
            self._hang_up(next(iter(self._connections)))
        rounds, place = divmod(earlier_dials, len(endpoint.addresses))
        address = endpoint.addresses[place]
        try:
            ipv6 = address.is_ipv6 or (rounds % 2 == 1 and not address.is_numeric)
            dealer = _dealer(self._context, endpoint, ipv6=ipv6)
            dealer.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            raise Unreachable(f"cannot call {address}: {error}") from error
        return _PeerSocket(endpoint.addresses, dealer, earlier_dials)

    def _hang_up(self, key: bytes) -> None:
        self._connections.pop(key).socket.close(linger=0)
        self._unheard_since.pop(key, None)


def _dealer(
    context: "zmq.Context[zmq.Socket[bytes]]", endpoint: Endpoint, *, ipv6: bool
) -> "zmq.Socket[bytes]":
    made = _socket(context, zmq.DEALER, REPLY_BYTES_MAX)
    made.ipv6 = ipv6
    made.curve_serverkey = endpoint.server_key
    made.curve_publickey = endpoint.public_key
    made.curve_secretkey = endpoint.secret_key
    made.routing_id = b"h" + os.urandom(16)  # Nobody can guess it, and so take over the route.
    return made


def _socket(
    context: "zmq.Context[zmq.Socket[bytes]]", kind: int, frame_bytes_max: int
) -> "zmq.Socket[bytes]":
    made = context.socket(kind)
    made.maxmsgsize = frame_bytes_max + 64  # CURVE's envelope counts.
    made.sndhwm = made.rcvhwm = _QUEUED_FRAMES_MAX
    made.tcp_keepalive = 1
    made.tcp_keepalive_idle = 120
    return made


def _next_event(monitor: "zmq.Socket[bytes]") -> tuple[int, int]:
    """Returns the kind of the monitor's next event, and its value."""
    kind, value = struct.unpack_from("=HI", monitor.recv_multipart()[0])
    return kind, value


def _wait(sources: "list[zmq.Socket[bytes] | int]", timeout_s: float) -> bool:
    watched = [(source, zmq.POLLIN) for source in sources]
    return bool(zmq.zmq_poll(watched, math.ceil(max(0.0, timeout_s) * 1000)))


def _readable(source: "zmq.Socket[bytes]") -> bool:
    return _wait([source], 0)
