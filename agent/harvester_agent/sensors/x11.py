"""Reads X11's idle counter, hears of the next input, and asks whether a program has suspended the saver."""

import contextlib
import os
import struct
import threading
from collections.abc import Callable
from typing import TypeVar

from harvester_agent import clock
from harvester_agent.core.sensor_events import KEYBOARD, Input
from harvester_agent.sensors.base import OnInput, SensorUnavailable
from harvester_agent.sensors.x11_connection import Refused, X11Connection, counted, number_at

_INTERN_ATOM = 16
_LIST_OFFSET = 32
"""A reply that holds a list has its length at byte 8, and its items from here on."""

_SCREEN_SAVER = b"MIT-SCREEN-SAVER"
_QUERY_INFO = 1

_RESOURCES = b"X-Resource"
_QUERY_CLIENTS = 1
_QUERY_CLIENT_RESOURCES = 2

_SYNC = b"SYNC"
_INITIALIZE = 0
_LIST_SYSTEM_COUNTERS = 1
_CREATE_ALARM = 8
_ALARM_NOTIFY = 1
_ALL_ALARM_ATTRIBUTES = 0b111111
_ABSOLUTE = 0
_NEGATIVE_COMPARISON = 3

_Answer = TypeVar("_Answer")


class X11:
    """Asks the X server questions, from one thread. It connects again after an error."""

    def __init__(self) -> None:
        self._connection: X11Connection | None = None

    def idle_s(self) -> float:
        return self._ask(_idle_ms) / 1000

    def saver_is_suspended(self) -> bool:
        return self._ask(_saver_is_suspended)

    def _ask(self, question: Callable[[X11Connection], _Answer]) -> _Answer:
        self._connection = self._connection or _connect()
        try:
            return question(self._connection)
        except OSError:
            self._connection.close()
            self._connection = None
            raise


class IdleAlarm:
    """Has the X server say when its idle counter starts again. It is never told what the input was."""

    costs_the_owner_nothing = True

    def __init__(self, on_input: OnInput) -> None:
        self.is_armed = False
        self._on_input = on_input
        self._listening = threading.Lock()

    def arm(self) -> None:
        if self._listening.acquire(blocking=False):
            threading.Thread(target=self._listen, name="x11-alarm", daemon=True).start()

    def _listen(self) -> None:
        try:
            # If the alarm fails, the counter is polled often instead.
            with (
                contextlib.suppress(SensorUnavailable, OSError),
                contextlib.closing(_connect()) as connection,
            ):
                _set_alarm(connection)
                self.is_armed = True
                connection.wait_for(connection.first_event_of(_SYNC) + _ALARM_NOTIFY)
                self._on_input(Input(clock.now(), KEYBOARD))
        finally:
            self.is_armed = False
            self._listening.release()


def is_wayland() -> bool:
    return bool(os.environ.get("WAYLAND_DISPLAY")) or os.environ.get("XDG_SESSION_TYPE") == "wayland"


def _connect() -> X11Connection:
    if is_wayland():
        raise SensorUnavailable("this is a Wayland desktop, where X sees only some of the input")
    if not os.environ.get("DISPLAY"):
        raise SensorUnavailable("DISPLAY is not set")
    connection = X11Connection()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(connection.close)
        if connection.has_extension(b"XWAYLAND") or not connection.has_extension(_SCREEN_SAVER):
            raise SensorUnavailable("this X server has no idle counter that sees all input")
        on_failure.pop_all()
    return connection


def _idle_ms(connection: X11Connection) -> int:
    reply = connection.ask(
        connection.opcode_of(_SCREEN_SAVER), _QUERY_INFO, struct.pack("=I", connection.root)
    )
    return number_at(reply, 16)


def _saver_is_suspended(connection: X11Connection) -> bool:
    """Looks for a suspension among each client's resources, since no request asks for it directly."""
    suspension = number_at(connection.ask(_INTERN_ATOM, 0, counted(b"SaverSuspend")), 8)
    resources = connection.opcode_of(_RESOURCES)
    for client, _ in _pairs_in(connection.ask(resources, _QUERY_CLIENTS)):
        with contextlib.suppress(Refused):  # The client has gone meanwhile.
            held = connection.ask(resources, _QUERY_CLIENT_RESOURCES, struct.pack("=I", client))
            if suspension in dict(_pairs_in(held)):
                return True
    return False


def _pairs_in(reply: bytes) -> list[tuple[int, int]]:
    return list(struct.iter_unpack("=II", reply[_LIST_OFFSET:]))


def _set_alarm(connection: X11Connection) -> None:
    """Asks for an event once the idle counter is below where it stands now."""
    sync = connection.opcode_of(_SYNC)
    connection.ask(sync, _INITIALIZE, bytes((3, 1)))  # This is the version of the extension.
    counter = _idle_counter_in(connection.ask(sync, _LIST_SYSTEM_COUNTERS))
    threshold_ms = max(0, _idle_ms(connection) - 1)
    # The threshold is a number of 64 bits, with its high half first. So is the step, which is zero.
    attributes = struct.pack("=IIiIIqI", counter, _ABSOLUTE, 0, threshold_ms, _NEGATIVE_COMPARISON, 0, True)
    alarm = struct.pack("=II", connection.new_id(), _ALL_ALARM_ATTRIBUTES)
    connection.send(sync, _CREATE_ALARM, alarm + attributes)


def _idle_counter_in(reply: bytes) -> int:
    header = struct.Struct("=I8xH")
    offset = _LIST_OFFSET
    for _ in range(number_at(reply, 8)):
        counter, name_length = header.unpack_from(reply, offset)
        offset += header.size
        if reply[offset : offset + name_length] == b"IDLETIME":
            return int(counter)
        offset += name_length
        offset += -offset % 4
    raise Refused("this X server has no IDLETIME counter")
