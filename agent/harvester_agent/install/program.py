"""Makes the installed copy of the program: the very files that are running now, in their own environment.

Nothing is downloaded or compiled, so a desktop needs no package index, and gets what the technician tried.
"""

import filecmp
import os
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.host import uv
from harvester.host.packages import HARVESTER, canonical
from harvester.host.paths import python_in
from harvester_agent.install.steps import call, write_whole
from harvester_checkpoint.store import disk

COMMANDS = {"harvester": "harvester.cli.main", "remote-run": "harvester.cli.remote_run"}
_PACKAGES = (
    "harvester",
    "harvester_agent",
    "harvester_checkpoint",
    "harvester_coordinator",
    "harvester_simulator",
    "harvester_tray",
)
_OWN_NAME = "harvester-py"
"""The interpreter gets this name, so that an owner's rule about `python` does not match the tray."""
NOBODY = 65534
"""A trial runs under this user id, to find out whether it works without root."""


def is_running_from(folder: Path) -> bool:
    return folder.exists() and Path(sys.prefix).samefile(folder)


def is_installed_at(folder: Path) -> bool:
    """Says whether the folder already holds the very files that `build` would copy."""
    if is_running_from(folder):
        return True
    if not python_in(folder).exists() or not all(command(folder, name).exists() for name in COMMANDS):
        return False
    return all(
        target.is_file() and filecmp.cmp(source, target, shallow=False) for source, target in files(folder)
    )


def command(folder: Path, name: str = "harvester") -> Path:
    return python_in(folder).with_name(f"{name}.cmd" if sys.platform == "win32" else name)


def staging_folder(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.new")


def copy_own_files(environment: Path) -> None:
    for source, target in files(environment):
        _copy_file(source, target)


def build(folder: Path, *, for_everyone: bool, fill: Callable[[Path], None] = copy_own_files) -> None:
    """Builds and tries a copy beside the folder, so that a failure leaves an installed copy as it is.

    `fill` puts the program's files into the empty environment.
    """
    disk.remove(staging := staging_folder(folder))
    staging.mkdir()
    call(_interpreter(staging, for_everyone), "-I", "-m", "venv", "--without-pip", staging)
    fill(staging)
    _write_commands(staging, folder)
    call(python_in(staging), "-I", "-m", "compileall", "-qq", _site_packages(staging), may_fail=True)
    _try(staging, for_everyone)


def put_in_place(folder: Path) -> None:
    staging = staging_folder(folder)
    old = folder.with_name(f"{folder.name}.old")
    point_at(staging, staging, folder)
    disk.remove(old)
    if folder.exists():
        folder.rename(old)
    staging.rename(folder)
    disk.remove(old)


def _site_packages(folder: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(folder), "platbase": str(folder)}))


