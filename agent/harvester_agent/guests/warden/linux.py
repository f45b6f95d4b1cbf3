"""The warden's means on Linux."""

import os
import resource
import sys
import time

from . import walls
from .family import lower_autogroup, write

assert sys.platform == "linux"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_AUTOGROUP_TRIES = 200

adopt_orphans = walls.adopt_orphans


def lower_session() -> None:
    for _ in range(_AUTOGROUP_TRIES):
        if lower_autogroup(os.getpid()):
            break
        time.sleep(0.02)


def confine(plan: "dict[str, Any]") -> None:
    write("/proc/self/oom_score_adj", "1000")  # If memory runs out, a guest goes and not the owner's program.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # This lowers its disk priority too.
    _limit_threads(plan["threads_max"])
    if plan["slirp4netns"]:
        walls.enter_own_network(plan["slirp4netns"])
    if plan["landlock"]:
        walls.landlock(*plan["landlock"])
    if plan["account"]:
        walls.become(*plan["account"])
    walls.die_with_parent()


def has_a_frozen_child() -> bool:
    return os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None


def _limit_threads(most: int) -> None:
    """The kernel counts all of an account's threads, so the limit sits on top of those that exist."""
    with open("/proc/loadavg", "rb") as load:
        limit = most + int(load.read().split()[3].partition(b"/")[2])
    present = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if present == resource.RLIM_INFINITY or present > limit:
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
