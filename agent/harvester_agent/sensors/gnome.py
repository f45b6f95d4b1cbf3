"""Reads GNOME's idle monitor, which sees all input under Wayland."""

import contextlib
import threading
from collections import deque
from typing import Any

from harvester.host import dbus
from harvester_agent import clock
from harvester_agent.core.sensor_events import KEYBOARD, Input
from harvester_agent.sensors.base import OnInput, SensorUnavailable

_MONITOR = dbus.Service(
    "org.gnome.Mutter.IdleMonitor", "/org/gnome/Mutter/IdleMonitor/Core", "org.gnome.Mutter.IdleMonitor"
)
_WATCH_S = 30.0
"""A watch is lost silently when the shell restarts, so each is replaced after this long."""


class IdleMonitor:
    costs_the_owner_nothing = True

    def __init__(self, on_input: OnInput) -> None:
        self.is_armed = False
        self._on_input = on_input
        self._connection: Any = None
        self._watching = threading.Lock()

    def idle_s(self) -> float:
        self._connection = self._connection or dbus.connect("SESSION")
        try:
            return float(dbus.call(self._connection, _MONITOR, "GetIdletime")) / 1000
        except OSError as error:
            self._connection.close()
            self._connection = None
            raise SensorUnavailable("GNOME's idle monitor does not answer") from error

    def arm(self) -> None:
        if self._watching.acquire(blocking=False):
            threading.Thread(target=self._watch, name="gnome-watch", daemon=True).start()

    def _watch(self) -> None:
        with contextlib.suppress(OSError), dbus.connect("SESSION") as connection:
            with connection.filter(dbus.listen(connection, _MONITOR, "WatchFired"), queue=deque()) as fired:
                watch = dbus.call(connection, _MONITOR, "AddUserActiveWatch")
                self.is_armed = True
                while not fired:
                    try:
                        connection.recv_messages(timeout=_WATCH_S)
                    except TimeoutError:
                        old = watch
                        watch = dbus.call(connection, _MONITOR, "AddUserActiveWatch")
                        dbus.call(connection, _MONITOR, "RemoveWatch", "u", old)
            self._on_input(Input(clock.now(), KEYBOARD))
        self.is_armed = False
        self._watching.release()
