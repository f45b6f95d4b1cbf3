"""Sets how much of the cpu the guests, and the agent itself, may take from the owner's programs.

A thread's priority counts only within its session or cgroup, and a starved thread that holds the GIL would
hold up all others. So the agent gives way as a whole, ZeroMQ's thread included, and only once its guests are
frozen. It joins their shared cgroup if it can. Otherwise it lowers its session, if that is its own. An
installed agent needs neither, because systemd gives its whole service a small share.
"""

import contextlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from harvester_agent.core.priority import Priority
from harvester_agent.isolation.cgroups import IDLE, Cgroups
from harvester_agent.supervisor import cgroup, descendants

_SMALL = {"cpu.idle": "0", "cpu.shares": "28", "cpu.weight": "3"}
"""This is about 3% of what a session or a cgroup gets by default."""
_FULL = {"cpu.idle": "0", "cpu.shares": "1024", "cpu.weight": "100"}
_WEIGHTS = {Priority.GUESTS_IDLE: IDLE, Priority.GUESTS_LOW: _SMALL, Priority.ALL_LOW: _SMALL}
_REMOVE_AT_END_OF_INPUT = 'read _; for _ in $(seq 10); do rmdir "$0"; [ -d "$0" ] || exit; sleep 1; done'
_AUTOGROUP_RETRY_S = 0.1


class CpuShare:
    """Puts the core's choice of a `Priority` in force."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._wanted = Priority.GUESTS_IDLE
        self._is_agent_low = False
        self._remover: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def set(self, priority: Priority) -> None:
        """Returns at once, because the kernel takes tens of milliseconds to move a process."""
        if priority is not self._wanted and sys.platform == "linux":
            self._wanted = priority
            threading.Thread(target=self._apply, name="cpu-share", daemon=True).start()

    def _apply(self) -> None:
        with self._lock:
            wanted = self._wanted
            shared = self._cgroups.shared
            if (is_low := wanted is Priority.ALL_LOW) != self._is_agent_low:
                self._is_agent_low = is_low
                if not (shared and self._cgroups.agent_may_join):
                    _set_own_session(descendants.LOWEST_PRIORITY if is_low else 0)
                elif is_low:
                    self._join(shared)
                else:
                    self._leave(shared)
            if shared:
                cgroup.configure(str(shared), _WEIGHTS.get(wanted, _FULL))

    def _join(self, shared: Path) -> None:
        with contextlib.suppress(OSError):
            # No supervisor is left to remove the group once the guests are gone, should the agent crash then.
            self._remover = subprocess.Popen(
                ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT, shared],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            while True:
                shared.mkdir(exist_ok=True)
                cgroup.configure(str(shared), _SMALL)
                with contextlib.suppress(FileNotFoundError):  # The last guest's supervisor has removed it.
                    descendants.write(f"{shared}/cgroup.procs", "0")
                    return

    def _leave(self, shared: Path) -> None:
        """Moves the agent back, with any process that it has started meanwhile."""
        with contextlib.suppress(OSError):
            # The agent goes first, so that it starts no process in there once the rest have been listed.
            descendants.write(f"{shared.parent}/cgroup.procs", "0")
            for pid in (shared / "cgroup.procs").read_text().split():
                with contextlib.suppress(ProcessLookupError):
                    descendants.write(f"{shared.parent}/cgroup.procs", pid)
        cgroup.remove([str(shared)])
        if self._remover:
            with self._remover:
                self._remover.kill()
            self._remover = None


def _set_own_session(nice: int) -> None:
    """Leaves alone a session that another program has begun, because that may be the owner's terminal."""
    if sys.platform == "linux" and os.getsid(0) == os.getpid():
        while not descendants.set_autogroup(os.getpid(), nice):
            time.sleep(_AUTOGROUP_RETRY_S)
