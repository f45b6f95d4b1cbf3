"""Asks GNOME or KDE, from inside a login, not to suspend the machine for idleness.

That stops only the desktop's timer for sleep. The screen still blanks and locks, and the owner's own request
to sleep meets no lock of another account's.
"""

from typing import Any

REASON = "guests are running"
_GNOME_SUSPEND_FLAG = 4
_KDE_SUSPEND_FLAG = 1


class SessionInhibitor:
    """Holds the inhibitor on a connection of its own, since both desktops drop it when that closes."""

    def __init__(self) -> None:
        self._is_wanted = False
        self._bus: Any = None

    def hold(self, is_wanted: bool) -> bool:
        """Returns whether the inhibitor is held. A desktop that declines is not asked again while wanted."""
        if is_wanted and not self._is_wanted:
            self._bus = _inhibit()
        elif self._bus and not is_wanted:
            self._bus.close()
            self._bus = None
        self._is_wanted = is_wanted
        return self._bus is not None


def _inhibit() -> Any:
    from harvester.host import dbus

    requests = (
        (dbus.GNOME_SESSION, "Inhibit", "susu", "Harvester", 0, REASON, _GNOME_SUSPEND_FLAG),
        (dbus.KDE_POWER, "AddInhibition", "uss", _KDE_SUSPEND_FLAG, "Harvester", REASON),
    )
    try:
        bus = dbus.connect("SESSION")
    except ConnectionError:
        return None
    for service, method, signature, *body in requests:
        try:
            dbus.call(bus, service, method, signature, *body)
        except OSError:
            continue
        return bus
    bus.close()
    return None
