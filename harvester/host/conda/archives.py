"""Downloads conda's archives with py-rattler, and checks their hashes. Importing this takes 0.1 s."""

import asyncio
import hashlib
import os
import re
import shutil
import urllib.parse
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rattler import Client
from rattler.package_streaming import download_to_path

from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester.host.conda import without_credentials

_AT_ONCE = 8
_REASON_LENGTH_MAX = 600


class Download(NamedTuple):
    url: str
    destination: Path
    sha256: str = ""
    md5: str = ""


class NoSuchArchive(HarvesterError):
    """The source answers, but lacks the archive or has another under its name."""


def download(downloads: Iterable[Download], client: Client) -> None:
    """Fetches those of the archives that are not at their destinations already."""

    async def fetch_all() -> None:
        slots = asyncio.Semaphore(_AT_ONCE)

        async def fetch(wanted: Download) -> None:
            async with slots:
                await _fetch(wanted, client)

        # Each download ends before an error is raised, so that none leaves a partial file.
        for outcome in await asyncio.gather(*map(fetch, downloads), return_exceptions=True):
            if outcome:
                raise outcome

    asyncio.run(fetch_all())


async def _fetch(wanted: Download, client: Client) -> None:
    if wanted.destination.exists() and matches(wanted.destination, wanted.sha256, wanted.md5):
        return
    name = wanted.destination.name
    wanted.destination.parent.mkdir(parents=True, exist_ok=True)
    partial = wanted.destination.with_name(f"{os.urandom(8).hex()}.part")
    try:
        try:
            if wanted.url.startswith("file:"):
                shutil.copyfile(path_of(wanted.url), partial)
            else:
                await download_to_path(client, wanted.url, partial)
        except Exception as error:  # py-rattler's errors have no common base.
            is_absent = isinstance(error, FileNotFoundError) or re.search(r"\b(404|410) [A-Z]", str(error))
            kind = NoSuchArchive if is_absent else HarvesterError
            raise kind(f"{name} cannot be fetched: {reason(error)}") from None
        if not matches(partial, wanted.sha256, wanted.md5):
            place = without_credentials(wanted.url.rpartition("/")[0])
            raise NoSuchArchive(f"{name} at {place} is not the package that was pinned, by its hash")
        partial.replace(wanted.destination)
    finally:
        partial.unlink(missing_ok=True)


def hash_of(file: Path, algorithm: str = "sha256") -> str:
    with open(file, "rb") as opened:
        return hashlib.file_digest(opened, algorithm).hexdigest()


def matches(file: Path, sha256: str, md5: str) -> bool:
    """Compares a file with the best of the hashes that are known of it, if any is."""
    if sha256:
        return hash_of(file) == sha256
    return not md5 or hash_of(file, "md5") == md5


def path_of(url: str) -> Path:
    return Path(urllib.request.url2pathname(urllib.parse.urlsplit(url).path))


def reason(error: Exception) -> str:
    """Returns py-rattler's complaint on one line, without the drawing of its tree."""
    words = re.sub("[─-╿]", " ", without_credentials(str(error))).split()
    return clip(" ".join(words), _REASON_LENGTH_MAX)
