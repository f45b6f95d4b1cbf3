"""Runs the sensors of one graphical login, and tells the agent what they see."""

import contextlib
import os
import sys
import threading

from harvester.errors import HarvesterError
from harvester.formatting.text import NAME_LENGTH_MAX, clip
from harvester.host.terminal import notice
from harvester.ipc import login_process, messages
from harvester.ipc.client import ANSWER_S, call_agent, receive
from harvester.ipc.connection import IpcConnection
from harvester.model import LONG_TEXT_MAX
from harvester_agent import clock
from harvester_agent.core.sensor_events import Input, SensorHealth
from harvester_agent.power.session_inhibitor import SessionInhibitor
from harvester_agent.sensors import desktop, login
from harvester_agent.sensors.base import SensorThread, period_for
from harvester_agent.sensors.inhibitors import InhibitorSensor

_REPORT_S = 0.9
_UNCONNECTED_PERIOD_S = 2.0
_OUTLIVE_S = 30.0
"""A sensor may keep failing for this long before the watcher asks whether its login has ended."""


def main() -> None:
    Watcher().run()


class Watcher:
    """The program behind `harvester watch`. It reconnects for as long as its login lasts."""

    def __init__(self) -> None:
        self._connection: IpcConnection | None = None
        self._lock = threading.Lock()
        self._threads: list[SensorThread] = []
        self._inhibitors: SensorThread | None = None
        self._latest: Input | None = None
        self._reported: dict[str, SensorHealth] = {}
        self._named: tuple[str, ...] = ()
        self._failing_since: float | None = None
        self._has_worked = False
        self._session_inhibitor = SessionInhibitor()
        self._keeps_awake = False

    def run(self) -> None:
        its_login = os.environ.get("XDG_SESSION_ID", "")[:NAME_LENGTH_MAX] or None
        complaint = ""
        while True:
            try:
                with call_agent(messages.RegisterWatcher(its_login)) as connection:
                    self._follow(connection)
            except HarvesterError as error:
                if complaint != str(error):
                    complaint = str(error)
                    notice(f"{complaint}; trying again")
            self._connection = None
            self._keep_awake(False)
            for thread in self._threads:
                thread.watch_closely(False)
                thread.look_every(_UNCONNECTED_PERIOD_S)
            login_process.rest()

    def _follow(self, connection: IpcConnection) -> None:
        config = receive(connection, messages.SensorConfig, ANSWER_S)
        with self._lock:
            self._connection = connection
            self._reported = {}
            # The last input goes before any report that a sensor works, which would be taken for idleness.
            if self._latest:
                self._send(_saw(self._latest))
        period_s = period_for(config.idle_after_s)
        slow_period_s = InhibitorSensor.period_s(config.idle_after_s)
        if self._inhibitors is None:
            self._inhibitors = SensorThread(InhibitorSensor(self._note_input), slow_period_s)
            self._named = config.sensors
            sensors = desktop.sensors(config.sensors, self._note_input)
            self._threads = [SensorThread(sensor, period_s, self._note_health) for sensor in sensors]
        elif config.sensors != self._named:
            login_process.start_afresh()
        idle_after_s = None
        while True:
            if config.idle_after_s != idle_after_s:
                idle_after_s = config.idle_after_s
                self._inhibitors.look_every(InhibitorSensor.period_s(idle_after_s))
            with self._lock:
                self._reported = {}  # The agent may be waiting to hear from each sensor.
            for thread in self._threads:
                thread.watch_closely(config.closely)
                thread.look_every(None if config.is_resting else period_for(config.idle_after_s))
            self._keep_awake(config.keep_awake and sys.platform == "linux")
            config = receive(connection, messages.SensorConfig, None)

    def _keep_awake(self, is_wanted: bool) -> None:
        is_held = self._session_inhibitor.hold(is_wanted)
        if is_held != self._keeps_awake:
            self._keeps_awake = is_held
            with self._lock:
                self._send(messages.KeepingAwake(is_held))

    def _note_input(self, seen: Input) -> None:
        with self._lock:
            if self._latest is None or seen.at > self._latest.at:
                self._latest = seen
                self._send(_saw(seen))

    def _note_health(self, health: SensorHealth) -> None:
        now = clock.now()
        with self._lock:
            last = self._reported.get(health.name)
            if last is None or last.trouble != health.trouble or now > (last.heard_at or 0) + _REPORT_S:
                self._reported[health.name] = health
                self._send(
                    messages.SensorStatus(health.name, health.trouble and clip(health.trouble, LONG_TEXT_MAX))
                )
        self._has_worked |= not health.trouble
        self._failing_since = (self._failing_since or now) if health.trouble else None
        if self._failing_since and now > self._failing_since + _OUTLIVE_S and self._login_has_ended():
            os._exit(0)

    def _login_has_ended(self) -> bool:
        if (logins := login.logins()) is None:
            return self._has_worked
        own = (
            each for each in logins if each.account == login.own_account() and (each.desktop or each.has_seat)
        )
        return all(os.environ.get("XDG_SESSION_ID", each.id) != each.id for each in own)

    def _send(self, message: messages.ToAgent) -> None:
        if connection := self._connection:
            with contextlib.suppress(OSError):  # The thread that listens finds out too.
                connection.send(message)


def _saw(seen: Input) -> messages.InputSeen:
    return messages.InputSeen(max(0.0, clock.now() - seen.at), seen.kind)
