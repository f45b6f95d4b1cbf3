"""Makes the sensors that must run inside a graphical login, by name."""

import sys
from collections.abc import Collection

from harvester_agent.sensors import x11
from harvester_agent.sensors.base import OnInput, Sensor, SensorUnavailable
from harvester_agent.sensors.idle_counter import CounterSensor

DESKTOP_OF = {
    "x11": "x11",
    "x11-poll": "x11",
    "gnome": "wayland",
    "wayland": "wayland",
    "windows": "windows",
    "macos": "macos",
}
"""Each sensor sees all input in this kind of login."""


def sensors(names: Collection[str], on_input: OnInput) -> list[Sensor]:
    """Returns the named sensors or, with no names, the one that suits this login."""
    if names:
        return [_named(name, on_input) for name in names]
    if sys.platform == "linux" and x11.is_wayland():
        return [_Either(_named("wayland", on_input), _named("gnome", on_input))]
    return [_named({"win32": "windows", "darwin": "macos"}.get(sys.platform, "x11"), on_input)]


class _Either:
    """Tries two sensors, and from then on is whichever of them works."""

    def __init__(self, one: Sensor, other: Sensor) -> None:
        self._sensors = [one, other]
        self.name = one.name

    def poll(self, closely: bool) -> bool:
        troubles = []
        for sensor in self._sensors:
            try:
                hurry = sensor.poll(closely)
            except (SensorUnavailable, OSError) as error:
                troubles.append(str(error))
            else:
                self._sensors = [sensor]
                self.name = sensor.name
                return hurry
        raise SensorUnavailable(", and ".join(troubles))


class _Foreign:
    """Stands for a sensor of another operating system, and always fails."""

    def __init__(self, name: str) -> None:
        self.name = name

    def poll(self, closely: bool) -> bool:
        raise SensorUnavailable("it is for another system")


def _named(name: str, on_input: OnInput) -> Sensor:
    if sys.platform == "win32":
        from harvester_agent.sensors.input_hooks import InputHooks
        from harvester_agent.sensors.windows import LastInput

        if name == "windows":
            return CounterSensor(name, on_input, LastInput().idle_s, InputHooks(on_input))
    elif sys.platform == "darwin":
        from harvester_agent.sensors.macos import idle_s

        if name == "macos":
            return CounterSensor(name, on_input, idle_s)
    elif name in ("x11", "x11-poll"):
        alarm = x11.IdleAlarm(on_input) if name == "x11" else None
        return CounterSensor(name, on_input, x11.X11().idle_s, alarm)
    elif name == "gnome":
        from harvester_agent.sensors.gnome import IdleMonitor

        monitor = IdleMonitor(on_input)
        return CounterSensor(name, on_input, monitor.idle_s, monitor)
    elif name == "wayland":
        from harvester_agent.sensors.wayland import WaylandSensor

        return WaylandSensor(on_input)
    return _Foreign(name)
