"""The levels for machines where namespaces are not to be had."""

import os
import pwd
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from harvester_agent.guests.warden import walls
from harvester_agent.isolation.cell import SYSTEM, Cell, Isolation, Start
from harvester_checkpoint import trees

assert sys.platform == "linux"

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/shm")


class Landlock(Isolation):
    level = "landlock"
    network_exposes = "loopback services"

    def __init__(self, private: Sequence[Path]) -> None:
        self._private = private

    def confine(self, cell: Cell, command: Sequence[str], environment: dict[str, str]) -> Start:
        return Start(command, environment, cell.folder.source, landlock=_rules(cell, self._private))


class Account(Isolation):
    """With Landlock on top where the kernel has it, since all guests share the one account."""

    level = "account"
    network_exposes = "loopback services"

    def __init__(
        self, account: pwd.struct_passwd, agents_folders: Sequence[Path], private: Sequence[Path]
    ) -> None:
        self._private = private
        self._ids = account.pw_uid, account.pw_gid
        self._has_landlock = walls.landlock_abi() >= walls.LANDLOCK_ABI_MIN
        for folder in agents_folders:
            _let_through(folder)  # To the environments. The keys and other jobs' files stay closed.

    def confine(self, cell: Cell, command: Sequence[str], environment: dict[str, str]) -> Start:
        _let_through(cell.folder.source.parent)
        for mount in (*cell.mounts, cell.folder):
            if mount.is_its_own and mount.writable:
                inside = trees.walk(mount.source) if mount.source.is_dir() else ()
                for path in (str(mount.source), *(found.source for found in inside)):
                    os.lchown(path, *self._ids)
        rules = _rules(cell, self._private) if self._has_landlock else None
        return Start(command, environment, cell.folder.source, account=self._ids, landlock=rules)


def _rules(cell: Cell, private: Sequence[Path]) -> tuple[list[tuple[str, bool]], bool]:
    granted = [(path, False) for path in (*SYSTEM, Path("/proc"), Path("/etc/resolv.conf"))]
    granted += ((path, True) for path in (*map(Path, _DEVICES), *cell.devices))
    granted += ((mount.source, mount.writable) for mount in (*cell.mounts, cell.folder))
    return [
        (str(part), writable) for path, writable in granted for part in _around(path.resolve(), private)
    ], cell.network


def _around(path: Path, private: Sequence[Path]) -> Iterator[Path]:
    """Landlock can only grant, so a folder with something private inside is granted piece by piece."""
    if not any(secret.is_relative_to(path) for secret in private):
        yield path
    elif path not in private and path.is_dir():
        for inner in path.iterdir():
            yield from () if inner.is_symlink() else _around(inner, private)


def _let_through(folder: Path) -> None:
    folder.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IXOTH)
