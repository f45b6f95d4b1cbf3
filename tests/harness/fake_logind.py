"""Stands in for logind on a private bus. A machine's sleep is a SIGSTOP to its agent."""

import contextlib
import os
import select
import signal
import threading

from jeepney import DBusAddress, HeaderFields, MessageType, new_error, new_method_return, new_signal
from jeepney.io.blocking import open_dbus_connection

from harness import logins
from harness.waiting import until
from harvester.host import dbus


class FakeLogind:
    def __init__(self, lab):
        address = logins.Login(lab).env["DBUS_SESSION_BUS_ADDRESS"]
        self.env = {"DBUS_SYSTEM_BUS_ADDRESS": address}
        self.properties = {"BlockInhibited": ("s", ""), "IdleHint": ("b", True), "IdleSinceHint": ("t", 1)}
        self.suspend_requests = []
        self._locks = []
        self._sending = threading.Lock()
        self._bus = open_dbus_connection(address, enable_fds=True)
        dbus.call(self._bus, dbus.BUS, "RequestName", "su", dbus.LOGIND.name, 0)
        threading.Thread(target=self._serve, daemon=True).start()

    def held(self):
        """Returns what each lock that is still held inhibits, and its mode."""
        return {kind for kind, pipe in self._locks if not select.select([pipe], [], [], 0)[0]}

    def sleep(self, agent):
        until(lambda: ("sleep", "delay") in self.held(), "the agent to ask for notice of sleep")
        self._announce(True)
        until(lambda: not self.held(), "the agent to let the machine sleep")
        agent.daemon.process.send_signal(signal.SIGSTOP)

    def wake(self, agent):
        agent.daemon.process.send_signal(signal.SIGCONT)
        self._announce(False)

    def _announce(self, is_going_to_sleep):
        source = DBusAddress(dbus.LOGIND.path, interface=dbus.LOGIND.interface)
        self._send(new_signal(source, "PrepareForSleep", "b", (is_going_to_sleep,)))

    def _send(self, message):
        with self._sending:
            self._bus.send(message)

    def _serve(self):
        with self._bus, contextlib.suppress(OSError):
            while True:
                if (call := self._bus.receive()).header.message_type is MessageType.method_call:
                    self._answer(call)

    def _answer(self, call):
        match call.header.fields[HeaderFields.member], call.body:
            case "Inhibit", (what, _, _, mode):
                kept, given = os.pipe()
                self._locks.append(((what, mode), kept))
                self._send(new_method_return(call, "h", (given,)))
                os.close(given)
            case "Get", (_, name) if name in self.properties:
                self._send(new_method_return(call, "v", (self.properties[name],)))
            case "Suspend", (is_interactive,):
                self.suspend_requests.append(is_interactive)
                self._send(new_method_return(call))
            case _:
                self._send(new_error(call, "org.freedesktop.DBus.Error.UnknownMethod"))
