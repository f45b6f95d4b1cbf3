"""Lets a home guess how much of a job's data a machine holds, from a few numbers in that machine's report."""

import heapq
import zlib
from collections.abc import Mapping

from harvester.model import SAMPLED_CHUNKS_MAX, DataSample

_WORTH_SAMPLING_BYTES = 4 << 20


def sample(chunks: Mapping[bytes, int]) -> DataSample | None:
    """Picks a few of these chunks, which are given with their lengths. Little data gets no sample.

    A chunk's chance grows with its length, and its digest serves as the dice. So jobs that have most of their
    bytes in common, such as one dataset with different scripts, get the same sample.
    """
    size_bytes = sum(chunks.values())
    if size_bytes < _WORTH_SAMPLING_BYTES:
        return None
    picked = heapq.nsmallest(
        SAMPLED_CHUNKS_MAX, chunks, key=lambda digest: int.from_bytes(digest[:8]) / chunks[digest]
    )
    return DataSample(size_bytes, tuple(picked))


def for_chunk(user_key: str, digest: bytes) -> int:
    """Returns the number by which a machine says that it holds this chunk for this user."""
    return zlib.crc32(user_key.encode() + digest)


def for_checkpoint(job: str, task: int) -> int:
    """Returns the number by which a machine says that it holds a checkpoint of this task."""
    return zlib.crc32(f"{job}.{task}".encode())
