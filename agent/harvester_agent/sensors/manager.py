"""Runs the agent's own sensors, and takes the reports of each login's watcher."""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection

from harvester.config.agent import DESKTOP_SENSORS
from harvester.host import paths
from harvester.ipc import messages
from harvester.ipc.connection import Caller, IpcConnection
from harvester_agent import clock
from harvester_agent.core.sensor_events import INHIBITOR, KEYBOARD, Input, SensorHealth
from harvester_agent.sensors import coverage, desktop, login
from harvester_agent.sensors.base import Sensor, SensorThread, SensorUnavailable, period_for
from harvester_agent.sensors.coverage import LoginSensor
from harvester_agent.sensors.inhibitors import InhibitorSensor
from harvester_agent.sensors.terminals import TerminalSensor

_FIRST_LOOK_S = 1.0
_LOOK_S_MAX = 2.5
_MESSAGES_PER_S_MAX = 200


class SensorManager:
    """Passes all input on to the agent's core.

    It is also the sensor that checks that every login is watched.
    """

    name = "logins"

    def __init__(
        self, names: Collection[str], idle_after_s: float, post: Callable[[Input | SensorHealth], None]
    ) -> None:
        self._post = post
        self.idle_after_s = idle_after_s
        self.period_s = period_for(idle_after_s)
        self.is_resting = False
        """While this is true, the sensors look only when `look` is called."""
        self._lock = threading.Lock()
        self._has_heard = threading.Condition()
        self._asked_at = -math.inf
        self._silent: set[IpcConnection] = set()
        """These watchers have been told to look, and have said nothing since."""
        self._by_watcher: dict[IpcConnection, dict[str, LoginSensor]] = {}
        self._closely = False
        self._keep_awake = False
        self._keeping_awake: dict[IpcConnection, tuple[str, str | None]] = {}
        """These watchers hold off their desktops' sleep. Each is given with its account and login."""
        self._logins: list[login.Login] | None = None
        auto = "auto" in names
        named = tuple(name for name in names if name in DESKTOP_SENSORS)
        self._lists_logins = auto or "logins" in names
        has_desktop = bool(auto or named) and paths.has_display()
        self._left_to_watchers = () if has_desktop else named

        self._in_own_login = self._start(desktop.sensors(named, post) if has_desktop else [])
        self._inhibitors = None
        if has_desktop:
            self._inhibitors = SensorThread(InhibitorSensor(post), InhibitorSensor.period_s(idle_after_s))
            self._inhibitors.has_looked.wait(_FIRST_LOOK_S)
        others: list[Sensor] = []
        if sys.platform != "win32" and (auto or "tty" in names):
            others.append(TerminalSensor(post))
        self._input_threads = self._in_own_login + self._start(others)
        self._coverage_threads = self._start([self] if names else [])
        self._threads = self._input_threads + self._coverage_threads

    def health(self) -> tuple[SensorHealth, ...]:
        return tuple(thread.health for thread in self._threads)

    def working(self) -> list[str]:
        """Returns the names of the sensors, those of the watchers included."""
        every = (*self.health(), *(each.health for each in self._watchers_sensors()))
        return list(dict.fromkeys(each.name for each in every))

    def set_idle_after(self, idle_after_s: float) -> None:
        """Has every sensor, the watchers' too, look often enough for a new quiet time."""
        self.idle_after_s = idle_after_s
        self.period_s = period_for(idle_after_s)
        self._set_timers()
        if self._inhibitors:
            self._inhibitors.look_every(InhibitorSensor.period_s(idle_after_s))

    def rest(self, is_resting: bool) -> None:
        """Stops or starts the sensors' timers, the watchers' too."""
        if is_resting != self.is_resting:
            self._asked_at = clock.now()
            self.is_resting = is_resting
            self._set_timers()

    def look(self) -> None:
        """Has every resting sensor look now, and waits a little for them. What they see is posted first."""
        asked_at = clock.now()
        deadline = asked_at + _LOOK_S_MAX
        # A watcher that has hung is not told again, or its socket would fill up.
        watchers = self._by_watcher.keys() - self._silent
        self._silent.update(watchers)
        self._tell_watchers(watchers)
        _look_at_once(self._input_threads, deadline)
        with self._has_heard:
            self._has_heard.wait_for(
                lambda: all(self._has_answered(each, asked_at) for each in watchers), deadline - clock.now()
            )
        self._asked_at = asked_at
        _look_at_once(self._coverage_threads, clock.now() + _FIRST_LOOK_S)

    def watch_closely(self, closely: bool) -> None:
        for thread in self._threads:
            thread.watch_closely(closely)

    def ask_to_keep_awake(self, is_wanted: bool) -> bool:
        """Passes the wish on to the watchers, and returns whether the one at the screen has met it."""
        if is_wanted != self._keep_awake:
            self._keep_awake = is_wanted
            self._tell_watchers()
        holders = list(self._keeping_awake.values())
        return not all(coverage.is_switched_away_from(*holder, self._logins) for holder in holders)

    def serve(self, connection: IpcConnection, caller: Caller, its_login: str | None) -> None:
        """Serves one watcher until it hangs up.

        What it says of its sensor counts only for the caller's own logins.
        """
        try:
            with self._lock:
                self._by_watcher[connection] = {}
                connection.send(self._sensor_config())
            while True:
                began = clock.now()
                for _ in range(_MESSAGES_PER_S_MAX):
                    self._hear(connection, connection.receive(messages.ToAgent, None), caller, its_login)
                time.sleep(max(0.0, began + 1 - clock.now()))
        finally:
            with self._lock:
                del self._by_watcher[connection]
            self._keeping_awake.pop(connection, None)
            self._silent.discard(connection)
            self._post(Input(clock.now(), KEYBOARD))  # Until the next look, nothing is known of that login.

    def poll(self, closely: bool) -> bool:
        if closely != self._closely:
            self._closely = closely
            self._tell_watchers()
        before = self._logins
        self._logins = login.logins() if self._lists_logins else None
        if before is not None and any(
            each.has_seat and each.is_active and each not in before for each in self._logins or ()
        ):
            self._post(Input(clock.now(), KEYBOARD))  # Someone has logged in, or has switched user.
        own = (
            LoginSensor(login.own_account(), os.environ.get("XDG_SESSION_ID"), each.health)
            for each in self._in_own_login
        )
        sensors = [*own, *self._watchers_sensors()]
        expected_at = self._asked_at if self.is_resting else clock.now()
        if why := coverage.blind_spot(sensors, self._logins, self._left_to_watchers, expected_at):
            raise SensorUnavailable(why)
        return False

    def _hear(
        self, connection: IpcConnection, message: messages.ToAgent, caller: Caller, its_login: str | None
    ) -> None:
        match message:
            case messages.InputSeen(ago_s, kind) if kind == INHIBITOR:
                if not coverage.is_switched_away_from(caller.account, its_login, self._logins):
                    self._post(Input(clock.now() - ago_s, kind))
            case messages.InputSeen(ago_s):
                self._post(Input(clock.now() - ago_s, KEYBOARD))
            case messages.KeepingAwake(is_held=True):
                self._keeping_awake[connection] = caller.account, its_login
            case messages.KeepingAwake():
                self._keeping_awake.pop(connection, None)
            case messages.SensorStatus(name, trouble) if name in DESKTOP_SENSORS:
                health = SensorHealth(name, clock.now(), trouble)
                # A watcher that has named no sensor may change its mind about which one works.
                kept = self._by_watcher[connection] if self._left_to_watchers else {}
                self._by_watcher[connection] = kept | {name: LoginSensor(caller.account, its_login, health)}
                self._silent.discard(connection)
                with self._has_heard:
                    self._has_heard.notify_all()

    def _has_answered(self, watcher: IpcConnection, asked_at: float) -> bool:
        sensors = self._by_watcher.get(watcher, {}).values()
        return all((sensor.health.heard_at or 0.0) >= asked_at for sensor in sensors)

    def _set_timers(self) -> None:
        for thread in self._threads:
            thread.look_every(None if self.is_resting else self.period_s)
        self._tell_watchers()

    def _watchers_sensors(self) -> list[LoginSensor]:
        return [each for sensors in list(self._by_watcher.values()) for each in sensors.values()]

    def _tell_watchers(self, only: Collection[IpcConnection] | None = None) -> None:
        with self._lock:
            for connection in (each for each in self._by_watcher if only is None or each in only):
                with contextlib.suppress(OSError):
                    connection.send(self._sensor_config())

    def _sensor_config(self) -> messages.SensorConfig:
        return messages.SensorConfig(
            self._closely, self.idle_after_s, self._left_to_watchers, self._keep_awake, self.is_resting
        )

    def _note_health(self, health: SensorHealth) -> None:
        if health.trouble:  # A failure must not wait for the next sample.
            self._post(health)

    def _start(self, sensors: list[Sensor]) -> list[SensorThread]:
        threads = [SensorThread(sensor, self.period_s, self._note_health) for sensor in sensors]
        for thread in threads:
            thread.has_looked.wait(_FIRST_LOOK_S)
        return threads


def _look_at_once(threads: list[SensorThread], deadline: float) -> None:
    for thread in threads:
        thread.look_every(None)
    for thread in threads:
        thread.has_looked.wait(deadline - clock.now())
