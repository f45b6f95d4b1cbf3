"""Saves and restores a process's limits and settings, and refuses those that cannot be restored.

Priority and cpu affinity are not among them: the agent of each machine sets those.
"""

import functools
import os
import resource
import sys
from collections.abc import Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Postponed, Refused
from harvester_checkpoint.process.image.records import Attributes
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.calls import Call, Shared, is_shared
from harvester_checkpoint.process.tasks.remote import Output, Remote

_LIMITS = range(16)
_MACHINES_LIMITS = (resource.RLIMIT_NPROC, resource.RLIMIT_SIGPENDING)
"""The kernel counts these over all of an account's processes, so they depend on the machine."""
_PR_GET_DUMPABLE = 3
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37
_PR_SET_THP_DISABLE = 41
_ARCH_GET_XCOMP_PERM = 0x1022
_ARCH_REQ_XCOMP_PERM = 0x1023
_MATRIX_TILES = 18
_MEMORY_BARRIERS = (1 << 3, 1 << 5, 1 << 7)
"""Each of these commands works only after registering, by the command whose number is twice its own."""


def check(pid: int, parent: int, tids: Sequence[int]) -> None:
    """Refuses what would be lost. This comes before any call is made in the process, which might kill it."""
    if is_shared(Shared.MEMORY, pid, parent):
        raise Postponed("shares its address space with its parent")
    if any(is_shared(kind, pid, parent) for kind in (Shared.DESCRIPTOR_TABLE, Shared.FOLDERS)):
        raise Refused("shares its descriptors or its working folder with its parent")
    # A process has no capabilities, so it can make other namespaces only inside a user namespace.
    if os.readlink(f"/proc/{pid}/ns/user") != os.readlink("/proc/self/ns/user"):
        raise Refused("has made namespaces of its own")
    for tid in tids:
        status = procfs.status(tid)
        if _filters(status) != _own_filters():
            raise Refused("filters its system calls with seccomp")
        if status.get("x86_Thread_features"):
            raise Refused("uses a shadow stack")
        if not all(is_shared(kind, pid, tid) for kind in (Shared.DESCRIPTOR_TABLE, Shared.FOLDERS)):
            raise Refused("has a thread with descriptors or a working folder of its own")


def save(remote: Remote, status: dict[str, str]) -> Attributes:
    pid = remote.pid
    return Attributes(
        umask=int(status["Umask"], 8),
        personality=int(procfs.read(f"/proc/{pid}/personality"), 16),
        limits=tuple(resource.prlimit(pid, which) for which in _LIMITS),
        adopts_orphans=any(remote.query(4, Call.PRCTL, _PR_GET_CHILD_SUBREAPER, Output)),
        is_dumpable=remote.call(Call.PRCTL, _PR_GET_DUMPABLE) == 1,
        has_no_huge_pages=status.get("THP_enabled") != procfs.status(os.getpid()).get("THP_enabled"),
        memory_barriers=tuple(each for each in _MEMORY_BARRIERS if remote.succeeds(Call.MEMBARRIER, each)),
        may_use_matrix_registers=_may_use_matrix_registers(remote),
    )


def prepare_exec(remote: Remote, attributes: Attributes) -> None:
    """Sets what decides the layout of the address space that an `exec` makes."""
    remote.call(Call.PERSONALITY, attributes.personality)
    _set_limit(remote.pid, resource.RLIMIT_STACK, attributes)


def restore(remote: Remote, attributes: Attributes) -> None:
    remote.call(Call.UMASK, attributes.umask)
    if attributes.adopts_orphans:
        remote.call(Call.PRCTL, _PR_SET_CHILD_SUBREAPER, 1)
    if attributes.has_no_huge_pages:
        remote.call(Call.PRCTL, _PR_SET_THP_DISABLE, 1)
    for command in attributes.memory_barriers:
        remote.call(Call.MEMBARRIER, 2 * command)
    if attributes.may_use_matrix_registers:
        remote.call(Call.ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _MATRIX_TILES)
    for which in _LIMITS:
        if which not in _MACHINES_LIMITS:
            _set_limit(remote.pid, which, attributes)
    if not attributes.is_dumpable:
        remote.call(Call.PRCTL, _PR_SET_DUMPABLE, 0)


def _set_limit(pid: int, which: int, attributes: Attributes) -> None:
    """Sets a limit, as far as this machine's hard limit allows."""

    def size(limit: int) -> float:
        return float("inf") if limit == resource.RLIM_INFINITY else limit

    ceiling = resource.prlimit(pid, which)[1]
    soft, hard = (min(limit, ceiling, key=size) for limit in attributes.limits[which])
    resource.prlimit(pid, which, (soft, hard))


def _may_use_matrix_registers(remote: Remote) -> bool:
    try:
        allowed = remote.query(8, Call.ARCH_PRCTL, _ARCH_GET_XCOMP_PERM, Output)
    except OSError:
        return False  # Linux has no such registers before 5.16.
    return bool(int.from_bytes(allowed, "little") >> _MATRIX_TILES & 1)


def _filters(status: dict[str, str]) -> tuple[str | None, str | None]:
    return status.get("Seccomp"), status.get("Seccomp_filters")


@functools.cache
def _own_filters() -> tuple[str | None, str | None]:
    return _filters(procfs.status(os.getpid()))
