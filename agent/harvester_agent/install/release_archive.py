"""Packs the running program into a release's archive, and unpacks one into a new environment."""

import email
import os
import shutil
import stat
import zipfile
from pathlib import Path, PurePosixPath

from harvester.errors import HarvesterError
from harvester_agent.install import program

_TOP_FOLDERS = ("bin", "lib")


def pack(archive: Path) -> int:
    """Writes the archive, and returns the size of its files. The same files always give the same bytes."""
    root = Path("/environment")
    sources = {target.relative_to(root).as_posix(): source for source, target in program.files(root)}
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, source in sorted(sources.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | program.public_mode(os.stat(source).st_mode)) << 16
            zipped.writestr(entry, source.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
        return sum(entry.file_size for entry in zipped.infolist())


def wheel_tags() -> tuple[tuple[str, ...], ...]:
    """Returns the tags of each of the running program's packages, without repeats."""
    wheels = (email.message_from_string(each.read_text("WHEEL") or "") for each in program.distributions())
    return tuple(sorted({tuple(wheel.get_all("Tag", ())) for wheel in wheels} - {()}))


def unpack(archive: Path, environment: Path) -> None:
    """Makes only plain files, all of them new, and all inside the environment."""
    try:
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                target = _place_of(entry.filename, environment)
                target.parent.mkdir(parents=True, exist_ok=True)
                # The mode "x" will not write through a link, such as the one to the system's Python.
                with zipped.open(entry) as source, target.open("xb") as copy:
                    shutil.copyfileobj(source, copy)
                target.chmod(program.public_mode(entry.external_attr >> 16))
    except (zipfile.BadZipFile, FileExistsError) as error:
        raise HarvesterError(f"the release's archive cannot be unpacked: {error}") from error


def _place_of(name: str, environment: Path) -> Path:
    parts = PurePosixPath(name).parts
    target = environment.joinpath(*parts)
    is_inside = target.parent.resolve().is_relative_to(environment.resolve())
    if len(parts) < 2 or parts[0] not in _TOP_FOLDERS or ".." in parts or not is_inside:
        raise HarvesterError(f"the release's archive has a file outside the program: {name!r}")
    return target
