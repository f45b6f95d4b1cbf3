"""Freezes and thaws the processes of one command of `harvester exec`, so that a shell notices nothing.

A shell with job control that sees its child stop puts that child in the background. Even with a SIGSTOP of
its own pending, it looks once more before it stops. So its children are stopped just after it. Nothing else
waits for that, and neither do children that go on computing.
"""

import contextlib
import os
import signal
import sys
import time

import psutil

from harvester_agent.metrics.load import cpu_seconds
from harvester_agent.supervisor import descendants

assert sys.platform == "linux"

_BUSY_WAIT_S = 0.02
"""A shell's children are stopped anyway once this has passed and they have used over this much cpu time."""
_IDLE_WAIT_S = 2.0
"""A shell's children are stopped after this long in any case."""
_HELPER_LEVELS = 2
"""The entrant and the reaper are above the command."""


class ExecFreezer:
    def __init__(self, *, has_terminal: bool) -> None:
        self._has_terminal = has_terminal
        self._was_stopped: dict[int, bool] = {}
        """For each frozen process, this says whether it had been stopped already."""
        self._began_at = 0.0
        self._may_wait = False
        self._waiting: dict[int, float] = {}
        """These processes wait for their shell to stop. Each had used this much cpu time at first."""

    @property
    def is_unfinished(self) -> bool:
        """Says whether `freeze` must soon be called again."""
        return bool(self._waiting)

    def freeze(self, entrant: int | None) -> None:
        """Stops a process and its descendants, parents first. With None, they have all gone."""
        if not self._was_stopped:
            self._began_at = time.monotonic()
            self._may_wait = self._has_terminal
        self._may_wait = self._may_wait and not self._has_waited_enough()
        waiting = {}
        pending = [(entrant, 0, False)] if entrant else []
        while pending:
            pid, level, must_wait = pending.pop()
            with contextlib.suppress(OSError, psutil.Error):
                if must_wait:
                    waiting[pid] = self._waiting.get(pid, cpu_seconds(psutil.Process(pid)))
                else:
                    self._stop(pid, is_entrant=level == 0)
            children = descendants.children(pid)
            is_watching = self._may_wait and level >= _HELPER_LEVELS and _is_a_live_shell(pid, children)
            pending += ((child, level + 1, is_watching) for child in children)
        self._waiting = waiting

    def thaw(self, entrant: int | None) -> None:
        """Continues children first, except for those that were stopped before, as by Ctrl-Z."""
        pids = [entrant] if entrant and self._was_stopped else []
        for pid in pids:
            pids += descendants.children(pid)
        for pid in reversed(pids):
            if self._was_stopped.get(pid) is False:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGCONT)
        self._was_stopped = {}
        self._waiting = {}

    def _stop(self, pid: int, *, is_entrant: bool) -> None:
        if pid not in self._was_stopped:
            # Before the agent knew its pid, the entrant may have been stopped as one of the job's processes.
            self._was_stopped[pid] = not is_entrant and psutil.Process(pid).status() == psutil.STATUS_STOPPED
        os.kill(pid, signal.SIGSTOP)

    def _has_waited_enough(self) -> bool:
        used_s = 0.0
        for pid, at_first_s in self._waiting.items():
            with contextlib.suppress(psutil.Error):
                used_s += cpu_seconds(psutil.Process(pid)) - at_first_s
        waited_s = time.monotonic() - self._began_at
        return min(waited_s, used_s) > _BUSY_WAIT_S or waited_s > _IDLE_WAIT_S


def _is_a_live_shell(pid: int, children: list[int]) -> bool:
    """Says whether a process has yet to stop, and has put a child in a process group of its own."""
    for child in children:
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(child) != os.getpgid(pid):
                return psutil.Process(pid).status() in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)
    return False
