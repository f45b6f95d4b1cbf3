"""The compositor's own word on idleness, by `ext_idle_notifier_v1` or KDE's older protocol.

Neither has a counter. Each says when a chosen time has passed with no input and no idle inhibitor, and when
that ends. The few messages that this takes are written here, so that no library needs compiling.
"""

import contextlib
import os
import socket
import struct
import sys
import threading
from collections.abc import Iterator

from harvester_agent import clock
from harvester_agent.core.senses import Input
from harvester_agent.sensors.counter import KIND
from harvester_agent.sensors.sensor import Blind, OnInput

assert sys.platform == "linux"

_QUIET_MS = 300
_ANSWER_S = 3.0
_DISPLAY, _REGISTRY, _CALLBACK, _SEAT, _NOTIFIER, _NOTIFICATION, _PING = range(1, 8)
"""Our objects' ids, which must be taken in order."""
_SYNC, _GET_REGISTRY, _BIND = 0, 1, 0
_ERROR, _GLOBAL, _IDLED = 0, 0, 0
_REQUESTS = {
    "ext_idle_notifier_v1": (1, (_NOTIFICATION, _QUIET_MS, _SEAT)),
    "org_kde_kwin_idle": (0, (_NOTIFICATION, _SEAT, _QUIET_MS)),
}
_HEADER = struct.Struct("=II")


class WaylandSensor:
    name = "wayland"

    def __init__(self, on_input: OnInput) -> None:
        self._on_input = on_input
        self._compositor: _Compositor | None = None

    def poll(self, closely: bool) -> bool:
        if not (self._compositor and self._compositor.is_connected):
            self._compositor = None
            self._compositor = _Compositor(self._on_input)
        self._compositor.ping()
        if not self._compositor.is_idle:
            self._on_input(Input(clock.now() - _QUIET_MS / 1000, KIND))
        return False


class _Compositor:
    def __init__(self, on_input: OnInput) -> None:
        self.is_connected, self.is_idle = True, False
        self._on_input = on_input
        self._pinged_at: float | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        self._events = self._read_events()
        try:
            self._socket.settimeout(_ANSWER_S)
            name = os.environ.get("WAYLAND_DISPLAY") or "wayland-0"
            self._socket.connect(os.path.join(os.environ.get("XDG_RUNTIME_DIR", ""), name))
            self._subscribe()
        except BaseException:
            self._socket.close()
            raise
        self._socket.settimeout(None)
        threading.Thread(target=self._listen, name="wayland", daemon=True).start()

    def ping(self) -> None:
        """A compositor that has hung would otherwise look idle for ever."""
        if (pinged_at := self._pinged_at) is None:
            self._pinged_at = clock.now()
            self._send(_DISPLAY, _SYNC, _PING)
        elif clock.now() > pinged_at + _ANSWER_S:
            raise Blind("the compositor has stopped answering")

    def _subscribe(self) -> None:
        self._send(_DISPLAY, _GET_REGISTRY, _REGISTRY)
        self._send(_DISPLAY, _SYNC, _CALLBACK)
        offered: dict[str, int] = {}
        for sender, opcode, body in self._events:
            if sender == _CALLBACK:
                break
            if (sender, opcode) == (_REGISTRY, _GLOBAL):
                number, length = struct.unpack_from("=II", body)
                offered.setdefault(body[8 : 8 + length - 1].decode(), number)
        protocol = next((name for name in _REQUESTS if name in offered), None)
        if protocol is None or "wl_seat" not in offered:
            raise Blind("the compositor has no protocol for idleness")
        for name, new_id in (("wl_seat", _SEAT), (protocol, _NOTIFIER)):
            self._send(_REGISTRY, _BIND, offered[name], name, 1, new_id)  # Version 1 honours inhibitors.
        opcode, arguments = _REQUESTS[protocol]
        self._send(_NOTIFIER, opcode, *arguments)

    def _listen(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            for sender, opcode, body in self._events:
                if sender == _NOTIFICATION:
                    self.is_idle = opcode == _IDLED
                    self._on_input(Input(clock.now() - self.is_idle * _QUIET_MS / 1000, KIND))
                elif sender == _DISPLAY and opcode == _ERROR:
                    break
                elif sender == _DISPLAY and body == struct.pack("=I", _PING):  # The id is free again.
                    self._pinged_at = None
        self.is_connected = False

    def _send(self, target: int, opcode: int, *arguments: int | str) -> None:
        body = b"".join(map(_encode, arguments))
        self._socket.sendall(_HEADER.pack(target, (_HEADER.size + len(body)) << 16 | opcode) + body)

    def _read_events(self) -> Iterator[tuple[int, int, bytes]]:
        unread = b""
        while data := self._socket.recv(1 << 14):
            unread += data
            while len(unread) >= _HEADER.size:
                sender, word = _HEADER.unpack_from(unread)
                if len(unread) < (size := max(word >> 16, _HEADER.size)):
                    break
                body, unread = unread[_HEADER.size : size], unread[size:]
                yield sender, word & 0xFFFF, body


def _encode(argument: int | str) -> bytes:
    if isinstance(argument, int):
        return struct.pack("=I", argument)
    return _encode(len(argument) + 1) + argument.encode() + bytes(4 - len(argument) % 4)
