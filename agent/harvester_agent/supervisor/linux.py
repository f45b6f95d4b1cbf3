"""Does the supervisor's work on Linux."""

import os
import resource
import sys
import time

from . import namespaces, restrictions
from .descendants import set_autogroup, write

assert sys.platform == "linux"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_AUTOGROUP_TRIES = 200

adopt_orphans = restrictions.adopt_orphans


def lower_session() -> None:
    for _ in range(_AUTOGROUP_TRIES):
        if set_autogroup(os.getpid()):
            break
        time.sleep(0.02)


def set_limits(plan: "dict[str, Any]") -> None:
    write("/proc/self/oom_score_adj", "1000")  # If memory runs out, a guest goes and not the owner's program.
    if plan["has_low_priority"]:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))  # This lowers its disk priority too.
    _limit_threads(plan["threads_max"])
    _raise_stack_limit(plan["stack_bytes"])


def confine(plan: "dict[str, Any]", relay_socket: int | None) -> None:
    set_limits(plan)
    if relay_socket is not None:
        from . import network

        network.enter(plan["network"], relay_socket)
    elif plan["has_no_network"]:
        namespaces.enter_empty_network()
    if plan["mounts"]:
        namespaces.enter_mounts(plan["mounts"])
    if plan["has_own_pids"]:
        namespaces.enter_pids()
    if plan["landlock"]:
        restrictions.landlock(*plan["landlock"])
    if plan["account"]:
        restrictions.become(*plan["account"])
    if plan["landlock"]:
        restrictions.drop_capabilities()
    restrictions.die_with_parent()
    if plan["own_receipt"] is not None:
        os.write(plan["own_receipt"], b"exit-code")
        os.close(plan["own_receipt"])


def has_a_frozen_child() -> bool:
    return os.waitid(os.P_ALL, 0, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None


def _raise_stack_limit(stack_bytes: int) -> None:
    """Raises the limit as far as the hard one allows. A negative size means that there is no limit."""

    def size(limit: int) -> float:
        return float("inf") if limit < 0 else limit

    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if size(stack_bytes) > size(soft):
        resource.setrlimit(resource.RLIMIT_STACK, (min(stack_bytes, hard, key=size), hard))


def _limit_threads(most: int) -> None:
    """Limits the guest's threads. The kernel counts all of an account's, so those that exist are added."""
    with open("/proc/loadavg", "rb") as load:
        limit = most + int(load.read().split()[3].partition(b"/")[2])
    present = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if present == resource.RLIM_INFINITY or present > limit:
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