def files(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each file of the running program, and its place in a copy at this folder."""
    site = _site_packages(folder)
    for package in _PACKAGES:
        found = find_spec(package)
        assert found is not None and found.origin is not None
        yield from _files_in(Path(found.origin).parent, site / package)
    for distribution in distributions():
        yield from _files_of(distribution, site)
    installer = Path(uv.program())
    yield installer, python_in(folder).with_name(installer.name)


def _interpreter(staging: Path, for_everyone: bool) -> Path:
    """Chooses the copy's Python. Ours may be on a stick, or in a home that no service sees.

    In that case the system's Python of the same version serves, or else a copy of ours.
    """
    own = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    # An updater may run on a Python that lies inside the very program that it is about to replace.
    will_last = not own.is_relative_to(staging.with_suffix("").resolve())
    if will_last and not for_everyone and own.is_relative_to(Path.home()):
        return own
    for candidate in (*([own] if will_last else []), Path("/usr/bin", name), Path("/usr/local/bin", name)):
        if candidate.exists() and _is_the_systems(candidate.resolve()):
            return candidate
    prefix = Path(sys.base_prefix).resolve()
    for source, target in _files_in(prefix, staging / "python", "site-packages", "pkgs", "envs", "test"):
        _copy_file(source, target)
    return staging / "python" / own.relative_to(prefix)


def _is_the_systems(path: Path) -> bool:
    places = ("/usr", "/opt", "/Library", os.environ.get("PROGRAMFILES", "/usr"))
    steps = [each.stat() for each in (path, *path.parents)]
    return any(map(path.is_relative_to, places)) and all(
        each.st_mode & stat.S_IXOTH and not each.st_uid for each in steps
    )


def distributions() -> Iterator[metadata.Distribution]:
    from packaging.requirements import Requirement

    pending = [HARVESTER, "psycopg", "psycopg-binary"]
    seen = set()
    while pending:
        if (name := canonical(pending.pop())) not in seen:
            seen.add(name)
            try:
                yield (distribution := metadata.distribution(name))
            except metadata.PackageNotFoundError:
                continue  # It is optional, or the trial will say that it is not.
            needs = map(Requirement, distribution.requires or ())
            extra = {"extra": "desktop" if name == HARVESTER else ""}
            pending += (need.name for need in needs if not need.marker or need.marker.evaluate(extra))


def _files_of(distribution: metadata.Distribution, site: Path) -> Iterator[tuple[Path, Path]]:
    if distribution.read_text("RECORD") is None:
        raise HarvesterError(
            f"{distribution.name} does not list its files; "
            "install Harvester into a virtual environment, and run it from there"
        )
    for file in distribution.files or ():
        is_description = file.parts[0].endswith(".dist-info") and file.name != "direct_url.json"
        is_wanted = is_description or (canonical(distribution.name) != HARVESTER and file.parts[0] != "..")
        if is_wanted and file.suffix != ".pyc" and os.path.isfile(source := str(file.locate())):
            yield Path(source), site / file


def _files_in(source: Path, target: Path, *left_out: str) -> Iterator[tuple[Path, Path]]:
    for parent, folders, names in os.walk(source):
        folders[:] = set(folders) - {"__pycache__", *left_out}
        for path in filter(Path.is_file, (Path(parent, name) for name in names)):
            yield path, target / path.relative_to(source)


def _copy_file(source: Path, target: Path) -> None:
    """Copies a file and makes it readable by all, whatever umask it was installed under."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(public_mode(os.stat(source).st_mode))


def public_mode(mode: int) -> int:
    return 0o755 if mode & stat.S_IXUSR else 0o644


def _write_commands(staging: Path, folder: Path) -> None:
    if sys.platform != "win32":
        python_in(staging).with_name(_OWN_NAME).symlink_to(python_in(staging).name)
    for name, module in COMMANDS.items():
        words = f'-I -c "from {module} import main; main()"'
        if sys.platform == "win32":
            text = f'@"%~dp0python.exe" {words} %*\n'
        else:
            text = (
                f'#!/bin/sh\nexec {shlex.quote(str(python_in(folder).with_name(_OWN_NAME)))} {words} "$@"\n'
            )
        command(staging, name).write_bytes(os.fsencode(text))
        command(staging, name).chmod(0o755)


def point_at(copy: Path, former: Path, future: Path) -> None:
    """Rewrites the paths to a copy's interpreter, which change with its folder if that holds the Python."""
    description = copy / "pyvenv.cfg"
    write_whole(description, description.read_bytes().replace(os.fsencode(former), os.fsencode(future)))
    for link in filter(Path.is_symlink, python_in(copy).parent.iterdir()):
        if (target := link.readlink()).is_relative_to(former):
            link.unlink()
            link.symlink_to(future / target.relative_to(former))


def _try(staging: Path, for_everyone: bool) -> None:
    trial = [
        str(python_in(staging)),
        "-I",
        "-c",
        "import harvester_agent.daemon, harvester_agent.install.updater, harvester_coordinator.daemon",
    ]
    stranger = NOBODY if for_everyone and sys.platform == "linux" else None
    done = subprocess.run(trial, cwd=staging, user=stranger, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise HarvesterError(
            f"the copy of the program does not start ({''.join(done.stderr.strip().splitlines()[-1:])}); "
            "install Harvester with the system's own Python, and run this from there"
        )
