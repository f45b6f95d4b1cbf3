"""Turns the names in `--sensors` into sensors."""

import os
from collections.abc import Collection

from harvester_agent.sensors.logins import LoginSensor
from harvester_agent.sensors.sensor import OnInput, Sensor
from harvester_agent.sensors.terminals import TerminalSensor
from harvester_agent.sensors.x11 import X11Sensor


def choose(names: Collection[str], on_input: OnInput) -> list[Sensor]:
    has_desktop = bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    auto = "auto" in names
    sensors: list[Sensor] = []
    if "x11-poll" in names:
        sensors.append(X11Sensor("x11-poll", on_input, listen=False))
    elif "x11" in names or (auto and has_desktop):
        sensors.append(X11Sensor("x11", on_input, listen=True))
    if auto:
        sensors.append(LoginSensor(x11_is_watched=bool(sensors)))
    if auto or "tty" in names:
        sensors.append(TerminalSensor(on_input))
    return sensors
