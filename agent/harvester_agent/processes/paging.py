"""Makes a frozen guest's memory leave before the owner's, when the kernel needs some.

Linux takes memory from all cgroups alike, and the soft limit of version 1 has no effect on recent kernels. So
whenever the kernel has had to reclaim memory, the agent pushes as much out of a frozen guest. Nothing leaves
while memory is plentiful, so a quick thaw, or the save that follows, finds all of it in place.

This takes a memory cgroup. Without swap, only the guest's files can leave.
"""

import contextlib
import mmap
import subprocess
import threading
import time
from collections.abc import Collection
from pathlib import Path

from harvester_agent.supervisor import cgroup, descendants

_MAY_SWAP = {"memory.swap.max": "max", "memory.swappiness": "100"}
_STEP_BYTES = 32 << 20
"""Memory leaves in small steps, so that this stops soon after a thaw."""
_LOOK_S = 0.005

_pushing = threading.Lock()
"""One guest's memory is pushed out at a time."""
_pushed_bytes = 0
"""This much of what the kernel has reclaimed was at the agent's own request."""


class Pager:
    """Pushes out as much of one frozen guest's memory as the kernel has had to take from others."""

    def __init__(self, groups: Collection[str]) -> None:
        self._groups = list(groups)
        self._may_leave = False
        self._matched_bytes = 0
        """The guest has made up for all that was reclaimed from others up to this count."""

    def review(self, *, may_leave: bool) -> None:
        """Follows the guest's state at each sample. The slow work is done on another thread."""
        if self._groups and may_leave != self._may_leave:
            self._matched_bytes = _reclaimed_from_others()
            self._may_leave = may_leave
            for group in self._groups:
                cgroup.configure(group, _MAY_SWAP if may_leave else cgroup.KEEP_IN_MEMORY)
        if self._is_behind() and _pushing.acquire(blocking=False):
            threading.Thread(target=self._catch_up, name="paging", daemon=True).start()

    def _is_behind(self) -> bool:
        return self._may_leave and _reclaimed_from_others() >= self._matched_bytes + _STEP_BYTES

    def _catch_up(self) -> None:
        global _pushed_bytes
        try:
            while self._is_behind():
                before = _reclaimed()
                has_more = any(_push_one_step(Path(group)) for group in self._groups)
                _pushed_bytes += _reclaimed() - before
                self._matched_bytes = (
                    self._matched_bytes + _STEP_BYTES if has_more else _reclaimed_from_others()
                )
        finally:
            _pushing.release()


def _push_one_step(group: Path) -> bool:
    """Returns whether a whole step could leave."""
    with contextlib.suppress(OSError):
        if (group / "memory.reclaim").exists():
            descendants.write(f"{group}/memory.reclaim", str(_STEP_BYTES))
            return True
        # Version 1 can only be asked to empty a group, but it stops that as soon as the asker is killed.
        usage = group / "memory.usage_in_bytes"
        goal_bytes = int(usage.read_text()) - _STEP_BYTES
        with (
            open(group / "memory.force_empty", "wb") as request,
            subprocess.Popen(["/bin/echo"], stdout=request, stderr=subprocess.DEVNULL) as asker,
        ):
            while asker.poll() is None and int(usage.read_text()) > goal_bytes:
                time.sleep(_LOOK_S)
            asker.kill()
        return int(usage.read_text()) <= goal_bytes
    return False


def _reclaimed_from_others() -> int:
    return _reclaimed() - _pushed_bytes


def _reclaimed() -> int:
    """Returns the bytes that the kernel has reclaimed for want of memory since it started."""
    counts = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    anonymous, files, unforced = (
        int(counts.get(f"pgsteal_{name}", 0)) for name in ("anon", "file", "proactive")
    )
    return mmap.PAGESIZE * (anonymous + files - unforced)
