"""Makes the namespaces in which the engine may choose ids and set clocks.

Bubblewrap's own belong to a user namespace that no guest has any right in, so these are nested inside them.
"""

import ctypes
import os
import sys
import time

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import Call, call

LAST_PID = "/proc/sys/kernel/ns_last_pid"

_NEW_TIME = 0x00000080
_NEW_MOUNTS = 0x00020000
_NEW_IPC = 0x08000000
_NEW_USER = 0x10000000
_NEW_PIDS = 0x20000000
_NEW_NETWORK = 0x40000000
_MS_NOSUID_NODEV_NOEXEC = 0xE
_MS_BIND_RECURSIVELY = 0x5000
_ARGUMENTS_FIELDS = slice(47, 49)
_PR_SET_NAME = 15
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_AF_INET = 2
_SOCK_DGRAM = 2
_SIOCSIFFLAGS = 0x8914
_LOOPBACK_UP = b"lo".ljust(16, b"\0") + b"\1".ljust(24, b"\0")
_NS_PER_S = 10**9


def enter(*, with_own_network: bool) -> None:
    """Enters new namespaces. The caller's next child is their init.

    Only in a network namespace of its own can the engine read what a TCP socket has yet to send.
    """
    user = os.getuid()
    group = os.getgid()
    network = _NEW_NETWORK if with_own_network else 0
    call(Call.UNSHARE, _NEW_USER | _NEW_PIDS | _NEW_MOUNTS | _NEW_IPC | network)
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{user} {user} 1")
    write("/proc/self/gid_map", f"{group} {group} 1")
    if with_own_network:
        _bring_up_loopback()


def mount_proc() -> None:
    call(Call.MOUNT, b"proc", b"/proc", b"proc", _MS_NOSUID_NODEV_NOEXEC, 0)


def call_this_process(name: bytes) -> None:
    """Changes this process's name and command line, so that a job's `pgrep python` does not find it."""
    call(Call.PRCTL, _PR_SET_NAME, name)
    with open("/proc/self/stat", "rb", buffering=0) as stat:
        start, end = map(int, stat.read().split()[_ARGUMENTS_FIELDS])
    ctypes.memmove(start, name.ljust(end - start, b"\0"), end - start)


def bind(mounts: list[tuple[str, str]]) -> None:
    """Shows each source at its target, in order. The sources are opened first, as a mount may hide them."""
    for source, target in [(os.open(source, os.O_PATH), target) for source, target in mounts]:
        os.makedirs(target, exist_ok=True)
        call(Call.MOUNT, b"/proc/self/fd/%d" % source, os.fsencode(target), 0, _MS_BIND_RECURSIVELY, 0)
        os.close(source)


def continue_clocks(monotonic_ns: int, since_boot_ns: int, later_ns: int = 0) -> None:
    """Has the monotonic clocks go on from these readings, for this process and its later children.

    Programs wait for absolute times on those clocks, which another machine may be weeks away from.
    """
    wanted = {time.CLOCK_MONOTONIC: monotonic_ns, time.CLOCK_BOOTTIME: since_boot_ns}
    shifts_ns = {clock: then + later_ns - time.clock_gettime_ns(clock) for clock, then in wanted.items()}
    call(Call.UNSHARE, _NEW_TIME)
    with open("/proc/self/timens_offsets") as file:
        inherited = [line.split()[1:] for line in file]
    for (clock, shift_ns), (seconds, nanoseconds) in zip(shifts_ns.items(), inherited, strict=True):
        offset_s, offset_ns = divmod(int(seconds) * _NS_PER_S + int(nanoseconds) + shift_ns, _NS_PER_S)
        write("/proc/self/timens_offsets", f"{clock} {offset_s} {offset_ns}")
    namespace = os.open("/proc/self/ns/time_for_children", os.O_RDONLY)
    call(Call.SETNS, namespace, _NEW_TIME)
    os.close(namespace)


def choose_next_pid(pid: int) -> None:
    write(LAST_PID, str(pid - 1))


def drop_capabilities() -> None:
    """Drops them for good: not even root gets them back by an `exec`."""
    call(Call.PRCTL, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call(Call.CAPSET, _CAPABILITY_VERSION_3.to_bytes(8, "little"), bytes(24))


def write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)


def _bring_up_loopback() -> None:
    any_socket = call(Call.SOCKET, _AF_INET, _SOCK_DGRAM, 0)  # The `socket` module is slow to import.
    call(Call.IOCTL, any_socket, _SIOCSIFFLAGS, ctypes.create_string_buffer(_LOOPBACK_UP))
    os.close(any_socket)
