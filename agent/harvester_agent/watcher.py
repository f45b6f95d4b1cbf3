"""The watcher runs the sensors of one graphical login, and tells the agent what they see."""

import contextlib
import math
import os
import threading
from typing import cast

from harvester.errors import HarvesterError
from harvester.local import companion, messages
from harvester.local.calling import ANSWER_S, call_agent, hear
from harvester.local.line import Line
from harvester.model import SENTENCE_LENGTH_MAX
from harvester.terminal import notice
from harvester.text import NAME_LENGTH_MAX, clip
from harvester_agent import clock
from harvester_agent.core.senses import Input, SensorHealth
from harvester_agent.sensors import desktop, login
from harvester_agent.sensors.inhibitors import InhibitorSensor
from harvester_agent.sensors.sensor import SensorThread, period_for

_REPORT_S = 0.9
_OUTLIVE_S = 30.0
"""How long a sensor that has worked may fail before its desktop counts as gone, unless it is still listed."""


def main() -> None:
    Watcher().run()


class Watcher:
    def __init__(self) -> None:
        self._line: Line | None = None
        self._lock = threading.Lock()
        self._threads: list[SensorThread] = []
        self._inhibitors: SensorThread | None = None
        self._latest: Input | None = None
        self._reported: dict[str, SensorHealth] = {}
        self._worked_at = math.inf

    def run(self) -> None:
        its_login, complaint = os.environ.get("XDG_SESSION_ID", "")[:NAME_LENGTH_MAX] or None, ""
        while True:
            try:
                with call_agent(messages.Watch(its_login)) as line:
                    self._follow(line)
            except HarvesterError as error:
                if complaint != (complaint := str(error)):
                    notice(f"{complaint}; trying again")
            self._line = None
            for thread in self._threads:
                thread.watch_closely(False)
            companion.rest()

    def _follow(self, line: Line) -> None:
        pace = hear(line, messages.Pace, ANSWER_S)
        with self._lock:
            self._line, self._reported = line, {}
            if self._latest:  # Before any word that a sensor works, or the agent would take it for idleness.
                self._send(_saw(self._latest))
        period_s, slow_period_s = period_for(pace.idle_after_s), InhibitorSensor.period_s(pace.idle_after_s)
        if self._inhibitors is None:
            self._inhibitors = SensorThread(InhibitorSensor(self._note_input), slow_period_s)
            sensors = desktop.sensors(pace.sensors, self._note_input)
            self._threads = [SensorThread(sensor, period_s, self._note_health) for sensor in sensors]
        self._inhibitors.look_every(slow_period_s)
        for thread in self._threads:
            thread.look_every(period_s)
        while True:
            for thread in self._threads:
                thread.watch_closely(pace.closely)
            pace = hear(line, messages.Pace, None)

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
                    messages.Looked(health.name, health.trouble and clip(health.trouble, SENTENCE_LENGTH_MAX))
                )
        if not health.trouble:
            self._worked_at = now
        elif now > self._worked_at + _OUTLIVE_S and not self._is_listed():
            os._exit(0)

    def _is_listed(self) -> bool:
        own = (each for each in login.active_logins() or () if each.account == login.own_account())
        return any(each.desktop and os.environ.get("XDG_SESSION_ID", each.id) == each.id for each in own)

    def _send(self, message: messages.ToAgent) -> None:
        if line := self._line:
            with contextlib.suppress(OSError):  # The thread that listens finds out too.
                line.send(message)


def _saw(seen: Input) -> messages.Saw:
    return messages.Saw(max(0.0, clock.now() - seen.at), cast(messages.InputKind, seen.kind))
