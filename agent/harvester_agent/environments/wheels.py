"""Gets the wheels of a job's Python packages: from the job's attachments, the index, or a source package."""

import hashlib
import http.client
import re
import sys
import tomllib
import urllib.parse
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from harvester.host import uv, wheel_tags
from harvester.model import AttachedWheel, EndReason, Environment
from harvester_agent.environments import source_packages, uv_commands
from harvester_agent.environments.base import SetupContext
from harvester_agent.environments.uv_commands import SandboxedPython, UvCommands
from harvester_agent.errors import AttemptAborted
from harvester_checkpoint.store import disk

if TYPE_CHECKING:
    from harvester.host.index_access import IndexAccess

_TIMEOUT_S = 60
_BLOCK_BYTES = 1 << 20

_Locked = dict[str, Any]
"""This is a package's entry in a `pylock.toml`, or the entry of one of its files."""


class Wheels:
    """Gets wheels for one build. They lie in the attempt's scratch folder until `close` is called."""

    def __init__(self, context: SetupContext, wanted: Environment, python: SandboxedPython) -> None:
        assert wanted.python is not None
        self._context = context
        self._wanted = wanted
        self._version = wanted.python
        self._python = python
        self._uv = UvCommands(context)
        self._ranks = wheel_tags.ranks_for(wanted.python)
        self._work_folders: list[Path] = []

    def close(self) -> None:
        for work in self._work_folders:
            disk.remove(work.parent)

    def new_folder(self) -> Path:
        self._work_folders.append(work := self._uv.new_work_folder())
        return work

    def attached(self, into: Path) -> dict[str, Path]:
        """Fetches the wheels that have travelled with the job and suit this machine, by pin."""
        found = {}
        for pin in self._wanted.pins:
            if not (wheel := self._wanted.wheels.get(pin)):
                continue
            if self._rank(wheel.file_name) is not None:
                found[pin] = self._fetch_attached(wheel, into)
            elif wheel.is_required:
                raise AttemptAborted(EndReason.FAULT, f"{wheel.file_name} is not built for this machine")
        return found

    def from_index(self, pins: Sequence[str], into: Path, *, only_built: bool = False) -> dict[str, Path]:
        """Downloads a wheel for each pin that applies here, or builds one, and returns them by pin.

        With `only_built`, it leaves out the pins for which the index has a wheel.
        """
        locked = {package["name"]: package for package in self._locate(pins, "--no-deps")} if pins else {}
        found = {}
        for pin in pins:
            name, version = re.split("==| ; ", pin)[:2]
            package = locked.get(name)
            if not package or Version(package["version"]).public != Version(version).public:
                continue
            hashes = self._wanted.hashes.get(pin, ())
            wheel = self._best_wheel(package, hashes)
            if wheel and not only_built:
                found[pin] = self._download(wheel, into, pin, hashes)
            elif not wheel and "sdist" in package:
                found[pin] = self._build(package["sdist"], into, pin, hashes)
            elif not wheel:
                raise uv_commands.namesake_error(pin)
        return found

    def _fetch_attached(self, wheel: AttachedWheel, into: Path) -> Path:
        file = into / wheel.file_name
        if not self._context.fetch_attachment(wheel.attachment, file) or self._sha256(file) != wheel.sha256:
            raise AttemptAborted(EndReason.ENVIRONMENT, f"{wheel.file_name} is not the file that was pinned")
        return file

    def _locate(self, requirements: Sequence[str], *flags: str) -> list[_Locked]:
        """Has uv find the files of some packages on the index. The flags must keep it from building any."""
        lock = self._context.scratch / "pylock.toml"
        lock.unlink(missing_ok=True)
        python = ("--python", sys.executable, "--python-version", self._version)
        listing = self._uv.listing_of(requirements)
        uv_commands.require_success(self._uv.run("pip", "compile", *flags, *python, "-o", lock, listing))
        return list(tomllib.loads(lock.read_text(encoding="utf-8")).get("packages", ()))

    def _best_wheel(self, package: _Locked, hashes: Collection[str]) -> _Locked | None:
        ranked = [
            (rank, wheel)
            for wheel in package.get("wheels", ())
            if (rank := self._rank(_file_name(self._url_of(wheel)))) is not None
            and (not hashes or wheel.get("hashes", {}).get("sha256") in (None, *hashes))
        ]
        return min(ranked, key=lambda each: each[0])[1] if ranked else None

    def _rank(self, file_name: str) -> int | None:
        """Says how well a wheel suits this machine, where lower is better, or returns None if it does not."""
        try:
            tags = parse_wheel_filename(file_name)[3]
        except InvalidWheelFilename as error:
            raise AttemptAborted(EndReason.ENVIRONMENT, str(error)) from None
        return min((self._ranks[tag] for tag in tags if tag in self._ranks), default=None)

    def _url_of(self, file: _Locked) -> str:
        return str(file.get("url") or (self._context.scratch / file["path"]).resolve().as_uri())

    def _download(self, file: _Locked, into: Path, pin: str, hashes: Collection[str]) -> Path:
        url = self._url_of(file)
        copy = into / _file_name(url)
        with open(copy, "wb") as output:
            output.writelines(self._blocks_at(url))
        sha256 = self._sha256(copy)
        if file.get("hashes", {}).get("sha256") not in (None, sha256):
            raise AttemptAborted(EndReason.FAULT, f"{copy.name} arrived damaged")
        if hashes and sha256 not in hashes:
            raise uv_commands.namesake_error(pin)
        return copy

    def _blocks_at(self, url: str) -> Iterator[bytes]:
        try:
            with self._access.open(url, {}) as response:
                while block := response.read(_BLOCK_BYTES):
                    self._context.setup_runner.check()
                    yield block
        except (OSError, http.client.HTTPException) as error:
            raise uv_commands.unreachable_error(f"{_file_name(url)}: {error}") from None

    @cached_property
    def _access(self) -> "IndexAccess":
        from harvester.host.index_access import IndexAccess  # Most builds leave all fetching to uv.

        variables = self._context.cache.uv_variables()
        return IndexAccess(uv.index_addresses(variables), variables, _TIMEOUT_S)

    def _sha256(self, file: Path) -> str:
        digest = hashlib.sha256()
        with open(file, "rb") as content:
            while block := content.read(_BLOCK_BYTES):
                self._context.setup_runner.check()
                digest.update(block)
        return digest.hexdigest()

    def _build(self, sdist: _Locked, into: Path, pin: str, hashes: Collection[str]) -> Path:
        """Builds a wheel in a guest's sandbox, into which the source and its build requirements are put."""
        work = self.new_folder()
        archive = self._download(sdist, work, pin, hashes)
        (tools := work / "tools").mkdir()
        for tool in self._locate(source_packages.build_requirements(archive), "--only-binary", ":all:"):
            if wheel := self._best_wheel(tool, ()):
                self._download(wheel, tools, tool["name"], ())
        flags = ("--wheel", "--find-links", tools.name, "--out-dir", "out")
        result = self._uv.run_in_sandbox(self._python, work, "build", archive.name, *flags)
        out = work.resolve() / "out"
        built = [wheel for wheel in work.glob("out/*.whl") if wheel.resolve() == out / wheel.name]
        if result.code or len(built) != 1 or not built[0].is_file():
            raise AttemptAborted(
                EndReason.ENVIRONMENT, f"{archive.name} does not build: {uv.reason(result.output)}"
            )
        return built[0].replace(into / built[0].name)


def _file_name(url: str) -> str:
    return PurePosixPath(urllib.parse.unquote(urllib.parse.urlsplit(url).path)).name
