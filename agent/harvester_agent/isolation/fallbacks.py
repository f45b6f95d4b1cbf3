"""Defines the levels of isolation for machines where bubblewrap does not work."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from harvester.host.paths import SYSTEM_FOLDERS
from harvester_agent.isolation import network
from harvester_agent.isolation.sandbox import LaunchCommand, SandboxSpec
from harvester_agent.supervisor import restrictions

assert sys.platform == "linux"

from harvester_agent.isolation.account import GuestAccount
from harvester_agent.isolation.linux_base import LinuxIsolation

_SHARED_MEMORY = Path("/dev/shm")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/shm")
_HIDDEN = tuple(map(Path, ("/home", "/media", "/mnt", "/root", "/run", "/tmp", "/var/tmp")))
"""The owner's files and sockets are in these folders, and other jobs' files."""


class Landlock(LinuxIsolation):
    """Limits a guest to the files that it was given, with the kernel's Landlock rules."""

    level = "landlock"

    def __init__(
        self,
        private: Sequence[Path],
        account: GuestAccount | None,
        slirp4netns: str | None = None,
        *,
        can_mount: bool = True,
    ) -> None:
        super().__init__(account, slirp4netns, can_mount=can_mount)
        self._private = private
        self._has_landlock = restrictions.landlock_abi() >= restrictions.LANDLOCK_ABI_MIN
        self._hidden: Sequence[Path] = ()

    def confine(
        self, sandbox: SandboxSpec, command: Sequence[str], environment: dict[str, str]
    ) -> LaunchCommand:
        programs = [network.resolver()] if sandbox.network else []
        launch_command = self._start(sandbox, command, environment, programs=programs, hidden=self._hidden)
        if self._has_landlock:
            launch_command.landlock = self._rights(sandbox), sandbox.network or self.main_pid is not None
        if launch_command.network:
            resolver = sandbox.folder.source.with_name("resolv.conf")
            resolver.write_bytes(network.RESOLVER_TEXT)
            launch_command.mounts.append((str(network.resolver()), str(resolver)))
        launch_command.is_built_by_supervisor = True
        launch_command.receipt = restrictions.file_in_memory(b"")
        launch_command.descriptors.append(launch_command.receipt)
        return launch_command

    def _rights(self, sandbox: SandboxSpec) -> list[tuple[str, int]]:
        granted = [(path, restrictions.READ) for path in (*SYSTEM_FOLDERS, Path("/proc"))]
        granted += ((path, restrictions.WRITE) for path in (*map(Path, _DEVICES), *sandbox.devices))
        for mount in (*sandbox.mounts, sandbox.folder):
            granted.append((mount.source, restrictions.WRITE if mount.writable else restrictions.READ))
        rights = [
            (str(part), access) for path, access in granted for part in _around(path.resolve(), self._private)
        ]
        # CUDA names its threads by writing /proc/self/task/*/comm, and fails if it cannot. Landlock has no
        # rule for the `self` of a process that is yet to start, so children need a rule for all of /proc.
        # That gives a guest with its own account nothing of anyone else's. Another gets it only with a GPU.
        threads = "/proc" if self._account or sandbox.devices else "/proc/self/task"
        return [*rights, (str(network.resolver()), restrictions.READ), (threads, restrictions.OVERWRITE)]


class AccountIsolation(Landlock):
    """Guests run as one account. Namespaces and Landlock, where they can be had, keep them apart."""

    level = "account"

    def __init__(
        self, private: Sequence[Path], account: GuestAccount, slirp4netns: str | None, *, can_mount: bool
    ) -> None:
        super().__init__(private, account, slirp4netns, can_mount=can_mount)
        if can_mount:
            self.main_pid = 2
            self._hidden = (*_HIDDEN, *private)

    def place(self, source: Path, preferred: Path) -> Path:
        return preferred if self._can_mount and preferred == _SHARED_MEMORY else source

    def confine(
        self, sandbox: SandboxSpec, command: Sequence[str], environment: dict[str, str]
    ) -> LaunchCommand:
        launch_command = super().confine(sandbox, command, environment)
        if self._can_mount:
            own = (str(mount.source) for mount in sandbox.mounts if mount.target == _SHARED_MEMORY)
            launch_command.mounts.insert(0, (str(_SHARED_MEMORY), next(own, None)))
            launch_command.pid_inside = self.main_pid
            launch_command.has_no_network = not sandbox.network
        return launch_command


def _around(path: Path, private: Sequence[Path]) -> Iterator[Path]:
    """Yields the paths to grant.

    Landlock cannot deny, so a folder with something private is granted in pieces.
    """
    if not any(secret.is_relative_to(path) for secret in private):
        yield path
    elif path not in private and path.is_dir():
        for inner in path.iterdir():
            yield from () if inner.is_symlink() else _around(inner, private)
