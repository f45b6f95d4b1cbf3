"""Makes the namespaces that the supervisor sets up itself, before bubblewrap's or in their place."""

import ctypes
import os
import sys

from . import restrictions
from .descendants import signal, write

assert sys.platform == "linux"

_NEW_MOUNTS = 0x00020000
_NEW_IPC = 0x08000000
_NEW_USER = 0x10000000
_NEW_PIDS = 0x20000000
_NEW_NETWORK = 0x40000000
_MS_NOSUID_NODEV = 0x6
_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_SLAVE = 0x80000


def enter_mounts(mounts: list[tuple[str, str | None]]) -> None:
    """Shows each source at its target, in order. Where the source is None, an empty folder is shown."""
    folder = os.getcwd()
    restrictions.checked(restrictions.libc.unshare(_NEW_MOUNTS))
    _mount("none", "/", None, _MS_REC | _MS_SLAVE)
    # The sources are opened first, because the empty folders hide them.
    opened = {source: os.open(source, os.O_PATH) for _, source in mounts if source and os.path.exists(source)}
    for target, source in mounts:
        if source is None:
            os.makedirs(target, exist_ok=True)
            _mount("tmpfs", target, b"tmpfs", _MS_NOSUID_NODEV, b"mode=755")
        elif source in opened:
            hidden_source = f"/proc/self/fd/{opened[source]}"
            _make_mount_point(target, is_folder=os.path.isdir(hidden_source))
            _mount(hidden_source, target, None, _MS_BIND | _MS_REC)
    os.chdir(folder)


def enter_pids() -> None:
    """Returns in process 2 of a new namespace for pids and IPC. The calling process ends as that one does."""
    statuses, report = os.pipe()
    restrictions.checked(restrictions.libc.unshare(_NEW_PIDS | _NEW_IPC))
    if os.fork():
        close_all_but(statuses)
        restrictions.die_with_parent()
        _end_as(int(os.read(statuses, 32) or signal.SIGKILL))
    _mount("proc", "/proc", b"proc", _MS_NOSUID_NODEV)
    if main := os.fork():
        close_all_but(report)
        _reap(main, report)


def enter_network() -> bool:
    """Enters a new network namespace. Returns whether that took a user namespace too."""
    if restrictions.libc.unshare(_NEW_NETWORK) == 0:
        return False
    user = os.getuid()
    group = os.getgid()
    restrictions.checked(restrictions.libc.unshare(_NEW_USER | _NEW_NETWORK))
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{user} {user} 1")
    write("/proc/self/gid_map", f"{group} {group} 1")
    return True


def enter_empty_network() -> None:
    """Enters a network namespace that has a loopback device and nothing else."""
    from . import netlink

    enter_network()
    netlink.bring_up("lo")


def enter_new_ipc() -> None:
    restrictions.checked(restrictions.libc.unshare(_NEW_IPC))


def mount_own_terminals() -> None:
    """Enters a copy of the mount namespace, with pseudo-terminals that no other process can open."""
    restrictions.checked(restrictions.libc.unshare(_NEW_MOUNTS))
    _mount("none", "/", None, _MS_REC | _MS_SLAVE)
    _mount("devpts", "/dev/pts", b"devpts", 0, b"newinstance,ptmxmode=666")


def close_all_but(*kept: int) -> None:
    """Closes other descriptors.

    A fork that runs no program must not keep the supervisor's socket and pipe open.
    """
    first = 3
    for descriptor in sorted(kept):
        os.closerange(first, descriptor)
        first = descriptor + 1
    os.closerange(first, os.sysconf("SC_OPEN_MAX"))


def _reap(main: int, report: int) -> None:
    """Reaps orphans as process 1, for as long as any other process is in the namespace."""
    try:
        while True:
            pid, status = os.wait()
            if pid == main:
                os.write(report, b"%d" % status)
    finally:
        os._exit(0)


def _end_as(status: int) -> None:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), -code)
    os._exit(code)


def _make_mount_point(path: str, *, is_folder: bool) -> None:
    if not os.path.exists(path):
        os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
        if not is_folder:
            os.mknod(path)


def _mount(source: str, target: str, kind: bytes | None, flags: int, options: bytes | None = None) -> None:
    restrictions.checked(
        restrictions.libc.mount(
            os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options
        )
    )
