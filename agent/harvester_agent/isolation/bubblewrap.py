"""A guest in namespaces of its own, where only what it was given exists."""

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from harvester.errors import HarvesterError
from harvester_agent.isolation.cell import OWN_FOLDERS, SYSTEM, Cell, Isolation, Mount, Start
from harvester_checkpoint import trees

assert sys.platform == "linux"

_KERNEL_FOLDERS = (Path("/proc"), Path("/dev"), Path("/sys"), OWN_FOLDERS)
_NAMESPACES = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try")
_EXEC = """
command -v -- "$1" >/dev/null || [ -e "$1" ] || {
    printf '%s: %s: not found among what a guest can see\\n' "$0" "$1" >&2
    exit 127
}
exec "$@"
"""
_RELAYS_RESOLVER = b"nameserver 10.0.2.3\n"


class Bubblewrap(Isolation):
    level = "bubblewrap"
    has_own_paths = True
    main_pid = 2

    def __init__(self, program: str, slirp4netns: str | None, private: Sequence[Path]) -> None:
        """`private` folders stay hidden even where they lie inside one that guests see."""
        self.network_exposes = (
            "" if slirp4netns else "loopback services and abstract sockets, X11's among them"
        )
        self._program = program
        self._slirp4netns = slirp4netns
        self._private = [path.resolve() for path in (*private, *_secrets_in(Path("/etc")))]
        self._system = [path for path in SYSTEM if path.exists()]

    def place(self, source: Path, wish: Path) -> Path:
        return wish

    def can_place_folder(self, wish: Path, mounts: Sequence[Mount]) -> bool:
        if wish.anchor != "/" or ".." in wish.parts or any(map(wish.is_relative_to, _KERNEL_FOLDERS)):
            return False
        if any(path.is_relative_to(wish) for path in (*self._system, *(mount.target for mount in mounts))):
            return False
        if any(
            mount.writable and not mount.is_its_own and wish.is_relative_to(mount.target) for mount in mounts
        ):
            return False  # Another guest could turn the way there into a link.
        # Inside a folder of the host's, it can only cover one that is there.
        hosts = (*self._system, *(mount.target for mount in mounts if not mount.is_its_own))
        is_plain = (
            os.path.isdir(wish)
            and wish.resolve() == wish
            and not any(map(wish.is_relative_to, self._private))
        )
        return is_plain or not any(map(wish.is_relative_to, hosts))

    def confine(self, cell: Cell, command: Sequence[str], environment: dict[str, str]) -> Start:
        receipt = _in_memory(b"")
        start = Start((), {}, Path("/"), [receipt], receipt, pid_inside=self.main_pid)
        words = [
            *_NAMESPACES,
            "--cap-drop",
            "ALL",
            "--json-status-fd",
            str(receipt),
            *self._file_system(cell),
        ]
        resolver = os.path.realpath("/etc/resolv.conf")
        if not cell.network:
            words.append("--unshare-net")
        elif self._slirp4netns and not cell.is_reachable:
            start.slirp4netns = self._slirp4netns
            start.descriptors.append(_in_memory(_RELAYS_RESOLVER))
            words += ("--ro-bind-data", str(start.descriptors[-1]), resolver)
        else:
            words += ("--ro-bind-try", resolver, resolver)
        words += ("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(cell.folder.target))
        # A job's variables must not reach bwrap itself, which is outside the walls, nor show in `ps`.
        words += (word for name, value in environment.items() for word in ("--setenv", name, value))
        if any("\0" in word for word in words):  # It would start another argument.
            for descriptor in start.descriptors:
                os.close(descriptor)
            raise HarvesterError("a path or a variable of the job's holds a NUL")
        start.descriptors.append(_in_memory(b"".join(os.fsencode(word) + b"\0" for word in words)))
        # No --new-session: the warden has made one, and another would get an autogroup at full weight.
        shell = ("/bin/sh", "-c", _EXEC, "harvester")
        start.command = [self._program, "--args", str(start.descriptors[-1]), *shell, *command]
        return start

    def _file_system(self, cell: Cell) -> Iterator[str]:
        for path in self._system:
            yield from (
                ("--symlink", os.readlink(path), str(path))
                if path.is_symlink()
                else ("--ro-bind", *[str(path)] * 2)
            )
        yield from ("--proc", "/proc", "--dev", "/dev")
        for device in map(str, cell.devices):
            yield from ("--dev-bind-try", device, device)
        given = [mount for mount in (*cell.mounts, cell.folder) if not self._is_part_of_system(mount)]
        hosts = [*self._system, *(mount.source for mount in given if mount.source == mount.target)]
        steps: list[tuple[Path, tuple[str, ...]]] = []
        covers = [path for path in self._private if path.exists() and any(map(path.is_relative_to, hosts))]
        if (scaffold := _scaffold(cell.folder.target, given)) is not None:
            covers.append(scaffold)
        for path in covers:
            steps.append((path, ("--tmpfs",) if not path.is_file() else ("--ro-bind", os.devnull)))
        for mount in given:
            steps.append(
                (mount.target, ("--bind-try" if mount.writable else "--ro-bind-try", str(mount.source)))
            )
        for target, words in sorted(steps, key=lambda step: len(step[0].parts)):
            yield from (*words, str(target))
        for path in (path for path in covers if not path.is_file()):
            yield from ("--remount-ro", str(path))

    def _is_part_of_system(self, mount: Mount) -> bool:
        is_seen = any(map(mount.source.is_relative_to, self._system))
        is_covered = any(map(mount.source.is_relative_to, self._private))
        return mount.source == mount.target and not mount.writable and is_seen and not is_covered


def _scaffold(folder: Path, mounts: Sequence[Mount]) -> Path | None:
    """What leads to a folder deep in /tmp. It is made read-only, or a write to `../results` would vanish."""
    top = Path(*folder.parts[:3])
    is_needed = top.parent == Path("/tmp") and top != folder and not top.is_file()
    return top if is_needed and all(mount.target != top for mount in mounts) else None


def _secrets_in(folder: Path) -> list[Path]:
    """What the agent can read and others cannot, such as the password file if it runs as root."""
    secrets = []

    def is_public(found: trees.Found) -> bool:
        if found.is_readable and not found.is_link and not found.status.st_mode & stat.S_IROTH:
            if found.is_folder or found.status.st_size:
                secrets.append(Path(found.source))
            return False
        return found.is_readable

    for _ in trees.walk(folder, is_public):
        pass
    return secrets


def _in_memory(data: bytes) -> int:
    descriptor = os.memfd_create("harvester")
    os.pwrite(descriptor, data, 0)
    return descriptor
