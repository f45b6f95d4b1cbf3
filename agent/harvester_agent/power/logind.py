"""Handles sleep through logind. Shutdown needs nothing here, because systemd stops a service in order.

A lock that blocks sleep would also stop a person's request for it. So it is taken only where no login holds
off its desktop's timer, and never while somebody may be at the login screen.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from harvester.host import paths
from harvester_agent.core import events
from harvester_agent.core.events import Event
from harvester_agent.power.session_inhibitor import REASON, SessionInhibitor
from harvester_agent.sensors import login

_RETRY_S = 30.0
_REASONS = {"block": REASON, "delay": "guests must be saved"}
_SEAT = ("/org/freedesktop/login1/seat/seat0", "org.freedesktop.login1.Seat")

_log = logging.getLogger(__name__)


class Logind:
    def __init__(self, post: Callable[[Event], None], ask_logins: Callable[[bool], bool]) -> None:
        self._post = post
        self._ask_logins = ask_logins
        self._own_login = SessionInhibitor()
        self._bus: Any = None
        self._locks: dict[str, int] = {}
        """This holds the inhibitor locks by mode."""
        self._refused_at: dict[str, float] = {}
        self._is_there = "DBUS_SYSTEM_BUS_ADDRESS" in os.environ or os.path.exists(
            "/run/dbus/system_bus_socket"
        )
        if self._is_there:
            threading.Thread(target=self._keep_listening, name="logind", daemon=True).start()

    def keep_awake(self, is_wanted: bool) -> None:
        is_held_by_own_login = self._own_login.hold(is_wanted and paths.has_display())
        is_held = self._ask_logins(is_wanted) or is_held_by_own_login
        self._lock("block", is_wanted and not is_held and not self._login_screen_is_not_idle())

    def delay_sleep(self, is_wanted: bool) -> None:
        self._lock("delay", is_wanted)

    def suspend(self) -> None:
        from harvester.host import dbus

        # Some login screens never say that they are idle, and their hint has no date.
        if self._login_screen_is_not_idle() and self._property(*_SEAT, "IdleSinceHint"):
            raise OSError("somebody may be at the login screen")
        # Older versions of logind let root, and a lock's own account, override a lock without asking to.
        if "sleep" in (self._property(dbus.LOGIND.path, dbus.LOGIND.interface, "BlockInhibited") or ""):
            raise OSError("another program is holding off sleep; `systemd-inhibit --list` names it")
        with dbus.connect("SYSTEM") as bus:
            dbus.call(bus, dbus.LOGIND, "Suspend", "b", False)

    def close(self) -> None:
        pass

    def _lock(self, mode: str, is_wanted: bool) -> None:
        if is_wanted and mode not in self._locks and self._is_there:
            self._ask_for_lock(mode)
        elif not is_wanted and mode in self._locks:
            os.close(self._locks.pop(mode))

    def _ask_for_lock(self, mode: str) -> None:
        refused_at = self._refused_at.get(mode)
        if refused_at is not None and time.monotonic() < refused_at + _RETRY_S:
            return
        try:
            self._locks[mode] = _inhibit(mode)
        except OSError as error:
            if refused_at is None and not isinstance(error, ConnectionError):
                _log.warning("could not %s sleep: %s", mode, error)
            self._refused_at[mode] = time.monotonic()

    def _login_screen_is_not_idle(self) -> bool:
        """No sensor sees input at the login screen, but GNOME's tells logind when it has had none lately."""
        if not self._is_there or any(each.has_seat and each.is_active for each in login.logins() or ()):
            return False
        return self._property(*_SEAT, "IdleHint") is False

    def _property(self, path: str, interface: str, name: str) -> Any:
        """Returns None if logind does not say."""
        from harvester.host import dbus

        service = dbus.Service(dbus.LOGIND.name, path, dbus.PROPERTIES)
        try:
            self._bus = self._bus or dbus.connect("SYSTEM")
            return dbus.call(self._bus, service, "Get", "ss", interface, name)[1]
        except ConnectionError:
            if self._bus:
                self._bus.close()
            self._bus = None
        except OSError:
            pass
        return None

    def _keep_listening(self) -> None:
        while True:
            with contextlib.suppress(OSError):
                self._listen()
            time.sleep(_RETRY_S)

    def _listen(self) -> None:
        from harvester.host import dbus

        with (
            dbus.connect("SYSTEM") as bus,
            bus.filter(dbus.listen(bus, dbus.LOGIND, "PrepareForSleep"), bufsize=8) as signals,
        ):
            while True:
                if dbus.is_broadcast(signal := bus.recv_until_filtered(signals)):
                    self._post(events.Sleeping() if signal.body[0] else events.Woke())


def _inhibit(mode: str) -> int:
    from harvester.host import dbus

    with dbus.connect("SYSTEM") as bus:
        lock = dbus.call(bus, dbus.LOGIND, "Inhibit", "ssss", "sleep", "Harvester", _REASONS[mode], mode)
    descriptor: int = lock.to_raw_fd()
    os.set_inheritable(descriptor, False)
    return descriptor
