"""Decides for each package how the job gets exactly that package, and never a namesake from another index.

| the submitter's default index | the package |
|---|---|
| has the same file | is pinned by its hashes there, and travels too if a machine lacks that index |
| has other files under its name and version, or none | travels as a wheel |
| does not answer | travels as a wheel, and is pinned by the digest of its files for other platforms |

An agent checks every pin, and fails the job if its own index has something else.
"""

import os
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from harvester.client.dependencies import editables, project_folders, scratch_cache
from harvester.client.dependencies.default_index import Answer, DefaultIndex, Match
from harvester.client.dependencies.local_uv import LocalUv, UvError
from harvester.client.dependencies.remembered import Evidence, PinnedPackages
from harvester.client.dependencies.wheel_store import StoredWheel, WheelStore
from harvester.errors import HarvesterError
from harvester.formatting.text import some_of
from harvester.host.packages import INSTALLATION_TOOLS, Package
from harvester.model import AttachedWheel, Environment, PackageSources

_UNANSWERED_LASTS_S = 3600.0
_NEVER_RUN = re.compile(r"(^|/)tests/|\.(h|hpp|cuh|pyi|pxd)$")
"""Large packages have thousands of these files. They are not watched for edits, to keep submitting quick."""


class Download(NamedTuple):
    """A package that is not installed here, and has to be fetched so that it can travel."""

    name: str
    requirement: str
    """This line has uv install it. It may hold a password."""
    is_immutable: bool
    """The line always gives the same package, since it has a hash or a commit."""
    pin: str | None = None
    """The package has been pinned like this already, and its wheel is only for machines without an index."""


