"""The routes that list and read a job's files, whether it is running or has ended."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Annotated

from litestar import get
from litestar.params import QueryParameter
from litestar.response import Stream
from msgspec import Struct

from harvester.client.job_files import FileInfo, FileKind, Source, open_job_files
from harvester.web.api import CALLS_THE_POOL, JobId, MembersPool, Rank, Task
from harvester.web.api.downloads import BYTES, download

_Path = Annotated[str, QueryParameter(description="A path inside the job's folder.", max_length=4096)]


class FolderEntry(Struct, frozen=True):
    name: str
    kind: FileKind
    size: int
    modified_at: float | None


class FolderListing(Struct, frozen=True):
    source: Source
    description: str
    entries: list[FolderEntry]


@get("/jobs/{job:str}/files", **CALLS_THE_POOL)
def list_files(
    pool: MembersPool, job: JobId, path: _Path = "", task: Task = None, rank: Rank = 0
) -> FolderListing:
    """Lists a folder of the job's: on its machine while it runs, and otherwise as it was last stored."""
    with pool.channel() as channel, open_job_files(channel, job, task=task, rank=rank) as files:
        return FolderListing(files.source, files.description, list(map(_entry, files.list(path))))


@get("/jobs/{job:str}/file", media_type=BYTES, **CALLS_THE_POOL)
def read_file(pool: MembersPool, job: JobId, path: _Path, task: Task = None, rank: Rank = 0) -> Stream:
    """Downloads one of the job's files. If the job leaves its machine meanwhile, the connection is cut."""

    def read() -> Iterator[bytes]:
        with pool.channel() as channel, open_job_files(channel, job, task=task, rank=rank) as files:
            yield from files.read(path)

    return download(read(), PurePosixPath(path).name)


def _entry(info: FileInfo) -> FolderEntry:
    return FolderEntry(
        info.raw_name.decode(errors="backslashreplace"), info.kind, info.size, info.modified_at
    )


HANDLERS = (list_files, read_file)
