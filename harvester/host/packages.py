"""Reads what is installed in a Python environment from its folders, without running it."""

import base64
import csv
import hashlib
import json
import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any, NamedTuple

HARVESTER = "idle-harvester"
"""This package is never part of a job's environment, since the agent supplies `import harvester`."""

INSTALLATION_TOOLS = ("pip", "setuptools")
"""A new virtual environment may have these without having been asked to."""

SMALL_FILE_BYTES = 1 << 20
"""A comparison of packages reads the files up to this size, and believes the RECORD about larger ones."""

_SYSTEM_INSTALLERS = ("conda", "debian", "dpkg", "rpm")
_RECORDED_HASH = re.compile(r"sha256=[\w-]{43}")
_INSTALL_S = 2
"""A source file that is this much newer than its package's RECORD has been edited since it was installed."""


class RecordedFile(NamedTuple):
    """A line of a package's RECORD. A wheel may leave the hash and the size empty."""

    path: str
    hash: str
    size: str


class Package(NamedTuple):
    """An installed package."""

    name: str
    version: str
    info: Path
    """This is its `.dist-info` or `.egg-info`."""
    is_linked: bool = False
    """It was installed as editable in the old way, by a link to the folder that has its `.egg-info`."""

    @property
    def distribution(self) -> Distribution:
        return Distribution.at(self.info)

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def site(self) -> Path:
        return self.info.parent

    @property
    def is_local(self) -> bool:
        """Returns whether it came from a folder, a file or a repository, and so is on no index."""
        return self.is_linked or (bool(self._origin) and self.installer != "conda")

    @property
    def installer(self) -> str:
        return (self.distribution.read_text("INSTALLER") or "").strip()

    @property
    def is_from_wheel(self) -> bool:
        """Returns whether its files are those of some wheel.

        Conda and Linux distributions make their own builds.
        """
        return self.installer not in _SYSTEM_INSTALLERS and self.has_record

    @property
    def has_record(self) -> bool:
        return (self.info / "RECORD").is_file() and (self.info / "WHEEL").is_file()

    @property
    def extras(self) -> list[str]:
        return self.distribution.metadata.get_all("Provides-Extra") or []

    @property
    def tags(self) -> set[str]:
        """Returns the tags of the wheel that it was installed from, such as `py3-none-any`."""
        return set(re.findall(r"(?m)^Tag: *(\S+)", self.distribution.read_text("WHEEL") or ""))

    @property
    def is_editable(self) -> bool:
        return self.is_linked or bool(self._origin.get("dir_info", {}).get("editable"))

    @property
    def folder(self) -> Path | None:
        """Returns the folder of the project from which it was installed, if there is one."""
        if self.is_linked:
            return (self.site.parent if self.site.name == "src" else self.site).resolve()
        if "dir_info" not in (origin := self._origin):
            return None
        path = urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path)
        return Path(path.lstrip("/") if os.name == "nt" else path).resolve()

    @property
    def _origin(self) -> dict[str, Any]:
        return dict(json.loads(self.distribution.read_text("direct_url.json") or "{}"))

    def record(self) -> list[RecordedFile]:
        return parse_record(self.distribution.read_text("RECORD") or "")

    def files(self) -> list[RecordedFile]:
        """Lists the files that are the same wherever the package's wheel is installed."""
        return [file for file in self.record() if is_content(file.path)]

    def content_digest(self, *, before_reading: Callable[[], None] | None = None) -> str:
        """Returns a digest that tells this package from any other of the same name and version.

        The RECORD's hashes are believed for files that look untouched. With `before_reading`, which is called
        for each file, every small file is read.
        """
        site = str(self.site)
        installed_at = self._installed_at()
        lines = []
        for file in sorted(set(self.files())):
            place = os.path.join(site, file.path)
            try:
                status = os.stat(place)
            except OSError:  # Slim images delete tests and documentation, which makes no other package.
                lines.append(f"{file.path} {file.hash}\n")
                continue
            is_edited = file.path.endswith(".py") and status.st_mtime > installed_at + _INSTALL_S
            is_believed = _RECORDED_HASH.fullmatch(file.hash) and file.size == str(status.st_size)
            if before_reading:
                before_reading()
                is_believed = is_believed and status.st_size > SMALL_FILE_BYTES
            lines.append(f"{file.path} {file.hash if is_believed and not is_edited else _hash_of(place)}\n")
        return hashlib.sha256("".join(lines).encode()).hexdigest()

    def _installed_at(self) -> float:
        try:
            return (self.info / "RECORD").stat().st_mtime
        except OSError:
            return 0


def parse_record(text: str) -> list[RecordedFile]:
    rows = csv.reader(text.splitlines())
    return [
        RecordedFile(row[0].replace("\\", "/"), row[1], row[2])
        for row in rows
        if len(row) == len(RecordedFile._fields)
    ]


def is_content(path: str) -> bool:
    """Returns whether a path in `site-packages` is the package's own, and not written by an installer."""
    top, _, rest = path.partition("/")
    if top.endswith(".dist-info"):
        return rest == "entry_points.txt"
    return top not in ("", "..", "bin") and not path.endswith((".pyc", "/"))


def _hash_of(path: str) -> str:
    """Hashes a file, and spells the hash as a RECORD does."""
    with open(path, "rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_in(folders: Iterable[str]) -> dict[str, Package]:
    """Returns the packages in those of the folders that hold installed ones, by name."""
    found: dict[str, Package] = {}
    for site in (Path(folder) for folder in folders if folder.endswith("-packages")):
        for info, is_linked in _metadata_in(site):
            # The name and version are in the first lines, and parsing all of a long description is slow.
            read = Distribution.at(info).read_text
            head = (read("METADATA") or read("PKG-INFO") or read("") or "").partition("\n\n")[0]
            name, version = (re.search(rf"(?m)^{field}: *(\S+)", head) for field in ("Name", "Version"))
            if name and version and canonical(name[1]) != HARVESTER:
                found.setdefault(canonical(name[1]), Package(canonical(name[1]), version[1], info, is_linked))
    return found


def _metadata_in(site: Path) -> Iterator[tuple[Path, bool]]:
    for name in sorted(os.listdir(site)) if site.is_dir() else ():
        if name.endswith((".dist-info", ".egg-info")):
            yield site / name, False
        elif name.endswith(".egg-link"):
            folder = site / os.fsdecode((site / name).read_bytes()).partition("\n")[0].strip()
            yield from ((info, True) for info in sorted(folder.glob("*.egg-info")))
