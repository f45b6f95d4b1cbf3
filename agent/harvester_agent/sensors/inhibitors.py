"""Counts a program that keeps the screen on, such as a film's player, as someone who is watching."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from harvester_agent import clock
from harvester_agent.core.sensor_events import INHIBITOR, Input
from harvester_agent.sensors.base import OnInput, period_for
from harvester_agent.sensors.x11 import X11

_PERIOD_S_MAX = 30.0
_GNOME_IDLE_FLAG = 8
_KDE_SCREEN_FLAG = 4


class InhibitorSensor:
    """A sensor that never fails.

    On a desktop that cannot be asked, nothing counts as keeping the screen on.
    """

    name = "inhibitor"

    def __init__(self, on_input: OnInput) -> None:
        self._on_input = on_input
        self._ask = _question()

    @staticmethod
    def period_s(idle_after_s: float) -> float:
        """Polls rarely, since asking is costly.

        A film is started by input, so once in each quiet time is enough.
        """
        return period_for(idle_after_s, _PERIOD_S_MAX)

    def poll(self, closely: bool) -> bool:
        if _says_yes(self._ask):
            self._on_input(Input(clock.now(), INHIBITOR))
        return False


class _Freedesktop:
    """Asks each place that a program may have told: GNOME's session, a power manager, logind, or X."""

    def __init__(self) -> None:
        self._buses: dict[str, Any] = {}
        self._x11 = X11()

    def screen_is_kept_on(self) -> bool:
        from harvester.host.dbus import GNOME_SESSION, KDE_POWER, LOGIND, PROPERTIES, Declined, Service

        name = "org.freedesktop.PowerManagement"
        power = Service(name, "/org/freedesktop/PowerManagement/Inhibit", f"{name}.Inhibit")

        def ask_the_power_manager() -> object:
            """Asks KDE about the screen first.

            Its common answer is about sleep, which our own keep-awake holds off.
            """
            try:
                return self._call("SESSION", KDE_POWER, "HasInhibition", "u", _KDE_SCREEN_FLAG)
            except Declined:
                return self._call("SESSION", power, "HasInhibit")

        logind = LOGIND._replace(interface=PROPERTIES)
        questions = (
            lambda: self._call("SESSION", GNOME_SESSION, "IsInhibited", "u", _GNOME_IDLE_FLAG),
            ask_the_power_manager,
            lambda: (
                "idle" in self._call("SYSTEM", logind, "Get", "ss", LOGIND.interface, "BlockInhibited")[1]
            ),
            self._x11.saver_is_suspended,
        )
        return any(map(_says_yes, questions))

    def _call(self, bus: Any, *words: Any) -> Any:
        from harvester.host import dbus

        if bus not in self._buses:
            self._buses[bus] = dbus.connect(bus)
        try:
            return dbus.call(self._buses[bus], *words)
        except ConnectionError:
            self._buses.pop(bus).close()
            raise


def _question() -> Callable[[], bool]:
    if sys.platform == "win32":
        from harvester_agent.sensors.windows import screen_is_kept_on

        return screen_is_kept_on
    if sys.platform == "darwin":
        from harvester_agent.sensors.macos import screen_is_kept_on

        return screen_is_kept_on
    return _Freedesktop().screen_is_kept_on


def _says_yes(question: Callable[[], object]) -> bool:
    with contextlib.suppress(Exception):
        return bool(question())
    return False
