"""Knows where each operating system keeps Harvester's files."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

_FIRST_PERSON_ON_MACOS = 501

WORKSPACES = Path(os.environ["PROGRAMDATA"] if sys.platform == "win32" else "/var/tmp")
"""Agents make their guests' folders here."""
SYSTEM_FOLDERS = tuple(
    map(Path, ("/usr", "/etc", "/opt", "/sys", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix"))
)
"""A guest sees these folders of its machine, and cannot write to them."""


class InstallPaths(NamedTuple):
    """The folders of one installation."""

    program: Path
    agent: Path
    coordinator: Path
    socket: Path
    """This is the agent's local socket."""


def for_everyone() -> InstallPaths:
    if sys.platform == "win32":
        program = Path(os.environ["PROGRAMFILES"], "Harvester")
        state = Path(os.environ["PROGRAMDATA"])
    else:
        program = Path("/opt/harvester")
        state = Path("/var/lib" if sys.platform == "linux" else "/var/db")
    socket = (Path("/run/harvester") if sys.platform == "linux" else state / "harvester-socket") / "socket"
    return InstallPaths(program, state / "harvester-agent", state / "harvester-coordinator", socket)


def for_this_user(*, outside_home: bool) -> InstallPaths:
    """Returns the folders of one user's installation. `outside_home` is for a home that machines share."""
    top = usual_member_folder().with_name("harvester-installed")
    if outside_home and sys.platform != "win32":
        top = Path(f"/var/tmp/harvester-installed-{os.getuid()}-{machine_id()[:8]}")
    return InstallPaths(top / "program", top / "agent", top / "coordinator", socket_of(top / "agent"))


def installations() -> list[InstallPaths]:
    """Lists the installations that may exist, this user's first."""
    own = (for_this_user(outside_home=outside_home) for outside_home in (True, False))
    return [*(layout for layout in own if is_this_users(layout.program.parent)), for_everyone()]


def is_this_users(folder: Path) -> bool:
    """Returns whether a folder exists and is this user's. Anyone can take a name in /var/tmp."""
    return os.path.lexists(folder) and (sys.platform == "win32" or folder.lstat().st_uid == os.getuid())


def machine_id() -> str:
    """Returns the id that the system gave itself when it was set up."""
    if sys.platform == "darwin":
        import ctypes

        uuid = ctypes.create_string_buffer(16)
        no_time_limit = (ctypes.c_long * 2)()
        ctypes.CDLL("/usr/lib/libSystem.dylib").gethostuuid(uuid, no_time_limit)
        return uuid.raw.hex()
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SOFTWARE\Microsoft\Cryptography") as key:
            return str(winreg.QueryValueEx(key, "MachineGuid")[0])
    return file.read_text().strip() if (file := Path("/etc/machine-id")).exists() else ""


def chosen_member_folder() -> Path | None:
    chosen = os.environ.get("HARVESTER_HOME")
    return Path(chosen).expanduser().absolute() if chosen else None


def usual_member_folder() -> Path:
    import platformdirs

    return platformdirs.user_data_path("harvester", appauthor=False)


def socket_of(member_folder: Path) -> Path:
    return member_folder / "agent" / "socket"


def programs_in(environment: Path) -> Path:
    return python_in(environment).parent


def is_conda_prefix(folder: Path) -> bool:
    return os.path.isdir(folder / "conda-meta")


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def has_display() -> bool:
    """Returns whether this process is part of a graphical login."""
    if sys.platform == "win32":
        from harvester.host.win32 import own_session

        return own_session() != 0
    if sys.platform == "darwin":
        return os.getuid() >= _FIRST_PERSON_ON_MACOS
    return bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def behind_launcher(program: Path) -> str | None:
    """Returns the real Python behind an environment's python.exe, which would only start it as a child.

    A job must be its starter's own child.
    """
    description = program.parent.parent / "pyvenv.cfg"
    if program.name.lower() != "python.exe" or not description.exists():
        return None
    pairs = (line.partition("=") for line in description.read_text(encoding="utf-8").splitlines())
    return next(
        (os.path.join(value.strip(), program.name) for key, _, value in pairs if key.strip() == "home"), None
    )
