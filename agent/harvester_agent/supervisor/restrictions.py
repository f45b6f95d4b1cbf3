"""Gives up what a guest must not have: the agent's account, its capabilities, and access to most files."""

import ctypes
import os
import struct
import sys

from .descendants import signal

assert sys.platform == "linux"

LANDLOCK_ABI_MIN = 3
"""Under an earlier ABI, any file could still be truncated."""

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522
_MFD_CLOEXEC = 1
_OPENAT2 = 437
_AT_FDCWD = -100
_RESOLVE_NO_SYMLINKS = 4
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_EXECUTE = 1
_WRITE_FILE = 2
_READ_FILE = 4
_READ_DIR = 8
_TRUNCATE = 1 << 14
_MAKE_DEVICES = 1 << 6 | 1 << 11
_CONNECT_BY_PATH = 1 << 16
_EVERY_ACCESS = (1 << 15) - 1
_FILE_ACCESS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_TCP = 0b0011
_UDP = 0b1100
_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

READ = _EXECUTE | _READ_FILE | _READ_DIR
OVERWRITE = _WRITE_FILE | _TRUNCATE
"""This right allows writing to files that exist, and neither making nor removing any."""
WRITE = _EVERY_ACCESS & ~_MAKE_DEVICES

libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with_parent() -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def file_in_memory(data: bytes) -> int:
    """Returns a descriptor of a file that has no name. Conda's Python has no `os.memfd_create`."""
    descriptor = checked(libc.memfd_create(b"harvester", _MFD_CLOEXEC))
    os.pwrite(descriptor, data, 0)
    return descriptor


def forbid_new_privileges() -> None:
    checked(libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def become(user: int, group: int) -> None:
    forbid_new_privileges()
    for stream in (1, 2):
        os.fchown(stream, user, group)  # Opening /dev/stdout checks who owns the pipe.
    os.setgroups([])
    os.setgid(group)
    os.setuid(user)


def landlock_abi() -> int:
    return max(0, int(libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1)))


def landlock(rights: list[tuple[str, int]], allows_network: bool, *, follows_links: bool = True) -> None:
    """Leaves only these rights on these paths. A path that cannot be opened gets none.

    Newer kernels also stop TCP (ABI 4), signals and abstract sockets (6), sockets by path (9) and UDP (10).
    """
    abi = landlock_abi()
    files = _EVERY_ACCESS | _CONNECT_BY_PATH if abi >= 9 else _EVERY_ACCESS
    network = 0
    if abi >= 4 and not allows_network:
        network = _TCP | _UDP if abi >= 10 else _TCP
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if abi >= 6 else 0
    handled = struct.pack("QQQ", files, network, scopes)
    ruleset = checked(libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0))
    for path, access in rights:
        if (descriptor := _open_path(path, follows_links)) >= 0:
            granted = access if os.path.isdir(descriptor) else access & _FILE_ACCESS
            checked(libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", granted, descriptor), 0))
            os.close(descriptor)
    forbid_new_privileges()
    checked(libc.syscall(_RESTRICT_SELF, ruleset, 0))


def _open_path(path: str, follows_links: bool) -> int:
    """Returns a descriptor that only names the file, or -1."""
    how = struct.pack("QQQ", os.O_PATH, 0, 0 if follows_links else _RESOLVE_NO_SYMLINKS)
    return int(libc.syscall(_OPENAT2, _AT_FDCWD, os.fsencode(path), how, ctypes.c_size_t(len(how))))


def drop_capabilities() -> None:
    """Drops all capabilities.

    Since new privileges are forbidden, not even root gets them back by an `exec`.
    """
    checked(libc.capset(capability_header(), bytes(24)))


def capability_header() -> bytes:
    return struct.pack("Ii", _CAPABILITY_VERSION, 0)


def checked(result: int) -> int:
    """Returns the result of a call into the C library, or raises its error."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
