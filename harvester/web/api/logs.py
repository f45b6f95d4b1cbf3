"""The route that reads a job's stdout and stderr."""

from collections.abc import Iterator
from typing import Annotated

from litestar import MediaType, get
from litestar.params import FromPath, QueryParameter
from litestar.response import Stream

from harvester import model
from harvester.client import items
from harvester.errors import HarvesterError
from harvester.protocol.messages import Output, Progress, ReadOutput, Watch
from harvester.protocol.rpc import RpcClient
from harvester.web.api import CALLS_THE_POOL, JobId, MembersPool, Rank, Task
from harvester.web.api.downloads import download
from harvester_checkpoint.store.blobs import CHUNK_BYTES

_TAIL_BYTES_MAX = 16 << 20


@get("/jobs/{job:str}/logs/{stream:str}", media_type=MediaType.TEXT, **CALLS_THE_POOL)
def read_log(
    pool: MembersPool,
    job: JobId,
    stream: FromPath[model.Stream],
    task: Task = None,
    rank: Rank = 0,
    tail: Annotated[
        int | None, QueryParameter(description="Only the last so many bytes.", ge=1, le=_TAIL_BYTES_MAX)
    ] = None,
) -> Stream:
    """Returns what one task has printed so far. Output from work that was done again is left out."""

    def read() -> Iterator[bytes]:
        with pool.channel() as channel:
            progress = channel.call(Watch(job, task=rank, label=task), Progress)
            if progress.kind != "plain" and task is None:
                raise HarvesterError(f"job {progress.job.id} is made of tasks; choose one with ?task=N")
            yield from _read(channel, progress, stream, tail)

    return download(read(), f"{stream}.txt", MediaType.TEXT)


def _read(channel: RpcClient, progress: Progress, stream: model.Stream, tail: int | None) -> Iterator[bytes]:
    job = progress.job.id
    if progress.item_result and not progress.output:
        pieces = items.read(channel, job, progress.item_result, stream)
        yield from pieces if tail is None else [_last(tail, pieces)]
        return
    lengths = [(part.attempt, part.output_bytes.get(stream, 0)) for part in progress.output]
    start = 0 if tail is None else max(0, sum(length for _, length in lengths) - tail)
    for attempt, length in lengths:
        offset = min(start, length)
        start -= offset
        while offset < length:
            size = min(CHUNK_BYTES, length - offset)
            output = channel.call(ReadOutput(job, progress.task, attempt, stream, offset, size), Output)
            yield output.data
            offset = max(offset + size, output.kept_from)


def _last(length: int, pieces: Iterator[bytes]) -> bytes:
    kept = b""
    for piece in pieces:
        kept = (kept + piece)[-length:]
    return kept


HANDLERS = (read_log,)
