"""Writes a guest's own versions of the files in /etc that name accounts and hosts."""

import contextlib
import os
import pwd
import sys
from pathlib import Path

from harvester.sandbox.layers import links

assert sys.platform == "linux"

PASSWD = Path("/etc/passwd")
_GROUP = Path("/etc/group")
_HOSTS = Path("/etc/hosts")
_RESOLVER = Path("/etc/resolv.conf")
_LIST_BYTES_MAX = 1 << 20


def passwd_of_machine(user: int, group: int) -> bytes | None:
    """Returns /etc/passwd with an entry for this user added, or None if it has one.

    A guest cannot reach the service that knows accounts from LDAP or the like.
    """
    return _with_entry(PASSWD.read_bytes(), user, _passwd_entry(user, group))


def of_image(image: Path, user: int, group: int, resolver: bytes | None) -> dict[Path, bytes]:
    """Returns the image's lists of accounts with the guest's added, and the machine's ways to find hosts."""
    files = {
        PASSWD: _with_entry(_read(image, PASSWD), user, _passwd_entry(user, group)),
        _GROUP: _with_entry(_read(image, _GROUP), group, f"{_name_of(user)}:x:{group}:"),
        _HOSTS: _read(Path("/"), _HOSTS),
        _RESOLVER: resolver or _read(Path("/"), _RESOLVER),
    }
    return {path: data for path, data in files.items() if data is not None}


def _read(root: Path, path: Path) -> bytes:
    with contextlib.suppress(OSError), open(links.resolve(str(root), str(path)), "rb") as file:
        return file.read(_LIST_BYTES_MAX)
    return b""


def _with_entry(listing: bytes, number: int, entry: str) -> bytes | None:
    entries = listing.splitlines()
    if any(each.split(b":")[2:3] == [b"%d" % number] for each in entries):
        return None
    return b"\n".join((*entries, os.fsencode(entry), b""))


def _passwd_entry(user: int, group: int) -> str:
    return f"{_name_of(user)}:x:{user}:{group}::/tmp:/bin/sh"


def _name_of(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return "harvester-guest"
