"""What a process can give up before it becomes a guest: its account, the network, and most files."""

import ctypes
import os
import struct
import sys

from .family import signal, write

assert sys.platform == "linux"

LANDLOCK_ABI_MIN = 3
"""Before this, any file could still be truncated."""

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_EVERY_ACCESS = (1 << 15) - 1
_FILE_ACCESS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_TCP, _ABSTRACT_SOCKETS_AND_SIGNALS = 3, 3

_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def become(user: int, group: int) -> None:
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    os.setgroups([])
    os.setgid(group)
    os.setuid(user)


def enter_own_network(slirp4netns: str) -> None:
    """It reaches out through a relay, and reaches neither the host's loopback nor its abstract sockets."""
    guest, user, group = os.getpid(), os.getuid(), os.getgid()
    (is_unshared, unshared), (is_ready, ready) = os.pipe(), os.pipe()
    if os.fork() == 0:
        try:
            die_with_parent()
            os.read(is_unshared, 1)
            os.set_inheritable(ready, True)
            for stream in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            flags = ["--configure", "--mtu=65520", "--disable-host-loopback", "--enable-seccomp"]
            os.execve(slirp4netns, [slirp4netns, *flags, f"--ready-fd={ready}", str(guest), "tap0"], {})
        finally:
            os._exit(1)
    os.close(ready)
    _checked(_libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET))
    write("/proc/self/setgroups", "deny")
    write("/proc/self/uid_map", f"{user} {user} 1")
    write("/proc/self/gid_map", f"{group} {group} 1")
    os.write(unshared, b"!")
    if not os.read(is_ready, 1):
        raise OSError("slirp4netns did not start")


def landlock_abi() -> int:
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def landlock(paths: list[tuple[str, bool]], allows_network: bool) -> None:
    """Leaves only these paths, each writable or not. Newer kernels also stop TCP (ABI 4) and signals (6)."""
    abi = landlock_abi()
    network = _TCP if abi >= 4 and not allows_network else 0
    handled = struct.pack("QQQ", _EVERY_ACCESS, network, _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= 6 else 0)
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    for path, is_writable in paths:
        if os.path.exists(path):
            access = _EVERY_ACCESS & ~_MAKE_DEVICES if is_writable else _EXECUTE | _READ_FILE | _READ_DIR
            access &= _EVERY_ACCESS if os.path.isdir(path) else _FILE_ACCESS
            rule = struct.pack("=Qi", access, os.open(path, os.O_PATH))
            _checked(_libc.syscall(_ADD_RULE, ruleset, 1, rule, 0))
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
