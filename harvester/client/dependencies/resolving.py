"""Turns a declaration into exact files, for any platform. What agents cannot get travels as wheels."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from harvester.client.dependencies import declared, lock_files, project_folders
from harvester.client.dependencies.declared import Declaration
from harvester.client.dependencies.default_index import Match
from harvester.client.dependencies.local_uv import UvError
from harvester.client.dependencies.lock_files import Release
from harvester.client.dependencies.locking import PLACEHOLDERS, Locker, Placeholder
from harvester.client.dependencies.pinning import Download, Pinning, with_hashes
from harvester.client.dependencies.project_indexes import ProjectIndexes
from harvester.errors import HarvesterError
from harvester.host.packages import Package

_MINOR_VERSIONS = range(11, 20)
_DIRECT = frozenset({"directory", "vcs", "archive"})
_EXACT_VERSION = r"(\[[^]]*\])? *\(?===? *[\w.!+-]+(?![\w.!+*-])"

_Entry = dict[str, Any]


def python_for(declaration: Declaration, own: str, root: Path) -> str:
    """Chooses the project's `.python-version`, or else the submitter's, or else the oldest allowed."""
    try:
        allowed = SpecifierSet(declaration.requires_python)
    except InvalidSpecifier:
        raise HarvesterError(f"{declaration.file.name}: requires-python is not like >=3.11") from None
    marked = root / ".python-version"
    named = ".".join(declared.text_of(marked).strip().split(".")[:2]) if marked.exists() else ""
    known = [f"3.{minor}" for minor in range(8, _MINOR_VERSIONS.stop)]
    for version in (named, own, *(f"3.{minor}" for minor in _MINOR_VERSIONS), *reversed(known)):
        if version in known and any(f"{version}.{patch}" in allowed for patch in range(30)):
            return version
    raise HarvesterError(f"{declaration.file.name}: no Python meets requires-python {allowed}")


class Resolution:
    """Resolves one declaration, and adds its packages to those of a job."""

    def __init__(
        self, declaration: Declaration, root: Path, pinning: Pinning, installed: Mapping[str, Package]
    ) -> None:
        """Takes the `installed` packages, which the job gets wherever the declaration allows them."""
        self._declaration = declaration
        self._root = root
        self._pinning = pinning
        self._installed = installed
        try:
            self._indexes = ProjectIndexes(declaration, root)
            self._allowed = declared.locked_hashes(declaration, root)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise HarvesterError(
                f"the project's list of indexes is malformed ({type(error).__name__})"
            ) from None
        self._uv = pinning.uv._replace(
            subject=declaration.subject or f"the packages in {declaration.file.name}",
            folder=root,
            variables=self._indexes.ahead_of(pinning.uv.variables),
        )
        texts = declared.texts_of(declaration, root)
        self._written = "\n".join([*texts.values(), *declaration.constraints])
        pinning.evidence.watch(texts)
        pinning.evidence.variables += re.findall(r"\$\{?(\w+)", self._written)

    def add(self, *, is_in_use: bool = False, provided: Mapping[str, Placeholder] | None = None) -> None:
        """Adds the packages, but not those that are `provided` to the job in some other way.

        With `is_in_use`, the installed packages are an environment that was made for this job. If they meet
        the declaration, it may be that nothing is added, and the caller is to add all of them.
        """
        with (
            tempfile.TemporaryDirectory(prefix="harvester-") as scratch,
            project_folders.leaving_no_metadata_in([self._root]),
        ):
            locker = Locker(self._declaration, self._uv, self._installed, Path(scratch))
            kept = [each for each in self._installed.values() if is_in_use or each.is_local]
            placeholders = self._placeholders_for(kept) | dict(provided or {})
            try:
                lock = locker.lock(placeholders)
            except UvError:
                if is_in_use and not self._declaration.is_locked and locker.is_met_already():
                    return
                raise
            entries = self._entries_of(lock)
            # The resolver passes over an installed version that the index lacks.
            passed_over = [
                package
                for entry in entries
                if (package := self._installed.get(entry["name"]))
                and package.version != entry.get("version")
                and package.name not in placeholders
            ]
            if not self._declaration.is_locked and (more := self._placeholders_for(passed_over)):
                entries = self._entries_of(locker.lock(placeholders | more))
            self._add_entries(entries, lock, provided or {})

    def _placeholders_for(self, packages: list[Package]) -> dict[str, Placeholder]:
        return {
            package.name: Placeholder.of(package, self._installed)
            for package in packages
            if package.is_from_wheel or package.is_local
        }

    def _entries_of(self, lock: Path) -> list[_Entry]:
        try:
            return lock_files.selected_entries(declared.read(lock), self._declaration.extras)
        except (KeyError, TypeError, AttributeError) as error:
            raise HarvesterError(f"{lock.name} is malformed: {error!r}") from None

    def _add_entries(self, entries: list[_Entry], lock: Path, provided: Mapping[str, Placeholder]) -> None:
        python = self._pinning.python
        installed = {}
        releases = []
        direct = []
        for entry in entries:
            name = entry["name"]
            applies_here = lock_files.applies_here(entry["marker"], python)
            if name in provided:
                is_the_same = entry.get("version") == provided[name].version and not entry.keys() & _DIRECT
                if is_the_same or _is_placeholder(entry) or not applies_here:
                    continue
                self._pinning.remove(name)
            if _is_placeholder(entry) or (applies_here and self._is_installed(entry)):
                if applies_here:
                    installed[name] = entry["marker"]
            elif entry.keys() & _DIRECT:
                direct += [entry] if applies_here else []
            elif applies_here:
                releases.append(lock_files.release_of(entry, lock, python, self._allowed.get(name)))
            else:
                release = lock_files.release_of(entry, lock, python, self._allowed.get(name))
                self._pinning.pin(release.pin, release.hashes, applies_here=False)
        self._pinning.add_installed([self._installed[name] for name in installed], installed)
        downloads = self._add_releases(releases)
        downloads += (self._download_of(entry, lock.parent) for entry in direct if "directory" not in entry)
        self._pinning.fetch(downloads, self._uv)
        folders = [
            (lock.parent / each["directory"]["path"]).resolve() for each in direct if "directory" in each
        ]
        if self._declaration.adds_project and self._root.resolve() not in folders:
            folders.append(self._root.resolve())
        self._pinning.fetch_editable(folders, self._uv)

    def _is_installed(self, entry: _Entry) -> bool:
        """Tells whether the job is to get the installed package for an entry, as a local run would."""
        package = self._installed.get(entry["name"])
        if package is None or not (package.is_from_wheel or package.is_local):
            return False
        if entry.keys() & _DIRECT:
            return package.is_local
        return package.version == entry.get("version")

    def _add_releases(self, releases: list[Release]) -> list[Download]:
        """Pins the releases that agents may be able to get, and returns those that must be sent."""
        pinning = self._pinning
        matches = pinning.index.map(
            lambda each: pinning.index.look_for(each.name, each.version, each.file), releases
        )
        downloads = []
        for release, match in zip(releases, matches, strict=True):
            self._note_evidence(release)
            if match is Match.SAME:
                requirement = with_hashes(f"{release.name}=={release.version}", release.hashes)
            else:
                url = self._indexes.with_login(release.file.url)
                requirement = with_hashes(f"{release.name} @ {url}", [str(release.file.sha256)])
            download = Download(release.name, requirement, is_immutable=True)
            if match is Match.ABSENT:
                downloads.append(download)
                continue
            pinning.pin(release.pin, release.hashes)
            if match is Match.UNKNOWN or pinning.sends_everything:
                downloads.append(download._replace(pin=release.pin))
        return downloads

    def _note_evidence(self, release: Release) -> None:
        if path := release.file.path:
            self._pinning.evidence.watch([path, path.parent])
        is_asked_for = declared.mentions(self._written, release.name) and not self._declaration.is_settled
        if is_asked_for and not declared.mentions(self._written, release.name, _EXACT_VERSION):
            self._pinning.evidence.expire_after(0)  # The next job is to get the newest version.

    def _download_of(self, entry: _Entry, base: Path) -> Download:
        """Spells out the repository or the URL that the declaration takes a package from."""
        name = entry["name"]
        source = entry.get("vcs") or entry["archive"]
        inner = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
        if "vcs" in entry:
            url = self._indexes.with_login(source["url"])
            requirement = f"{name} @ {source['type']}+{url}@{source['commit-id']}{inner}"
            if not (self._declaration.is_settled or source["commit-id"] in self._written):
                self._pinning.evidence.expire_after(0)
            return Download(name, requirement, is_immutable=True)
        file = lock_files.file_of(source, base)
        if file.path:
            self._pinning.evidence.watch([file.path])
        elif not self._declaration.is_settled:
            self._pinning.evidence.expire_after(0)
        requirement = f"{name} @ {self._indexes.with_login(file.url)}{inner}"
        return Download(name, with_hashes(requirement, filter(None, [file.sha256])), bool(file.sha256))


def _is_placeholder(entry: _Entry) -> bool:
    archive = entry.get("archive", {})
    return Path(archive.get("path") or archive.get("url") or "").parent.name == PLACEHOLDERS
