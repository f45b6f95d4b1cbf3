"""Wraps the small part of D-Bus that sensors, the tray and the agent need. Every failure is an `OSError`."""

import os
from typing import Any, Literal, NamedTuple

from jeepney import (
    DBusAddress,
    HeaderFields,
    MatchRule,
    MessageFlag,
    MessageType,
    message_bus,
    new_method_call,
)
from jeepney.io.blocking import DBusConnection, open_dbus_connection

_ANSWER_S = 1.0


class Service(NamedTuple):
    name: str
    path: str
    interface: str


BUS = Service("org.freedesktop.DBus", "/org/freedesktop/DBus", "org.freedesktop.DBus")
LOGIND = Service("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
PANEL = Service("org.kde.StatusNotifierWatcher", "/StatusNotifierWatcher", "org.kde.StatusNotifierWatcher")
GNOME_SESSION = Service("org.gnome.SessionManager", "/org/gnome/SessionManager", "org.gnome.SessionManager")
KDE_POWER = Service(
    "org.kde.Solid.PowerManagement",
    "/org/kde/Solid/PowerManagement/PolicyAgent",
    "org.kde.Solid.PowerManagement.PolicyAgent",
)
TRAY_NAME = "org.harvester.Tray"
PROPERTIES = "org.freedesktop.DBus.Properties"


class Declined(OSError):
    """The bus works, and the call did not."""


def connect(bus: Literal["SESSION", "SYSTEM"]) -> DBusConnection:
    usual = f"{os.environ.get('XDG_RUNTIME_DIR')}/bus" if bus == "SESSION" else "/run/dbus/system_bus_socket"
    address = os.environ.get(f"DBUS_{bus}_BUS_ADDRESS", f"unix:path={usual}")
    try:
        return open_dbus_connection(address, enable_fds=bus == "SYSTEM")
    except (OSError, ValueError, RuntimeError) as error:
        raise ConnectionError(f"there is no {bus.lower()} bus") from error


def call(
    connection: DBusConnection, service: Service, method: str, signature: str | None = None, *body: object
) -> Any:
    """Calls a method, and returns the first value of its answer. It starts no service that is not running."""
    message = new_method_call(
        DBusAddress(service.path, service.name, service.interface), method, signature, body
    )
    message.header.flags |= MessageFlag.no_auto_start
    answer = connection.send_and_get_reply(message, timeout=_ANSWER_S)
    if answer.header.message_type is MessageType.error:
        raise Declined(answer.body[0] if answer.body else answer.header.fields[HeaderFields.error_name])
    return answer.body[0] if answer.body else None


def listen(connection: DBusConnection, service: Service, signal: str) -> MatchRule:
    """Has the bus pass on a signal from this service alone, and returns the rule to filter by."""
    where = {"type": "signal", "interface": service.interface, "member": signal, "path": service.path}
    connection.send_and_get_reply(
        message_bus.AddMatch(MatchRule(sender=service.name, **where)), timeout=_ANSWER_S
    )
    return MatchRule(**where)


def is_broadcast(signal: Any) -> bool:
    """Returns whether a signal has no destination. Only then has the bus checked who sent it."""
    return HeaderFields.destination not in signal.header.fields
