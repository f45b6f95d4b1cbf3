"""Moves a process that has one thread into the namespaces of a running guest."""

import ctypes
import fcntl
import os
import struct
import sys

from . import namespaces, restrictions

assert sys.platform == "linux"

_KINDS = ("net", "uts", "cgroup", "time", "pid", "mnt")
_NS_GET_PARENT = 0xB702
_CAP_SYS_CHROOT = 18
_CAP_SYS_ADMIN = 21
_PR_CAPBSET_DROP = 24
_PR_CAP_AMBIENT = 47
_PR_CAP_AMBIENT_RAISE = 2


def join(guest: int, account: tuple[int, int] | None, *, needs_terminals: bool) -> bool:
    """Joins the namespaces of a process, given its folder in /proc, and changes to the guests' account.

    Returns whether a user namespace was among them, in which this process now has every capability.
    """
    is_privileged = _is_privileged()
    if account and not is_privileged:
        restrictions.become(*account)
    others = {kind: namespace for kind in _KINDS if (namespace := _open_if_other(guest, kind)) is not None}
    has_own_ipc = _open_if_other(guest, "ipc") is not None
    users = _user_namespaces(guest)
    has_own_users = bool(users)
    if users and not is_privileged:
        _enter(users.pop())  # The outermost gives rights over all that were made inside it.
    for namespace in others.values():
        _enter(namespace)
    if has_own_ipc:
        namespaces.enter_new_ipc()  # What the command made in the guest's own would be saved with the job.
    if needs_terminals and "mnt" in others and is_privileged and not has_own_users:
        namespaces.mount_own_terminals()  # Other guests have the same account.
    if account and is_privileged:
        restrictions.become(*account)
    if users:
        _enter(users[0])
    return has_own_users


def join_network(guest: int) -> None:
    """Joins only the network namespace of a process, given its folder in /proc. It must not be our own."""
    network = _open_if_other(guest, "net")
    if network is None:
        raise OSError("the process has no network of its own")
    if not _is_privileged() and (users := _user_namespaces(guest)):
        _enter(users[-1])
    _enter(network)


def drop_capabilities(*, but_for_an_image: bool) -> None:
    """Drops all capabilities for good. The next program needs one if it is to enter a container image."""
    libc = restrictions.libc
    restrictions.forbid_new_privileges()
    kept = 1 << _CAP_SYS_CHROOT if but_for_an_image else 0
    restrictions.checked(libc.capset(restrictions.capability_header(), _sets(-1, inheritable=kept)))
    if kept:
        restrictions.checked(libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, _CAP_SYS_CHROOT, 0, 0))
    capability = 0
    while libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1
    restrictions.checked(libc.capset(restrictions.capability_header(), _sets(kept, inheritable=kept)))


def _sets(held: int, *, inheritable: int) -> bytes:
    """Packs the effective, permitted and inheritable sets of the first 32 capabilities."""
    return struct.pack("3i12x", held, held, inheritable)


def _is_privileged() -> bool:
    buffer = ctypes.create_string_buffer(24)
    restrictions.checked(restrictions.libc.capget(restrictions.capability_header(), buffer))
    return bool(struct.unpack_from("I", buffer)[0] & 1 << _CAP_SYS_ADMIN)


def _open_if_other(guest: int, kind: str) -> int | None:
    """Opens one of the guest's namespaces, unless it is this process's own or the kernel has no such kind."""
    if not os.path.exists(f"/proc/self/ns/{kind}"):
        return None
    namespace = os.open(f"ns/{kind}", os.O_RDONLY, dir_fd=guest)
    return None if _is_own(namespace, kind) else namespace


def _user_namespaces(guest: int) -> list[int]:
    """Opens the guest's user namespace and then those around it, up to and without this process's own."""
    nested = []
    namespace = _open_if_other(guest, "user")
    while namespace is not None and not _is_own(namespace, "user"):
        nested.append(namespace)
        namespace = fcntl.ioctl(namespace, _NS_GET_PARENT)
    return nested


def _is_own(namespace: int, kind: str) -> bool:
    return os.path.samestat(os.fstat(namespace), os.stat(f"/proc/self/ns/{kind}"))


def _enter(namespace: int) -> None:
    restrictions.checked(restrictions.libc.setns(namespace, 0))