class Pinning:
    """Collects the packages of one job."""

    def __init__(
        self,
        scratch: Path,
        local_uv: LocalUv,
        evidence: Evidence,
        machines: Sequence[PackageSources],
        *,
        may_ask: bool = True,
        is_lent: bool = False,
    ) -> None:
        """Takes the `machines` that will have to build the environment.

        With `is_lent`, there are none because the agents have these very packages themselves.
        """
        self.scratch = scratch
        self.uv = local_uv
        self.evidence = evidence
        self.index = DefaultIndex(scratch, may_ask=may_ask)
        self.sends_everything = not self.index.is_shared_by(machines)
        self.versions: dict[str, str] = {}
        """These are the versions of the packages that the job gets on this platform, by name."""
        self._is_lent = is_lent
        self._store = WheelStore(scratch)
        self._pins: dict[str, tuple[str, ...]] = {}
        self._contents: dict[str, str] = {}
        self._wheels: dict[str, AttachedWheel] = {}
        self._by_name_alone: list[str] = []
        self._result = PinnedPackages()

    @property
    def python(self) -> str:
        return self.uv.python

    def tell(self, notice: str) -> None:
        self._result.notices.append(notice)

    def pin(self, pin: str, hashes: Iterable[str] = (), *, applies_here: bool = True) -> None:
        self._pins[pin] = tuple(sorted(set(hashes)))
        if applies_here:
            name, version = re.split("==| ; ", pin)[:2]
            self.versions[name] = version

    def remove(self, name: str) -> None:
        """Takes a package out again, since the job is to get another version of it."""
        self.versions.pop(name, None)
        self._contents.pop(name, None)
        for pin in [pin for pin in self._pins if pin.partition("==")[0] == name]:
            del self._pins[pin]
            if wheel := self._wheels.pop(pin, None):
                del self._result.attachments[wheel.attachment]

    def add_installed(self, packages: Collection[Package], markers: Mapping[str, str] | None = None) -> None:
        """Gives the job the very packages that the submitter has installed.

        `markers` names the platforms that need a package, for those that not all do.
        """
        pins = {each.name: with_marker(each.pin, (markers or {}).get(each.name)) for each in packages}
        for package in packages:
            self._watch(package)
            if package.is_editable:
                self._add_editable(package)
            elif package.is_from_wheel:
                self._contents[package.name] = package.content_digest()
        copied = [package for package in packages if not package.is_editable]
        downloads = []
        for package, answer in zip(copied, self.index.map(self._look_up, copied), strict=True):
            pin = pins[package.name]
            self.pin(pin, answer.hashes)
            if answer.match is Match.UNKNOWN:
                self.evidence.expire_after(_UNANSWERED_LASTS_S)
            if package.is_from_wheel or (package.has_record and answer.match is Match.ABSENT):
                self._send_if_needed(package, pin, answer.match)
                continue
            self._by_name_alone.append(package.name)
            if answer.match is Match.SAME and self.sends_everything:
                requirement = with_hashes(package.pin, answer.hashes)
                downloads.append(Download(package.name, requirement, is_immutable=True, pin=pin))
        self.fetch(downloads, self.uv)

    def fetch(self, downloads: Collection[Download], local_uv: LocalUv) -> None:
        """Gets packages that are not installed, and has them travel as wheels."""
        self._fetch([each for each in downloads if not each.pin], local_uv)
        try:
            self._fetch([each for each in downloads if each.pin], local_uv)
        except UvError as error:
            if self.sends_everything or not error.is_the_networks:
                raise
            # These are pinned by their hashes, and every machine has an index to try.
            self.evidence.expire_after(_UNANSWERED_LASTS_S)

    def fetch_editable(self, folders: Collection[Path], local_uv: LocalUv) -> None:
        """Installs the projects in these folders as editable, so that each travels with its code as it is."""
        if folders:
            prefix = Path(tempfile.mkdtemp(dir=scratch_cache.prepare(self.scratch / "fetched")))
            self.add_installed(project_folders.install(folders, prefix, local_uv, self.evidence))
            self._result.has_built_projects = True

    def result(self) -> PinnedPackages:
        self._report()
        everywhere = {pin.partition("==")[0] for pin in self._pins if " ; " not in pin}
        pins = [pin for pin in self._pins if " ; " not in pin or pin.partition("==")[0] not in everywhere]
        fields = {
            "python": self.python,
            "pins": sorted(pins),
            "hashes": {pin: self._pins[pin] for pin in pins if self._pins[pin]},
            "contents": self._contents,
            "wheels": msgspec.to_builtins(self._wheels),
        }
        try:
            self._result.environment = msgspec.convert(fields, Environment)
        except ValueError as error:
            raise HarvesterError(f"the job's packages cannot be pinned: {error}") from None
        return self._result

    def _fetch(self, downloads: Collection[Download], local_uv: LocalUv) -> None:
        origins = {each: (each.requirement, self.python) if each.is_immutable else None for each in downloads}
        wheels = {each: self._store.find(origin) if origin else None for each, origin in origins.items()}
        if missing := [each for each in downloads if not wheels[each]]:
            with tempfile.TemporaryDirectory(dir=scratch_cache.prepare(self.scratch / "fetched")) as prefix:
                fetched = local_uv.install((each.requirement for each in missing), Path(prefix))
                wheels |= {each: self._store.add(fetched[each.name], origins[each]) for each in missing}
        for download, wheel in wheels.items():
            assert wheel is not None
            self._attach(download.pin or wheel.pin, wheel, is_required=download.pin is None)

    def _look_up(self, package: Package) -> Answer:
        if not package.is_from_wheel:
            return self.index.release(package, self.python)
        if package.is_local:
            return Answer(Match.ABSENT)
        return self.index.compare(package, self._contents[package.name], self.python)

    def _send_if_needed(self, package: Package, pin: str, match: Match) -> None:
        is_required = match in (Match.ABSENT, Match.DIFFERENT)
        if is_required or self.sends_everything or (match is Match.UNKNOWN and not self._is_lent):
            self._attach(pin, self._store.add(package), is_required=is_required)

    def _attach(self, pin: str, wheel: StoredWheel, *, is_required: bool) -> None:
        if is_required:
            self.pin(pin, [wheel.sha256])
        self._wheels[pin] = attached = AttachedWheel(wheel.file.name, wheel.sha256, is_required)
        self._result.attachments[attached.attachment] = str(wheel.file)
        self.evidence.watch([wheel.file])

    def _add_editable(self, package: Package) -> None:
        if located := editables.locate(package, self.scratch):
            self._result.editables.append(located)
            self.evidence.watch(Path(source) for source in located.files.values() if os.path.isfile(source))
            self.versions[package.name] = package.version
        else:
            self.tell(
                f"the job will lack {package.name}, since the files of that editable package cannot be "
                "found; install it without -e"
            )

    def _watch(self, package: Package) -> None:
        contents = (file.path for file in package.files() if not _NEVER_RUN.search(file.path))
        metadata = "RECORD" if package.has_record else "PKG-INFO"
        self.evidence.watch_in(package.site, (f"{package.info.name}/{metadata}", *contents))

    def _report(self) -> None:
        names = {pin.partition("==")[0]: wheel.is_required for pin, wheel in sorted(self._wheels.items())}
        # Debian patches the setuptools of each virtual environment, which its user can do nothing about.
        if required := [name for name in names if names[name] and name not in INSTALLATION_TOOLS]:
            self.tell(f"sent with the job, since the package index does not have them: {some_of(required)}")
        if spare := [name for name, is_required in names.items() if not is_required]:
            self.tell(f"sent with the job, since some machines may be unable to fetch them: {some_of(spare)}")
        if self._by_name_alone:
            self.tell(
                f"{some_of(sorted(self._by_name_alone))} came from conda or the system, so the job gets "
                "the package index's build of that name and version; to send your own, install it with pip"
            )


def with_marker(pin: str, marker: str | None) -> str:
    return f"{pin} ; {marker}" if marker else pin


def with_hashes(requirement: str, hashes: Iterable[str]) -> str:
    return " ".join([requirement, *(f"--hash=sha256:{each}" for each in hashes)])
