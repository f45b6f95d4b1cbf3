"""Makes a wheel out of an installed package. The same files always give the same wheel, byte for byte."""

import base64
import csv
import hashlib
import io
import os
import re
import zipfile
from pathlib import Path

from packaging.version import InvalidVersion, Version

from harvester.client import credentials
from harvester.errors import HarvesterError
from harvester.host.packages import Package
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store.trees import ScannedFile

_OF_THE_INSTALLER = ("INSTALLER", "REQUESTED", "RECORD", "direct_url.json", "uv_cache.json", "uv_build.json")
_EARLIEST_DATE = (1980, 1, 1, 0, 0, 0)
_BLOCK_BYTES = 1 << 20
_PYTHON_LINE = re.compile(rb"\A#!(/bin/sh\n'''exec' [^\n]*\n' '''|[^\n]*python[\d.]*(\.exe)?\"?\r?(?=\n))")
"""An installer starts a script with its Python's path, or with three lines of shell if that path is long."""


def file_name_of(package: Package) -> str:
    parts = zip(*(tag.split("-") for tag in package.tags or ["py3-none-any"]), strict=True)
    tags = "-".join(".".join(sorted(set(part))) for part in parts)
    try:
        return f"{package.name.replace('-', '_')}-{Version(package.version)}-{tags}.whl"
    except InvalidVersion:
        raise HarvesterError(
            f"{package.name} has the version {package.version}, which no installer accepts now; upgrade it"
        ) from None


def members_of(package: Package) -> dict[str, ScannedFile]:
    """Returns a package's files by their paths in its wheel, without what an installer writes by itself."""
    data = package.info.name.removesuffix(".dist-info") + ".data"
    entry_points = package.distribution.entry_points
    commands = {each.name for each in entry_points if each.group in ("console_scripts", "gui_scripts")}
    installers = {f"{package.info.name}/{name}" for name in _OF_THE_INSTALLER}
    members = {}
    for path in sorted({file.path for file in package.record()} - installers):
        source = os.path.join(package.site, path)
        if "__pycache__/" in path or os.path.isabs(path) or not os.path.isfile(source):
            continue
        if command := re.fullmatch(r"(?:\.\./)*(?:bin|Scripts)/([^/]+)", path):
            if {command[1], re.sub(r"(\.exe|-script\.pyw?)\Z", "", command[1])} & commands:
                continue
            if package.name == "pip":  # An installer adds commands such as pip3.11.
                continue
            member = f"{data}/scripts/{command[1]}"
        else:
            member = re.sub(r"\A(\.\./)+", f"{data}/data/", path)
        members[member] = ScannedFile(member, source, os.stat(source))
    return members


def write(package: Package, members: dict[str, ScannedFile], wheel: Path) -> None:
    """Writes the wheel. It is not compressed, since the pool compresses what it sends and stores."""
    members = dict(members)
    credentials.withhold(members, MemberFolder.for_commands())
    record = f"{package.info.name}/RECORD"
    listing = io.StringIO()
    rows = csv.writer(listing, lineterminator="\n")
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, found in members.items():
            rows.writerow((path, *_add(archive, found)))
        rows.writerow((record, "", ""))
        archive.writestr(_entry(record, is_executable=False), listing.getvalue())


def _add(archive: zipfile.ZipFile, found: ScannedFile) -> tuple[str, int]:
    """Adds a file, and returns its hash and its size as a RECORD gives them."""
    entry = _entry(found.path, is_executable=bool(found.status.st_mode & 0o100))
    entry.file_size = found.status.st_size
    digest = hashlib.sha256()
    with open(found.source, "rb") as source, archive.open(entry, "w") as member:
        block = source.read(_BLOCK_BYTES)
        if re.match(r"[^/]+\.data/scripts/", found.path):
            block = _PYTHON_LINE.sub(b"#!python", block)
        while block:
            digest.update(block)
            member.write(block)
            block = source.read(_BLOCK_BYTES)
    return "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip("="), entry.file_size


def _entry(path: str, *, is_executable: bool) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(path, _EARLIEST_DATE)
    entry.create_system = 3  # The mode is Unix's, on whichever system the wheel is made.
    entry.external_attr = (0o100755 if is_executable else 0o100644) << 16
    return entry
