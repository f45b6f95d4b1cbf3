"""Sends requests to the X server, and reads its replies and events.

libxcb, which every X desktop has, finds the display and logs in to it. The few requests that the sensors need
are then written by hand, because a Python library for the whole protocol would take a sixth of the agent's
memory.
"""

import ctypes
import os
import socket
import struct
from functools import cache

from harvester_agent.sensors.base import SensorUnavailable

_ERROR = 0
_REPLY = 1
_PACKET_BYTES = 32
_QUERY_EXTENSION = 98


class _ScreenIterator(ctypes.Structure):
    """This is `xcb_screen_iterator_t`. A screen's description begins with the id of its root window."""

    _fields_ = (("screen", ctypes.POINTER(ctypes.c_uint32)), ("left", ctypes.c_int), ("index", ctypes.c_int))


class Refused(SensorUnavailable):
    """The connection works, and the request did not."""


class X11Connection:
    """A connection for one thread. Numbers travel in this machine's byte order."""

    def __init__(self) -> None:
        xcb = _libxcb()
        self._handle = ctypes.c_void_p(xcb.xcb_connect(None, None))
        if xcb.xcb_connection_has_error(self._handle):
            xcb.xcb_disconnect(self._handle)
            raise SensorUnavailable(
                f"display {os.environ.get('DISPLAY')} is not there, or refuses this account"
            )
        setup = ctypes.c_void_p(xcb.xcb_get_setup(self._handle))
        self.root: int = xcb.xcb_setup_roots_iterator(setup).screen[0]
        self._socket = socket.socket(fileno=os.dup(xcb.xcb_get_file_descriptor(self._handle)))
        self._socket.setblocking(True)
        self._extensions: dict[bytes, bytes] = {}

    def close(self) -> None:
        self._socket.close()
        _libxcb().xcb_disconnect(self._handle)

    def new_id(self) -> int:
        number: int = _libxcb().xcb_generate_id(self._handle)
        return number

    def has_extension(self, name: bytes) -> bool:
        return bool(self._describe(name)[8])

    def opcode_of(self, extension: bytes) -> int:
        if not self.has_extension(extension):
            raise Refused(f"this X server lacks the extension {extension.decode()}")
        return self._describe(extension)[9]

    def first_event_of(self, extension: bytes) -> int:
        return self._describe(extension)[10]

    def send(self, opcode: int, detail: int, body: bytes = b"") -> None:
        """Sends a request. For an extension's, `detail` is the number of the request within it."""
        body += bytes(-len(body) % 4)
        self._socket.sendall(struct.pack("=BBH", opcode, detail, 1 + len(body) // 4) + body)

    def ask(self, opcode: int, detail: int, body: bytes = b"") -> bytes:
        """Sends a request and returns its whole reply. Events that come before the reply are dropped."""
        self.send(opcode, detail, body)
        return self.wait_for(_REPLY)

    def wait_for(self, kind: int) -> bytes:
        """Returns the next packet of this kind, which is a reply or one type of event."""
        while True:
            packet = self._read(_PACKET_BYTES)
            if packet[0] == _ERROR:
                raise Refused(f"the X server answers with error {packet[1]}")
            if packet[0] == _REPLY:
                packet += self._read(4 * number_at(packet, 4))
            if packet[0] == kind:
                return packet

    def _describe(self, extension: bytes) -> bytes:
        if extension not in self._extensions:
            self._extensions[extension] = self.ask(_QUERY_EXTENSION, 0, counted(extension))
        return self._extensions[extension]

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self._socket.recv(size - len(data))):
                raise ConnectionResetError("the X server has hung up")
            data += more
        return data


def counted(name: bytes) -> bytes:
    """Returns a name as a request carries it, after its length."""
    return struct.pack("=H2x", len(name)) + name


def number_at(packet: bytes, offset: int) -> int:
    number: int = struct.unpack_from("=I", packet, offset)[0]
    return number


@cache
def _libxcb() -> ctypes.CDLL:
    try:
        xcb = ctypes.CDLL("libxcb.so.1")
    except OSError as error:
        raise SensorUnavailable("libxcb.so.1 cannot be loaded; install the system's libxcb") from error
    xcb.xcb_connect.restype = ctypes.c_void_p
    xcb.xcb_get_setup.restype = ctypes.c_void_p
    xcb.xcb_setup_roots_iterator.restype = _ScreenIterator
    return xcb
