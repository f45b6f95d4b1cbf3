"""Defines the interface of a sensor, and gives each a thread so that one that hangs stops nothing else."""

import threading
from collections.abc import Callable
from typing import Protocol

from harvester_agent import clock
from harvester_agent.core.sensor_events import Input, SensorHealth

_PERIOD_S_MAX = 2.0
_CLOSE_PERIOD_S_MAX = 1.0
_CLOSE_POLL_S = 0.05

OnInput = Callable[[Input], None]


class SensorUnavailable(Exception):
    """The sensor cannot tell whether someone is there."""


class Sensor(Protocol):
    """One way of noticing that somebody is using the machine."""

    name: str

    def poll(self, closely: bool) -> bool:
        """Reports any new input, or raises if it cannot tell.

        `closely` is true while guests run. The result says whether the sensor must then be polled often.
        """


def period_for(idle_after_s: float, most_s: float = _PERIOD_S_MAX) -> float:
    """Returns a time between polls that is too short for the whole quiet time to pass unseen."""
    return min(most_s, max(_CLOSE_POLL_S, idle_after_s / 2))


class SensorThread:
    """Polls one sensor for ever, and keeps its latest health."""

    def __init__(
        self, sensor: Sensor, period_s: float, on_look: Callable[[SensorHealth], None] = lambda _: None
    ) -> None:
        self.health = SensorHealth(sensor.name, None)
        self.has_looked = threading.Event()
        self._period_s: float | None = period_s
        self._sensor = sensor
        self._on_look = on_look
        self._closely = False
        self._wake = threading.Event()
        threading.Thread(target=self._run, name=f"sensor-{sensor.name}", daemon=True).start()

    def look_every(self, period_s: float | None) -> None:
        """Has the sensor look now, and from then on at this period or, with None, only when it is told to."""
        self._period_s = period_s
        self.has_looked.clear()
        self._wake.set()

    def watch_closely(self, closely: bool) -> None:
        """Turns fast polling on or off.

        It costs cpu time, so it is on only while there is a guest to freeze.
        """
        if closely != self._closely:
            self._closely = closely
            self._wake.set()

    def _run(self) -> None:
        while True:
            self._wake.clear()
            closely = self._closely
            hurry = False
            trouble = None
            try:
                hurry = self._sensor.poll(closely) and closely
            except Exception as error:  # However a sensor fails, the answer is "owner here".
                trouble = str(error) or type(error).__name__
            self.health = SensorHealth(self._sensor.name, clock.now(), trouble)
            self._on_look(self.health)
            self.has_looked.set()
            period_s = self._period_s
            if closely:
                period_s = min(period_s or _CLOSE_PERIOD_S_MAX, _CLOSE_PERIOD_S_MAX)
            self._wake.wait(_CLOSE_POLL_S if hurry else period_s)
