"""The agent's end of the local socket: who may ask for what."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.local import messages, transport
from harvester.local.calling import ANSWER_S
from harvester.local.line import Caller, Line, Stream
from harvester.views import Finding
from harvester_agent.owner.controls import Controls
from harvester_agent.sensors import login, programs
from harvester_agent.sensors.watch import Watch

_LINES_PER_ACCOUNT_MAX = 32
_PROGRAMS_LISTED = 8
_RETRY_S = 0.1


class Reception:
    """Any login may look, report input, and pause. To lend more takes someone at the machine, or root."""

    def __init__(self, controls: Controls, watch: Watch, examine: Callable[[], list[Finding]]) -> None:
        self._controls, self._watch, self._examine = controls, watch, examine
        self._lines: Counter[str] = Counter()
        self._counting = threading.Lock()
        self._deciding = threading.Lock()

    def open(self, path: Path, *, for_everyone: bool) -> None:
        try:
            listener = transport.Listener(path, for_everyone=for_everyone)
        except OSError as error:
            raise HarvesterError(f"cannot listen at {path}: {error.strerror or error}") from error
        threading.Thread(target=self._accept, args=(listener,), name="reception", daemon=True).start()

    def _accept(self, listener: transport.Listener) -> None:
        while True:
            try:
                stream, caller = listener.accept()
            except OSError:
                time.sleep(_RETRY_S)
                continue
            if self._count(caller, 1) <= _LINES_PER_ACCOUNT_MAX:
                with contextlib.suppress(RuntimeError):  # The system has no thread to give just now.
                    threading.Thread(target=self._serve, args=(stream, caller), daemon=True).start()
                    continue
            self._count(caller, -1)
            stream.close()

    def _count(self, caller: Caller, change: int) -> int:
        with self._counting:
            self._lines[caller.account] += change
            return self._lines[caller.account]

    def _serve(self, stream: Stream, caller: Caller) -> None:
        try:
            with Line(stream) as line, contextlib.suppress(OSError):
                try:
                    self._converse(line, caller, line.receive(messages.ToAgent, ANSWER_S))
                except HarvesterError as error:
                    line.send(messages.Refused(str(error)))
        finally:
            self._count(caller, -1)

    def _converse(self, line: Line, caller: Caller, request: messages.ToAgent) -> None:
        if programs.is_ours(caller.pid):
            raise HarvesterError("a guest has no say here")
        match request:
            case messages.Watch(its_login):
                self._watch.serve(line, caller, its_login)
            case messages.Follow():
                for status in self._controls.follow():
                    line.send(status)
            case messages.ListPrograms():
                line.send(messages.Programs(programs.largest(caller.account, _PROGRAMS_LISTED)))
            case messages.Examine():
                line.send(messages.Findings(self._examine()))
            case messages.GetStatus():
                line.send(self._controls.status())
            case _:
                self._obey(caller, request)
                line.send(self._controls.status())

    def _obey(self, caller: Caller, request: messages.ToAgent) -> None:
        controls = self._controls
        with self._deciding:
            if not _is_in_charge(caller):
                if not isinstance(request, messages.Pause | messages.Resume | messages.Clear):
                    raise HarvesterError(
                        "the rules are for whoever is at this machine's screen, and for root"
                    )
                if not isinstance(request, messages.Clear) and controls.paused_by() not in (
                    None,
                    caller.account,
                ):
                    raise HarvesterError(
                        "someone else has paused this machine; that can be changed at its screen, or by root"
                    )
            try:
                controls.obey(request, caller.account)
            except OSError as error:
                raise HarvesterError(f"the agent could not record that: {error.strerror}") from error


def _is_in_charge(caller: Caller) -> bool:
    seated = (each.account for each in login.logins() or () if each.has_seat and each.is_active)
    return caller.is_keeper or caller.account in seated
