"""Remembers how a job's Python packages were pinned, for as long as nothing that decided it has changed.

Pinning reads every package's metadata, and may run uv and ask the index. A submission that finds its answer
here only looks at the sizes and dates of files, and imports none of the code for the rest.
"""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from harvester.client.dependencies import scratch_cache
from harvester.client.dependencies.local import EditablePackage
from harvester.model import Environment
from harvester.version import __version__
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_LASTS_S_MAX = 24 * 3600.0
_SETTINGS = ("UV_", "PIP_", "SSL_", "XDG_CONFIG_", "PYTHONUSERBASE", "NETRC", "HOME")

_Stamp = tuple[int, int]
"""This is the date and the size of a file."""
_MISSING = (0, -1)


class PinnedPackages(Struct):
    """All that a submission needs in order to give a job its Python packages."""

    environment: Environment | None = None
    attachments: dict[str, str] = {}
    """These are the paths of the wheels that travel, by the names of their attachments."""
    editables: list[EditablePackage] = []
    has_built_projects: bool = False
    """Building a project may have added files to the job's folder, such as compiled modules."""
    notices: list[str] = []


class Evidence(Struct):
    """Lists what an answer rests on, besides the question and the settings of uv and pip."""

    files: dict[str, list[str]] = {}
    """These are the paths of files and folders, by the folder that they start from. They need not exist."""
    variables: list[str] = []
    lasts_s: float = _LASTS_S_MAX

    def watch(self, paths: Iterable[Path]) -> None:
        for path in map(Path.absolute, paths):
            self.watch_in(path.parent, [path.name])

    def watch_in(self, folder: Path, paths: Iterable[str]) -> None:
        self.files.setdefault(str(folder), []).extend(paths)

    def expire_after(self, duration_s: float) -> None:
        self.lasts_s = min(self.lasts_s, duration_s)


class _Record(Struct):
    answer: PinnedPackages
    evidence: Evidence
    state: bytes
    """This is the digest of what the evidence looked like."""
    made_at: float


def recall(scratch: Path, question: object, work_out: Callable[[Evidence], PinnedPackages]) -> PinnedPackages:
    """Returns the answer to a question, whose `repr` names it, and calls `work_out` if there is none."""
    settings = sorted(each for each in os.environ.items() if each[0].startswith(_SETTINGS))
    file = scratch / "pinned" / digest_of(ascii((__version__, question, settings)).encode())[:16].hex()
    with suppress(OSError, ValueError):
        record = msgspec.msgpack.decode(file.read_bytes(), type=_Record)
        is_recent = 0 <= time.time() - record.made_at < record.evidence.lasts_s
        if is_recent and _state_of(record.evidence, _stamps_of(record.evidence)) == record.state:
            return record.answer

    began_ns = time.time_ns()
    evidence = Evidence()
    answer = work_out(evidence)
    if evidence.lasts_s:
        stamps = _stamps_of(evidence)
        # What changed while the answer was worked out may have been read before it did.
        dates = (
            stamp[0] for folder, each in stamps.items() if not _is_ours(folder, scratch) for stamp in each
        )
        now_ns = time.time_ns()
        if not any(began_ns <= date <= now_ns for date in dates):
            _store(file, _Record(answer, evidence, _state_of(evidence, stamps), time.time()))
    return answer


def _is_ours(folder: str, scratch: Path) -> bool:
    return Path(folder).is_relative_to(scratch.absolute())


def _store(file: Path, record: _Record) -> None:
    with suppress(OSError, ValueError):  # A path may hold bytes that are not text.
        scratch_cache.prepare(file.parent)
        disk.write_atomically(file, msgspec.msgpack.encode(record), durable=False)


def _state_of(evidence: Evidence, stamps: dict[str, list[_Stamp]]) -> bytes:
    values = ascii([os.environ.get(name) for name in evidence.variables])
    return digest_of(msgspec.msgpack.encode((list(stamps.values()), values)))


def _stamps_of(evidence: Evidence) -> dict[str, list[_Stamp]]:
    return {folder: _stamps_in(folder, paths) for folder, paths in evidence.files.items()}


def _stamps_in(folder: str, paths: list[str]) -> list[_Stamp]:
    """Looks at each file. A large environment has thousands, and an open folder shortens the way to each."""
    descriptor = None
    with suppress(OSError):
        if os.stat in os.supports_dir_fd:
            descriptor = os.open(folder, os.O_RDONLY)
    if descriptor is None:
        paths = [os.path.join(folder, path) for path in paths]
    stamps = []
    for path in paths:
        try:
            status = os.stat(path, dir_fd=descriptor)
            stamps.append((status.st_mtime_ns, status.st_size))
        except OSError:
            stamps.append(_MISSING)
    if descriptor is not None:
        os.close(descriptor)
    return stamps
