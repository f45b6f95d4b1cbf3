"""Reads a package index (PEP 503), and looks into its wheels without downloading them where it can."""

import gzip
import hashlib
import html
import http.client
import io
import os
import re
import shutil
import tempfile
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from packaging.tags import Tag
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from harvester.host import uv
from harvester.host.index_access import IndexAccess

_TIMEOUT_S = 5
_BLOCK_BYTES = 256 << 10
_LINK = re.compile(r"""<a\s[^>]*?href\s*=\s*["']?([^"'\s>]+)""", re.IGNORECASE)

ERRORS = (OSError, ValueError, EOFError, KeyError, http.client.HTTPException, zipfile.BadZipFile)
"""This module raises these errors when an index is out of reach, or serves something broken."""


class IndexFile(NamedTuple):
    url: str
    sha256: str | None

    @property
    def name(self) -> str:
        return urllib.parse.unquote(urllib.parse.urlsplit(self.url).path.rpartition("/")[2])

    @property
    def origin(self) -> tuple[str, str]:
        """Returns the scheme and the host of its address."""
        return urllib.parse.urlsplit(self.url)[:2]

    @property
    def path(self) -> Path | None:
        """Returns where the file is, if it is on this machine."""
        parts = urllib.parse.urlsplit(self.url)
        return Path(urllib.request.url2pathname(parts.path)) if parts.scheme == "file" else None

    @property
    def tags(self) -> frozenset[Tag]:
        """Returns the platforms that a wheel is for. A source package has none."""
        return parse_wheel_filename(self.name)[3] if self.name.endswith(".whl") else frozenset()

    def serves_python(self, version: str) -> bool:
        """Returns whether this minor version of Python could install the file on some platform."""
        abis = ("none", "abi3", "cp" + version.replace(".", ""))
        return not self.tags or any(tag.abi in abis for tag in self.tags)


class Index:
    """A client for one package index. Several threads may use it at once."""

    def __init__(self, address: str, variables: Mapping[str, str]) -> None:
        """Takes the index's address, and the variables that uv is run with."""
        self._access = IndexAccess([address, *uv.index_addresses(variables)], variables, _TIMEOUT_S)
        is_url = re.match("(https?|file):", address)
        self._parts = urllib.parse.urlsplit(address if is_url else Path(address).resolve().as_uri())
        host = self._parts.netloc.rpartition("@")[2]
        self._url = self._parts._replace(netloc=host).geturl().rstrip("/")
        self._is_out_of_reach = False

    def files_of(self, name: str, version: str) -> list[IndexFile]:
        """Lists the files of one release, which are none if the index lacks it."""
        if self._is_out_of_reach:
            raise ConnectionError("the index did not answer an earlier request")
        page = f"{self._url}/{name}/" + ("index.html" if self._parts.scheme == "file" else "")
        try:
            with self._access.open(page, {"Accept": "text/html", "Accept-Encoding": "gzip"}) as response:
                body = response.read()
                if response.headers.get("Content-Encoding") == "gzip":
                    body = gzip.decompress(body)
                page = response.url
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.NOT_FOUND:
                return []
            raise
        except OSError as error:
            if isinstance(getattr(error, "reason", None), FileNotFoundError):
                return []
            self._is_out_of_reach = True
            raise
        wanted = Version(version)
        major = str(wanted.major)
        files = []
        for link in _LINK.findall(body.decode(errors="replace")):
            url, _, fragment = html.unescape(link).partition("#")
            sha256 = fragment.removeprefix("sha256=").lower() if fragment.startswith("sha256=") else None
            if major in url and _version_in(IndexFile(url, sha256).name) == wanted:
                files.append(IndexFile(urllib.parse.urljoin(page, url), sha256))
        return files

    def sha256_of(self, file: IndexFile) -> str:
        """Returns the hash that the index states, or else downloads the file to compute it."""
        if file.sha256:
            return file.sha256
        digest = hashlib.sha256()
        with self._access.open(file.url, {}) as response:
            while block := response.read(_BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    @contextmanager
    def open_wheel(self, file: IndexFile) -> Iterator[zipfile.ZipFile]:
        with self._open_seekable(file) as stream, zipfile.ZipFile(stream) as wheel:
            yield wheel

    def read_range(self, url: str, start: int, length: int) -> bytes:
        with self._access.open(url, {"Range": f"bytes={start}-{start + length - 1}"}) as response:
            if response.status != http.HTTPStatus.PARTIAL_CONTENT:
                raise OSError("the index no longer serves parts of files")
            return bytes(response.read())

    def _open_seekable(self, file: IndexFile) -> IO[bytes]:
        if file.path:
            return open(file.path, "rb")
        url = file.url
        with self._access.open(url, {"Range": f"bytes=0-{_BLOCK_BYTES - 1}"}) as response:
            if response.status == http.HTTPStatus.PARTIAL_CONTENT:
                size = int(response.headers.get("Content-Range", "").rpartition("/")[2])
                if size > _BLOCK_BYTES:
                    return io.BufferedReader(_RemoteFile(self, url, size))
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(response, copy)
            return copy


class _RemoteFile(io.RawIOBase):
    """A file on an index that is read by range requests. A wheel's list of files is near its end."""

    def __init__(self, index: Index, url: str, size: int) -> None:
        self._index = index
        self._url = url
        self._size = size
        self._position = 0
        self._tail_start = size - _BLOCK_BYTES
        self._tail = index.read_range(url, self._tail_start, _BLOCK_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (
            offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        )
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._tail_start:
            start = self._position - self._tail_start
            data = self._tail[start : start + len(buffer)]
        else:
            length = min(len(buffer), self._tail_start - self._position)
            data = self._index.read_range(self._url, self._position, length)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _version_in(file_name: str) -> Version | None:
    try:
        if file_name.endswith(".whl"):
            return Version(file_name.split("-")[1])
        return parse_sdist_filename(file_name)[1]
    except (ValueError, IndexError):
        return None
