"""Serves the agent's end of the local socket, and decides who may ask for what."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from harvester.errors import HarvesterError
from harvester.ipc import messages, transport
from harvester.ipc.client import ANSWER_S
from harvester.ipc.connection import Caller, IpcConnection, Stream
from harvester.model.views import Finding
from harvester_agent.owner.controls import Controls
from harvester_agent.owner.status import AgentStatus
from harvester_agent.sensors import login, programs
from harvester_agent.sensors.manager import SensorManager

_CONNECTIONS_PER_ACCOUNT_MAX = 32
_PROGRAMS_LISTED = 8
_RETRY_S = 0.1


class LocalServer:
    """Any account may report input, and see what the pool sees.

    Changing anything, or seeing what the owner is doing, takes a login at the machine, root, or the agent's
    own account.
    """

    def __init__(
        self,
        controls: Controls,
        sensor_manager: SensorManager,
        refresh_sample: Callable[[], object],
        examine: Callable[[bool], list[Finding]],
    ) -> None:
        """`examine` is told whether its findings may name the people who are logged in."""
        self._controls = controls
        self._sensor_manager = sensor_manager
        self._refresh_sample = refresh_sample
        self._examine = examine
        self._connections: Counter[str] = Counter()
        self._counting = threading.Lock()

    def open(self, path: Path, *, for_everyone: bool) -> None:
        try:
            listener = transport.Listener(path, for_everyone=for_everyone)
        except OSError as error:
            raise HarvesterError(f"cannot listen at {path}: {error.strerror or error}") from error
        threading.Thread(target=self._accept, args=(listener,), name="local-socket", daemon=True).start()

    def _accept(self, listener: transport.Listener) -> None:
        while True:
            try:
                stream, caller = listener.accept()
            except OSError:
                time.sleep(_RETRY_S)
                continue
            if self._count(caller, 1) <= _CONNECTIONS_PER_ACCOUNT_MAX:
                with contextlib.suppress(RuntimeError):  # The system has no thread to give just now.
                    threading.Thread(target=self._serve, args=(stream, caller), daemon=True).start()
                    continue
            self._count(caller, -1)
            stream.close()

    def _count(self, caller: Caller, change: int) -> int:
        with self._counting:
            self._connections[caller.account] += change
            return self._connections[caller.account]

    def _serve(self, stream: Stream, caller: Caller) -> None:
        try:
            with IpcConnection(stream) as connection, contextlib.suppress(OSError):
                try:
                    self._converse(connection, caller, connection.receive(messages.ToAgent, ANSWER_S))
                except HarvesterError as error:
                    connection.send(messages.Refused(str(error)))
        finally:
            self._count(caller, -1)

    def _converse(self, connection: IpcConnection, caller: Caller, request: messages.ToAgent) -> None:
        if _may_be_a_guest(caller):
            raise HarvesterError("a guest has no say here")
        match request:
            case messages.RegisterWatcher(its_login):
                self._sensor_manager.serve(connection, caller, its_login)
            case messages.SubscribeStatus():
                for snapshot in self._controls.follow():
                    connection.send(_status_for(caller, snapshot))
            case messages.ListPrograms():
                may_look = _is_in_charge(caller)
                names = programs.largest(caller.account, _PROGRAMS_LISTED) if may_look else ()
                connection.send(messages.Programs(names))
            case messages.RunChecks():
                connection.send(messages.Findings(self._examine(_is_in_charge(caller))))
            case messages.GetStatus():
                self._refresh_sample()
                connection.send(_status_for(caller, self._controls.status()))
            case _:
                self._obey(caller, request)
                connection.send(_status_for(caller, self._controls.status()))

    def _obey(self, caller: Caller, request: messages.ToAgent) -> None:
        at_screen = _login_at_screen(caller)
        if not (at_screen or caller.is_privileged):
            raise HarvesterError(
                "only the login at this machine's screen, or root, may do that; nothing was changed"
            )
        try:
            self._controls.obey(request, at_screen)
        except OSError as error:
            raise HarvesterError(f"the agent could not record that: {error.strerror}") from error


def _status_for(caller: Caller, snapshot: AgentStatus) -> messages.Status:
    return snapshot.full if _is_in_charge(caller) else snapshot.public


def _may_be_a_guest(caller: Caller) -> bool:
    """Returns whether a caller is one of our guests, or could have been.

    A guest can share the agent's account, and could hand its connection on and exit to hide its origin.
    """
    if programs.is_ours(caller.pid):
        return True
    is_in_our_pid_namespace = caller.pid != 0
    has_our_account = caller.account == login.own_account()
    return has_our_account and is_in_our_pid_namespace and not psutil.pid_exists(caller.pid)


def _is_in_charge(caller: Caller) -> bool:
    return caller.is_privileged or _login_at_screen(caller) is not None


def _login_at_screen(caller: Caller) -> login.Login | None:
    seated = (each for each in login.logins() or () if each.has_seat and each.is_active)
    return next((each for each in seated if each.account == caller.account), None)
