"""Describes what a confined process may reach, and what it takes to start one so."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

LOCAL_SOFTWARE = (Path("/opt"), Path("/usr/local"))
"""A link for a guest may take the place of what the machine has inside these."""
OWN_FOLDERS = Path("/harvester")
"""Where a guest that has a file system of its own sees what it is given."""
_INHERITED: tuple[str, ...] = ("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH", "TZ")
if sys.platform == "win32":
    SYSTEM_PATH = os.path.expandvars(r"%SYSTEMROOT%\System32;%SYSTEMROOT%")
    _INHERITED += ("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "COMSPEC", "PATHEXT", "PROGRAMDATA", "PROGRAMFILES")
    _INHERITED += ("USERNAME", "NUMBER_OF_PROCESSORS", "PROCESSOR_ARCHITECTURE")
    _SCRATCH = ("TMPDIR", "TEMP", "TMP", "HOME", "USERPROFILE")
    _FIXED = {"PYTHONIOENCODING": "utf-8"}
else:
    SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    _SCRATCH = ("TMPDIR", "HOME")
    _FIXED: dict[str, str] = {}
_THREAD_COUNTS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA", "RAYON")
_EXEC = """
command -v -- "$1" >/dev/null || [ -e "$1" ] || {
    printf '%s: %s: not found among what a guest can see\\n' "$0" "$1" >&2
    exit 127
}
exec "$@"
"""


def found_by_shell(command: Sequence[str]) -> list[str]:
    """Returns a command that looks for this one inside the sandbox, and says so if it is not there."""
    return ["/bin/sh", "-c", _EXEC, "harvester", *command]


def in_folder(command: Sequence[str], folder: str) -> list[str]:
    """Returns a command that runs this one in a folder, which it enters only inside the sandbox."""
    return ["/bin/sh", "-c", f'cd "$1" || exit; shift{_EXEC}', "harvester", folder, *command]


def inherited_variables(cpus: int) -> dict[str, str]:
    return {
        **{name: os.environ[name] for name in _INHERITED if name in os.environ},
        **{f"{library}_NUM_THREADS": str(cpus) for library in _THREAD_COUNTS},
        "LOKY_MAX_CPU_COUNT": str(cpus),
        **_FIXED,
    }


def scratch_variables(folder: Path) -> dict[str, str]:
    return dict.fromkeys(_SCRATCH, str(folder))


def home_folders() -> set[Path]:
    """Returns the real paths of the agent's home folder, and of those of the people with accounts here."""
    return {Path(os.path.realpath(home)) for home in (os.path.expanduser("~"), *_homes_of_people())}


@cache
def _homes_of_people() -> list[str]:
    if sys.platform != "linux":
        return []
    import pwd

    return [entry.pw_dir for entry in pwd.getpwall() if 1000 <= entry.pw_uid < 60000]


class Mount(NamedTuple):
    source: Path
    target: Path
    """The guest sees the folder at this path."""
    writable: bool = False
    is_its_own: bool = False


def in_place(path: Path, *, writable: bool = False) -> Mount:
    return Mount(path, path, writable)


class Listening(NamedTuple):
    """Where a rank of a parallel job, or a Dask worker, takes connections from its peers."""

    near: str
    """The guest listens on this address if it is the machine's, and else on the one that leads to it."""
    first_port: int | None
    """The guest's peers were told of the ports that start here. With None, any free ones will do."""
    group: str
    """Guests on one machine can reach each other only if they are of the same group."""


class ImageRoot(NamedTuple):
    """A container image that is to be a guest's root, once its first program has entered it."""

    folder: Path
    outer_mounts: Sequence[Mount]
    """The job's first program sees these mounts and the machine's system, until it enters the image."""


class SandboxSpec(NamedTuple):
    mounts: Sequence[Mount]
    folder: Mount
    """The process starts in this folder. Nothing else may be mounted inside it."""
    network: bool = False
    devices: Sequence[Path] = ()
    is_reachable: bool = False
    """Other machines must be able to connect to the guest."""
    listening: Listening | None = None
    links: Sequence[tuple[Path, Path]] = ()
    """A guest with a file system of its own finds a link at each first path, which leads to the second."""
    image: ImageRoot | None = None
    """This image becomes the guest's root, which takes a level that `has_own_paths`."""


class LaunchCommand(Struct):
    command: Sequence[str]
    environment: dict[str, str]
    folder: Path
    descriptors: list[int] = field(default_factory=list)
    """The process inherits these. Whoever starts it closes them afterwards."""
    receipt: int | None = None
    """This one of them is a file that holds `exit-code` if the sandbox was set up and the command ran."""
    pid_inside: int | None = None
    """If the guest has a pid namespace, this is the main process's id there."""
    has_engine: bool = False
    """The main process only stands for the job. Its child is the engine, whose descendants are the job."""
    account: tuple[int, int] | None = None
    landlock: tuple[list[tuple[str, int]], bool] | None = None
    mounts: list[tuple[str, str | None]] = field(default_factory=list)
    """The supervisor shows each source at its target, or an empty folder where the source is None."""
    network: dict[str, object] | None = None
    """This is the plan for a network of the guest's own that leads to other machines."""
    has_no_network: bool = False
    """The supervisor leaves the guest nothing but a loopback device of its own."""
    is_built_by_supervisor: bool = False
    """The supervisor, and not the command, makes the pid namespace and writes the receipt."""

    def confinement(self) -> dict[str, object]:
        """Returns the part of the supervisor's plan that says how to confine the process."""
        return {
            "account": self.account,
            "landlock": self.landlock,
            "mounts": self.mounts,
            "network": self.network,
            "has_no_network": self.has_no_network,
            "has_own_pids": self.is_built_by_supervisor and self.pid_inside is not None,
            "own_receipt": self.receipt if self.is_built_by_supervisor else None,
        }


class Isolation:
    """The base of the isolation levels. It isolates nothing itself, and the others add to it."""

    level = "none"
    has_own_paths = False
    """A guest has a file system of its own."""
    main_pid: int | None = None
    """If a guest has a pid namespace, this is the main process's id there."""
    network_exposes = "all that the agent's user can reach"
    """A guest that is allowed the network also reaches this."""

    @property
    def has_own_network(self) -> bool:
        """Says whether a guest that is allowed the network gets one of its own."""
        return not self.network_exposes

    @property
    def lack(self) -> str:
        """Says how this form of its level falls short of the best one, if it does."""
        return "" if self.has_own_network else "without a network of the guest's own"

    def place(self, source: Path, preferred: Path) -> Path:
        """Returns the path at which a guest will see one of its own folders."""
        return source

    def give(self, folder: Path) -> None:
        """Makes a folder, and all that is in it, belong to the account that guests run as."""

    def admit(self, share: Path, *, writable: bool) -> None:
        """Lets the account that guests run as into a folder that the admin has shared."""

    def can_place_folder(self, preferred: Path, mounts: Sequence[Mount], image: Path | None = None) -> bool:
        return False

    def confine(
        self, sandbox: SandboxSpec, command: Sequence[str], environment: dict[str, str]
    ) -> LaunchCommand:
        return LaunchCommand(command, environment, sandbox.folder.source)
