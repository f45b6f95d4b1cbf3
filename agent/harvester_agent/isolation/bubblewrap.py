"""Runs a guest in namespaces of its own through bubblewrap, where only what it was given exists."""

import os
import pwd
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harvester.errors import HarvesterError
from harvester_agent.isolation.sandbox import (
    LOCAL_SOFTWARE,
    OWN_FOLDERS,
    SYSTEM,
    LaunchCommand,
    Mount,
    SandboxSpec,
    found_by_shell,
)
from harvester_checkpoint.store import trees

assert sys.platform == "linux"

from harvester_agent.isolation import network
from harvester_agent.isolation.account import GuestAccount
from harvester_agent.isolation.linux_base import LinuxIsolation
from harvester_agent.supervisor import restrictions

_PASSWD = Path("/etc/passwd")
_KERNEL_FOLDERS = (Path("/proc"), Path("/dev"), Path("/sys"), OWN_FOLDERS)
_NAMESPACES = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")


class Bubblewrap(LinuxIsolation):
    level = "bubblewrap"
    has_own_paths = True
    main_pid = 2

    def __init__(
        self,
        program: str,
        slirp4netns: str | None,
        private: Sequence[Path],
        account: GuestAccount | None = None,
    ) -> None:
        """`private` folders stay hidden even where they lie inside one that guests see."""
        super().__init__(account, slirp4netns)
        self._program = program
        self._private = [path.resolve() for path in (*private, *_secrets_in(Path("/etc")))]
        self._system = [path for path in SYSTEM if path.exists()]
        self._passwd = _passwd_with(account.user if account else os.getuid())

    def place(self, source: Path, preferred: Path) -> Path:
        return preferred

    def can_place_folder(self, preferred: Path, mounts: Sequence[Mount]) -> bool:
        if (
            preferred.anchor != "/"
            or ".." in preferred.parts
            or any(map(preferred.is_relative_to, _KERNEL_FOLDERS))
        ):
            return False
        if any(
            path.is_relative_to(preferred) for path in (*self._system, *(mount.target for mount in mounts))
        ):
            return False
        if any(
            mount.writable and not mount.is_its_own and preferred.is_relative_to(mount.target)
            for mount in mounts
        ):
            return False  # Another guest could turn the way there into a link.
        # Inside a folder of the host's, it can only cover one that is there.
        hosts = (*self._system, *(mount.target for mount in mounts if not mount.is_its_own))
        is_plain = (
            os.path.isdir(preferred)
            and preferred.resolve() == preferred
            and not any(map(preferred.is_relative_to, self._private))
        )
        return is_plain or not any(map(preferred.is_relative_to, hosts))

    def confine(
        self, sandbox: SandboxSpec, command: Sequence[str], environment: dict[str, str]
    ) -> LaunchCommand:
        words = [*_NAMESPACES, "--cap-drop", "ALL", *self._file_system(sandbox)]
        # A job's variables must not reach bwrap itself, which is outside the sandbox, nor show in `ps`.
        words += (word for name, value in environment.items() for word in ("--setenv", name, value))
        # A NUL would start another argument.
        if any("\0" in word for word in (*words, str(sandbox.folder.target))):
            raise HarvesterError("a path or a variable of the job's holds a NUL")
        launch_command = self._start(sandbox, (), {}, programs=[Path(self._program)])
        launch_command.pid_inside = self.main_pid
        launch_command.receipt = _attach(launch_command, b"")
        words += ("--json-status-fd", str(launch_command.receipt))
        if not sandbox.network:
            words.append("--unshare-net")
        if launch_command.network:
            words += (
                "--ro-bind-data",
                str(_attach(launch_command, network.RESOLVER_TEXT)),
                str(network.resolver()),
            )
        elif sandbox.network:
            words += ("--ro-bind-try", str(network.resolver()), str(network.resolver()))
        if self._passwd:
            words += ("--ro-bind-data", str(_attach(launch_command, self._passwd)), str(_PASSWD))
        words += ("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(sandbox.folder.target))
        arguments = _attach(launch_command, b"".join(os.fsencode(word) + b"\0" for word in words))
        # No --new-session: the supervisor has made one, and another would get an autogroup at full weight.
        launch_command.command = [self._program, "--args", str(arguments), *found_by_shell(command)]
        return launch_command

    def _file_system(self, sandbox: SandboxSpec) -> Iterator[str]:
        for path in self._system:
            yield from (
                ("--symlink", os.readlink(path), str(path))
                if path.is_symlink()
                else ("--ro-bind", *[str(path)] * 2)
            )
        yield from ("--proc", "/proc", "--dev", "/dev")
        for device in map(str, sandbox.devices):
            yield from ("--dev-bind-try", device, device)
        given = [mount for mount in (*sandbox.mounts, sandbox.folder) if not self._is_part_of_system(mount)]
        hosts = [*self._system, *(mount.source for mount in given if mount.source == mount.target)]
        steps: list[tuple[Path, tuple[str, ...]]] = []
        covers = [path for path in self._private if path.exists() and any(map(path.is_relative_to, hosts))]
        if self._account:  # bwrap runs as that account, and cannot cover what is out of its reach.
            covers = [path for path in covers if not self._account.is_shut_out(path, hosts)]
        if (scaffold := _scaffold(sandbox.folder.target, given)) is not None:
            covers.append(scaffold)
        links = {link: target for link, target in sandbox.links if self._may_make_link(link)}
        rebuilt = {folder for link in links for folder in _local_folders_above(link) if folder.is_dir()}
        steps += (step for folder in rebuilt for step in self._rebuilding(folder, links))
        steps += ((link, ("--symlink", str(target))) for link, target in links.items())
        for path in covers:
            steps.append((path, ("--tmpfs",) if not path.is_file() else ("--ro-bind", os.devnull)))
        for mount in given:
            steps.append(
                (mount.target, ("--bind-try" if mount.writable else "--ro-bind-try", str(mount.source)))
            )
        for target, words in sorted(steps, key=lambda step: len(step[0].parts)):
            yield from (*words, str(target))
        for path in (path for path in (*covers, *rebuilt) if not path.is_file()):
            yield from ("--remount-ro", str(path))

    def _may_make_link(self, link: Path) -> bool:
        is_open = all(
            not folder.is_symlink() and os.access(folder, os.R_OK | os.X_OK)
            for folder in _local_folders_above(link)
        )
        return is_open and not any(map(link.is_relative_to, self._private))

    def _rebuilding(self, folder: Path, links: Iterable[Path]) -> Iterator[tuple[Path, tuple[str, ...]]]:
        """Yields the steps that show a folder of the machine's with room for links among its entries."""
        yield folder, ("--tmpfs",)
        left_out = {*self._private, *(path for link in links for path in (link, *link.parents))}
        for path in set(folder.iterdir()) - left_out:
            yield (
                path,
                ("--symlink", os.readlink(path)) if path.is_symlink() else ("--ro-bind-try", str(path)),
            )

    def _is_part_of_system(self, mount: Mount) -> bool:
        is_seen = any(map(mount.source.is_relative_to, self._system))
        is_covered = any(map(mount.source.is_relative_to, self._private))
        return mount.source == mount.target and not mount.writable and is_seen and not is_covered


def _local_folders_above(link: Path) -> list[Path]:
    inside = (folder for folder in link.parents if any(map(folder.is_relative_to, LOCAL_SOFTWARE)))
    return list(filter(os.path.lexists, inside))


def _scaffold(folder: Path, mounts: Sequence[Mount]) -> Path | None:
    """Returns the top of the way to a folder deep in /tmp.

    It is made read-only, or `../results` would vanish.
    """
    top = Path(*folder.parts[:3])
    is_needed = top.parent == Path("/tmp") and top != folder and not top.is_file()
    return top if is_needed and all(mount.target != top for mount in mounts) else None


def _secrets_in(folder: Path) -> list[Path]:
    """Finds what the agent can read and others cannot, such as the password file if it runs as root."""
    secrets = []

    def is_public(found: trees.ScannedFile) -> bool:
        if found.is_readable and not found.is_link and not found.status.st_mode & stat.S_IROTH:
            if found.is_folder or found.status.st_size:
                secrets.append(Path(found.source))
            return False
        return found.is_readable

    for _ in trees.walk(folder, is_public):
        pass
    return secrets


def _passwd_with(user: int) -> bytes | None:
    """Returns /etc/passwd with an entry for this user added, or None if it has one.

    A guest cannot reach the service that knows accounts from LDAP or the like.
    """
    entries = _PASSWD.read_bytes().splitlines()
    if any(entry.split(b":")[2:3] == [b"%d" % user] for entry in entries):
        return None
    try:
        name = pwd.getpwuid(user).pw_name
    except KeyError:
        name = "harvester-guest"
    added = os.fsencode(f"{name}:x:{user}:{os.getgid()}::/tmp:/bin/sh")
    return b"\n".join((*entries, added, b""))


def _attach(launch_command: LaunchCommand, data: bytes) -> int:
    """Returns the descriptor at which the process finds this data."""
    launch_command.descriptors.append(restrictions.file_in_memory(data))
    return launch_command.descriptors[-1]
