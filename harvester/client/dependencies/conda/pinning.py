"""Pins each conda package by its SHA-256, and sends with the job those that some machine may not get."""

import hashlib
import os
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from harvester.client.dependencies import pool_sources
from harvester.client.dependencies.conda.channels import Channels
from harvester.client.dependencies.conda.contents import Archive
from harvester.client.dependencies.conda.memo import Memo, stamp_of
from harvester.client.dependencies.conda.solving import Solver
from harvester.client.input_files import InputSelection
from harvester.formatting.text import some_of
from harvester.host.conda import without_credentials
from harvester.host.package_sources import index_digest
from harvester.host.terminal import notice
from harvester.model import CONDA_CHANNELS, CONDA_FORGE, CondaPackage, PackageSources
from harvester_checkpoint.store import disk


class Pinner:
    def __init__(self, memo: Memo, channels: Channels) -> None:
        self._memo = memo
        self._channels = channels
        self._solver = Solver(memo, channels)
        self._machines = pool_sources.of_machines()

    def pin(self, archives: Sequence[Archive], selection: InputSelection) -> list[CondaPackage]:
        archives = self._with_hashes(archives)
        places = {archive.url.rsplit("/", 2)[0] for archive in archives}
        names = {place: self._channels.public_name(place) for place in places}
        fetched = {place for place, name in names.items() if name and self._machines_can_fetch(place, name)}
        packages = []
        travelling = []
        for archive in archives:
            place = archive.url.rsplit("/", 2)[0]
            folder = f"{names[place]}/{archive.subdir}" if place in fetched else ""
            packages.append(CondaPackage(archive.file, archive.sha256, folder))
            if not folder:
                travelling.append(archive)
        for archive, file in zip(travelling, self._files_of(travelling), strict=True):
            selection.attach(CondaPackage(archive.file, archive.sha256).attachment, file)
        if travelling:
            sent = sorted(archive.name for archive in travelling)
            notice(f"sent with the job, since agents may be unable to fetch them: {some_of(sent)}")
        return packages

    def _machines_can_fetch(self, place: str, name: str) -> bool:
        """Every mirror is taken to have the public conda-forge, but no other channel that it may lack."""
        is_public = place == f"{self._channels.public_server}/{name}"
        digest = index_digest(without_credentials(place))

        def can_fetch(machine: PackageSources) -> bool:
            has_public = name == CONDA_FORGE or not machine.conda_mirrors
            has_it = digest in machine.conda_mirrors or (is_public and has_public)
            return has_it and CONDA_CHANNELS not in machine.unreachable

        return all(map(can_fetch, self._machines)) if self._machines else is_public

    def _with_hashes(self, archives: Sequence[Archive]) -> list[Archive]:
        """Adds the SHA-256 that explicit files and old records lack."""
        unhashed = [archive for archive in archives if not archive.sha256]
        if not unhashed:
            return list(archives)
        # A file without a hash may be replaced under its name, except in a public channel.
        is_fixed = [each.md5 or self._channels.public_name(each.url.rsplit("/", 2)[0]) for each in unhashed]
        if all(is_fixed):
            hashes = self._memo.get(unhashed, dict[str, str], lambda: self._find_hashes(unhashed))
        else:
            hashes = self._find_hashes(unhashed)
        return [replace(archive, sha256=archive.sha256 or hashes[archive.url]) for archive in archives]

    def _find_hashes(self, archives: list[Archive]) -> dict[str, str]:
        from harvester.host.conda.archives import Download, download, hash_of, matches

        hashes = {}
        for archive in archives:
            if file := next((each for each in self._copies(archive) if matches(each, "", archive.md5)), None):
                hashes[archive.url] = hash_of(file)
        public = [each for each in archives if self._channels.public_name(each.url.rsplit("/", 2)[0])]
        if unknown := [archive for archive in public if archive.url not in hashes]:
            hashes |= self._solver.listed_hashes(unknown)
        remaining = [archive for archive in archives if archive.url not in hashes]
        folder = self._memo.folder / os.urandom(8).hex()
        try:
            with self._solver.client() as client:
                url_of = self._channels.for_download
                download(
                    (Download(url_of(each.url), folder / each.file, "", each.md5) for each in remaining),
                    client,
                )
            for archive in remaining:
                hashes[archive.url] = hash_of(folder / archive.file)
                kept = self._own_copy(replace(archive, sha256=hashes[archive.url]))
                kept.parent.mkdir(exist_ok=True)
                (folder / archive.file).replace(kept)
        finally:
            disk.remove(folder)
        return hashes

    def _files_of(self, archives: list[Archive]) -> list[Path]:
        """Returns a file for each archive: one that is on this machine already, or else a download."""
        if not archives:
            return []
        copies = [[(str(each), stamp_of(each)) for each in self._copies(archive)] for archive in archives]
        found = self._memo.get((archives, copies), list[str], lambda: list(map(self._intact_copy, archives)))
        if missing := [archive for archive, file in zip(archives, found, strict=True) if not file]:
            self._download(missing)
        files = [Path(file or self._own_copy(archive)) for archive, file in zip(archives, found, strict=True)]
        for file in (file for file in files if file.is_relative_to(self._memo.folder)):
            os.utime(file.parent)  # This marks the download as still in use.
        return files

    def _download(self, archives: list[Archive]) -> None:
        from harvester.host.conda.archives import Download, download

        url_of = self._channels.for_download
        with self._solver.client() as client:
            download(
                (Download(url_of(each.url), self._own_copy(each), each.sha256) for each in archives), client
            )

    def _intact_copy(self, archive: Archive) -> str:
        for file in self._copies(archive):
            with open(file, "rb") as opened:
                if hashlib.file_digest(opened, "sha256").hexdigest() == archive.sha256:
                    return str(file)
        return ""

    def _copies(self, archive: Archive) -> Iterator[Path]:
        """Yields the files on this machine that may be this archive."""
        places = [archive.kept_at, str(self._own_copy(archive))]
        if archive.url.startswith("file:"):
            path = urllib.parse.unquote(urllib.parse.urlsplit(archive.url).path)
            places.append(path.lstrip("/") if os.name == "nt" else path)
        return map(Path, filter(os.path.isfile, places))

    def _own_copy(self, archive: Archive) -> Path:
        return self._memo.folder / archive.sha256 / archive.file
