"""Manages the unprivileged account that a root agent's guests run as, and what it may access."""

import errno
import logging
import os
import pwd
import stat
import struct
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester_checkpoint.store import trees

assert sys.platform == "linux"

_USUAL_NAME = "harvester-guest"
_ACL = "system.posix_acl_access"
_ACL_HEADER = struct.pack("<I", 2)
_ACL_ENTRY = struct.Struct("<HHI")
_OWNER = 1
_NAMED_USER = 2
_GROUP = 4
_NAMED_GROUP = 8
_MASK = 16
_OTHERS = 32
_NO_ID = 0xFFFFFFFF

_log = logging.getLogger(__name__)


class GuestAccount(NamedTuple):
    name: str
    user: int
    group: int

    @classmethod
    def named(cls, name: str) -> "GuestAccount":
        """Looks up the account. Where the installer has made none for guests, they run as `nobody`."""
        for candidate in (name, "nobody") if name == _USUAL_NAME else (name,):
            try:
                entry = pwd.getpwnam(candidate)
            except KeyError:
                continue
            if entry.pw_uid == 0:
                raise HarvesterError(f"{candidate} is root; set --guest-account to an unprivileged account")
            return cls(candidate, entry.pw_uid, entry.pw_gid)
        raise HarvesterError(f"there is no account {name}; make it, or set --guest-account to another")

    def give(self, path: Path) -> None:
        """Makes a file or a whole folder this account's. What is so already keeps its time of change."""
        os.lchown(path, self.user, self.group)
        for found in trees.walk(path) if path.is_dir() else ():
            if found.status.st_uid != self.user:
                os.lchown(found.source, self.user, self.group)

    def admit(self, folder: Path, *, writable: bool) -> None:
        """Adds this account to the ACL of a folder whose mode keeps it out. What is inside stays as it is."""
        wanted = os.R_OK | os.X_OK | (os.W_OK if writable else 0)
        if self._rights(folder) & wanted == wanted:
            return
        mode = folder.stat().st_mode
        rights = {
            (_OWNER, _NO_ID): mode >> 6 & 7,
            (_GROUP, _NO_ID): mode >> 3 & 7,
            (_OTHERS, _NO_ID): mode & 7,
        }
        rights |= _read_acl(folder)
        mask = rights.get((_MASK, _NO_ID), mode >> 3 & 7)
        for tag, who in rights:
            if tag in (_NAMED_USER, _GROUP, _NAMED_GROUP):
                rights[tag, who] &= mask  # The wider mask must give nothing to anyone else.
        rights[_NAMED_USER, self.user] = rights.get((_NAMED_USER, self.user), 0) | wanted
        rights[_MASK, _NO_ID] = mask | wanted
        entries = (_ACL_ENTRY.pack(tag, right, who) for (tag, who), right in sorted(rights.items()))
        os.setxattr(folder, _ACL, _ACL_HEADER + b"".join(entries))
        _log.warning("guests run as %s, so that account was added to the ACL of %s", self.name, folder)

    def is_shut_out(self, path: Path, given: Sequence[Path]) -> bool:
        """Returns whether this account cannot reach a path from the nearest of the given folders."""
        for parent in path.parents:
            if parent in given:
                break
            if self._is_closed(parent):
                return not any(each.is_relative_to(parent) for each in given)
        return False

    def mounts_to_reach(self, given: Iterable[Path], hidden: Iterable[Path]) -> list[tuple[str, str | None]]:
        """Plans mounts that show the given paths in place, though folders above them are closed or hidden.

        Each such folder is covered by an empty one, and what is given is mounted inside that. So a guest can
        run a Python that lies in /root, and sees nothing else there.
        """
        shown = {str(path) for path in given}
        shown |= set(map(os.path.realpath, shown))
        parents = {parent for path in shown for parent in _parents(path)}
        covered = {str(path) for path in hidden if path.is_dir()}
        covered |= {parent for parent in parents if self._is_closed(parent)}
        mounts: dict[str, str | None] = {}
        for path in sorted(shown | covered):
            nearest = next((parent for parent in _parents(path) if parent in mounts), None)
            is_visible = nearest is None or mounts[nearest] is not None
            if path in shown and not is_visible:
                mounts[path] = path
            elif path not in shown and is_visible and os.path.realpath(path) == path:
                mounts[path] = None
        return list(mounts.items())

    def _is_closed(self, folder: Path | str) -> bool:
        return os.path.isdir(folder) and not self._rights(folder) & os.X_OK

    def _rights(self, path: Path | str) -> int:
        status = os.stat(path)
        if status.st_uid == self.user:
            return (status.st_mode & stat.S_IRWXU) >> 6
        if status.st_gid == self.group:
            return (status.st_mode & stat.S_IRWXG) >> 3
        return status.st_mode & stat.S_IRWXO


def is_root_among_accounts() -> bool:
    """Returns whether this process is root, and not in a user namespace that has no other account."""
    ranges = Path("/proc/self/uid_map")
    if os.getuid() != 0:
        return False
    return not ranges.exists() or sum(map(int, ranges.read_text().split()[2::3])) > 1


def _parents(path: str) -> Iterable[str]:
    """Yields the folders above a path, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def _read_acl(folder: Path) -> dict[tuple[int, int], int]:
    try:
        entries = os.getxattr(folder, _ACL)[len(_ACL_HEADER) :]
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        return {}
    return {(tag, who): right for tag, right, who in _ACL_ENTRY.iter_unpack(entries)}
