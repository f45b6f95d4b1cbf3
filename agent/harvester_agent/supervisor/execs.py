"""Starts the commands of `harvester exec` beside the guest, and kills each with all of its processes.

The agent asks for one by sending descriptors. The first is a socket of which it keeps the other end, and it
shuts that end down to have the command killed. The supervisor closes the socket once no process is left.
See `exec_start.py` for the others.
"""

import os
import sys
import time

from .descendants import children, signal, signal_descendants

assert sys.platform != "win32"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

KILLING = signal.SIGSYS
"""This tells a reaper, which blocks all signals, that its command does not end by itself."""
_DESCRIPTORS = 7
_KILL_AGAIN_S = 0.002


class Execs:
    """Knows each command by the pid of its *entrant*, which is the supervisor's child."""

    def __init__(self, plan: "dict[str, Any]") -> None:
        self._plan = plan
        self._requests: int | None = os.dup(plan["exec_socket"])  # The guest does not inherit a copy.
        os.close(plan["exec_socket"])
        self._lifelines: dict[int, int] = {}
        self._unwanted: set[int] = set()

    @property
    def descriptors(self) -> list[int]:
        """Returns those that `attend` must hear of when they become readable."""
        wanted = [lifeline for pid, lifeline in self._lifelines.items() if pid not in self._unwanted]
        return wanted if self._requests is None else [self._requests, *wanted]

    @property
    def timeout_s(self) -> float | None:
        """Returns the time after which `attend` must be called in any case."""
        return _KILL_AGAIN_S if self._unwanted else None

    def attend(self, readable: list[int]) -> None:
        self._unwanted.update(pid for pid, lifeline in self._lifelines.items() if lifeline in readable)
        for entrant in self._unwanted:
            _kill(entrant)
        if self._requests is not None and self._requests in readable:
            try:  # noqa: SIM105  (`contextlib` would slow every job's start.)
                self._start(self._requests)
            except OSError:
                pass  # The agent finds its sockets closed, and the job goes on.

    def note_end(self, pid: int) -> None:
        if pid in self._lifelines:
            os.close(self._lifelines.pop(pid))
            self._unwanted.discard(pid)

    def close(self) -> None:
        """Kills all commands, and takes no more."""
        self._stop_taking()
        for entrant in list(self._lifelines):
            while not os.waitpid(entrant, os.WNOHANG)[0]:
                _kill(entrant)
                time.sleep(_KILL_AGAIN_S)
            self.note_end(entrant)

    def _stop_taking(self) -> None:
        if self._requests is not None:
            os.close(self._requests)
            self._requests = None

    def _start(self, requests: int) -> None:
        import socket

        with socket.socket(fileno=os.dup(requests)) as agent:
            message, descriptors, *_ = socket.recv_fds(agent, 1, _DESCRIPTORS)
        if not message:
            self._stop_taking()
        try:
            if sys.platform == "linux" and len(descriptors) == _DESCRIPTORS:
                if (entrant := os.fork()) == 0:
                    self._become_entrant(descriptors[1:])
                self._lifelines[entrant] = descriptors.pop(0)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _become_entrant(self, descriptors: list[int]) -> None:
        try:
            if sys.platform == "linux":
                from . import exec_start

                exec_start.main(self._plan, *descriptors)
        finally:
            os._exit(1)


def _kill(entrant: int) -> None:
    """Kills a command's processes, and lets the entrant and the reaper run so that they end too.

    If the reaper died first, the job's init would adopt its children, and they would be saved with the job.
    """
    for reaper in children(entrant):
        try:
            os.kill(reaper, KILLING)
            signal_descendants(reaper, signal.SIGKILL, 0)
            os.kill(reaper, signal.SIGCONT)
        except ProcessLookupError:
            continue
    os.kill(entrant, signal.SIGCONT)
