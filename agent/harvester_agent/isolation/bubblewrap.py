"""Runs a guest in namespaces of its own through bubblewrap, where only what it was given exists."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.host.paths import SYSTEM_FOLDERS
from harvester_agent.isolation.sandbox import (
    LOCAL_SOFTWARE,
    OWN_FOLDERS,
    LaunchCommand,
    Mount,
    SandboxSpec,
    found_by_shell,
)
from harvester_checkpoint import control
from harvester_checkpoint.store import trees

assert sys.platform == "linux"

from harvester_agent.isolation import image_mounts, network, system_files
from harvester_agent.isolation.account import GuestAccount
from harvester_agent.isolation.image_mounts import inside
from harvester_agent.isolation.linux_base import LinuxIsolation
from harvester_agent.supervisor import restrictions

_ROOT = Path("/")
_IMAGE = Path(control.IMAGE_ROOT)
_DEV = Path("/dev")
_KERNEL_FOLDERS = (Path("/proc"), _DEV, Path("/sys"), OWN_FOLDERS)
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
        self._system = [path for path in SYSTEM_FOLDERS if path.exists()]
        self._user = account.user if account else os.getuid()
        self._group = account.group if account else os.getgid()
        self._passwd = system_files.passwd_of_machine(self._user, self._group)

    def place(self, source: Path, preferred: Path) -> Path:
        return preferred

    def can_place_folder(self, preferred: Path, mounts: Sequence[Mount], image: Path | None = None) -> bool:
        if preferred.anchor != "/" or ".." in preferred.parts or _lies_in(preferred, _KERNEL_FOLDERS):
            return False
        system = SYSTEM_FOLDERS if image else self._system
        if any(path.is_relative_to(preferred) for path in (*system, *(mount.target for mount in mounts))):
            return False
        if any(
            mount.writable and not mount.is_its_own and preferred.is_relative_to(mount.target)
            for mount in mounts
        ):
            return False  # Another guest could turn the way there into a link.
        # Inside a folder of the host's, it can only cover one that is there.
        hosts = [mount.target for mount in mounts if not mount.is_its_own]
        if not image:
            hosts += self._system
        elif _lies_in(preferred, SYSTEM_FOLDERS) and image_mounts.has_a_link_on_the_way(image, preferred):
            return False  # The image cannot do without a link such as /lib, which would be replaced.
        is_plain = (
            os.path.isdir(preferred)
            and preferred.resolve() == preferred
            and not _lies_in(preferred, self._private)
        )
        return is_plain or not _lies_in(preferred, hosts)

    def confine(
        self, sandbox: SandboxSpec, command: Sequence[str], environment: dict[str, str]
    ) -> LaunchCommand:
        image = sandbox.image
        root = _IMAGE if image else _ROOT
        files = self._files_to_replace(sandbox)
        words = [*_NAMESPACES, "--cap-drop", "ALL", *self._system_folders()]
        in_memory = [_ROOT, inside(root, _DEV)]
        if image:
            folders = [*_KERNEL_FOLDERS, *(mount.target for mount in (*sandbox.mounts, sandbox.folder))]
            planned = image_mounts.plan(image.folder, root, folders, files)
            words += ("--cap-add", "CAP_SYS_CHROOT", "--proc", "/proc")
            words += self._given(_ROOT, image.outer_mounts, self._system)
            words += (*planned.words, "--ro-bind", "/sys", f"{root}/sys", "--tmpfs", f"{root}{OWN_FOLDERS}")
            in_memory += (*planned.in_memory, inside(root, OWN_FOLDERS))
        words += _kernel_folders(root, sandbox.devices)
        system, links = ((), ()) if image else (self._system, sandbox.links)
        words += self._given(root, (*sandbox.mounts, sandbox.folder), system, sandbox.folder.target, links)
        # A job's variables must not reach bwrap itself, which is outside the sandbox, nor show in `ps`.
        words += (word for name, value in environment.items() for word in ("--setenv", name, value))
        # A NUL would start another argument.
        if any("\0" in word for word in (*words, str(sandbox.folder.target))):
            raise HarvesterError("a path or a variable of the job's holds a NUL")
        needed = [image.folder, *(mount.source for mount in image.outer_mounts)] if image else []
        launch_command = self._start(sandbox, (), {}, programs=[Path(self._program), *needed])
        launch_command.pid_inside = self.main_pid
        launch_command.receipt = _attach(launch_command, b"")
        words += ("--json-status-fd", str(launch_command.receipt))
        if not sandbox.network:
            words.append("--unshare-net")
        elif not (launch_command.network or image):
            words += ("--ro-bind-try", str(network.resolver()), str(network.resolver()))
        for path, data in files.items():
            words += ("--ro-bind-data", str(_attach(launch_command, data)), str(inside(root, path)))
        words += (word for path in in_memory for word in ("--remount-ro", str(path)))
        words += ("--chdir", str(inside(root, sandbox.folder.target)))
        arguments = _attach(launch_command, b"".join(os.fsencode(word) + b"\0" for word in words))
        inner = command if image else found_by_shell(command)
        # No --new-session: the supervisor has made one, and another would get an autogroup at full weight.
        launch_command.command = [self._program, "--args", str(arguments), *inner]
        return launch_command

    def _files_to_replace(self, sandbox: SandboxSpec) -> dict[Path, bytes]:
        """Returns the files in /etc of which the guest gets a version of its own."""
        resolver = network.RESOLVER_TEXT if sandbox.network and self._slirp4netns else None
        if sandbox.image:
            return system_files.of_image(sandbox.image.folder, self._user, self._group, resolver)
        files = {system_files.PASSWD: self._passwd, network.resolver(): resolver}
        return {path: data for path, data in files.items() if data}

    def _system_folders(self) -> Iterator[str]:
        for path in self._system:
            yield from (
                ("--symlink", os.readlink(path), str(path))
                if path.is_symlink()
                else ("--ro-bind", *[str(path)] * 2)
            )

    def _given(
        self,
        root: Path,
        mounts: Sequence[Mount],
        system: Sequence[Path],
        folder: Path = _ROOT,
        wanted_links: Sequence[tuple[Path, Path]] = (),
    ) -> Iterator[str]:
        """Mounts folders under a root that already shows `system`, and covers what is private in either."""
        given = [mount for mount in mounts if not self._is_part_of(system, mount)]
        hosts = [*system, *(mount.source for mount in given if mount.source == mount.target)]
        steps: list[tuple[Path, tuple[str, ...]]] = []
        covers = [path for path in self._private if path.exists() and _lies_in(path, hosts)]
        if self._account:  # bwrap runs as that account, and cannot cover what is out of its reach.
            covers = [path for path in covers if not self._account.is_shut_out(path, hosts)]
        if (scaffold := _scaffold(folder, given)) is not None:
            covers.append(scaffold)
        links = {link: target for link, target in wanted_links if self._may_make_link(link)}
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
            yield from (*words, str(inside(root, target)))
        for path in (path for path in (*covers, *rebuilt) if not path.is_file()):
            yield from ("--remount-ro", str(inside(root, path)))

    def _may_make_link(self, link: Path) -> bool:
        is_open = all(
            not folder.is_symlink() and os.access(folder, os.R_OK | os.X_OK)
            for folder in _local_folders_above(link)
        )
        return is_open and not _lies_in(link, self._private)

    def _rebuilding(self, folder: Path, links: Iterable[Path]) -> Iterator[tuple[Path, tuple[str, ...]]]:
        """Yields the steps that show a folder of the machine's with room for links among its entries."""
        yield folder, ("--tmpfs",)
        left_out = {*self._private, *(path for link in links for path in (link, *link.parents))}
        for path in set(folder.iterdir()) - left_out:
            yield (
                path,
                ("--symlink", os.readlink(path)) if path.is_symlink() else ("--ro-bind-try", str(path)),
            )

    def _is_part_of(self, system: Sequence[Path], mount: Mount) -> bool:
        is_seen = _lies_in(mount.source, system)
        is_covered = _lies_in(mount.source, self._private)
        return mount.source == mount.target and not mount.writable and is_seen and not is_covered


def _lies_in(path: Path, folders: Iterable[Path]) -> bool:
    """Compares absolute paths. Each start does so hundreds of times, and `is_relative_to` is slow."""
    parts = path.parts
    return any(parts[: len(folder.parts)] == folder.parts for folder in folders)


def _local_folders_above(link: Path) -> list[Path]:
    inside = (folder for folder in link.parents if _lies_in(folder, LOCAL_SOFTWARE))
    return list(filter(os.path.lexists, inside))


def _kernel_folders(root: Path, devices: Sequence[Path]) -> Iterator[str]:
    yield from ("--proc", str(root / "proc"), "--dev", str(inside(root, _DEV)))
    for device in devices:
        yield from ("--dev-bind-try", str(device), str(inside(root, device)))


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


def _attach(launch_command: LaunchCommand, data: bytes) -> int:
    """Returns the descriptor at which the process finds this data."""
    launch_command.descriptors.append(restrictions.file_in_memory(data))
    return launch_command.descriptors[-1]
