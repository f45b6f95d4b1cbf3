"""Remembers slow answers from one submission to the next, so that an unchanged environment costs little."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from harvester.client.dependencies import scratch_cache
from harvester.version import __version__
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_Answer = TypeVar("_Answer")


class Memo:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(self, question: object, kind: type[_Answer], work_out: Callable[[], _Answer]) -> _Answer:
        """Returns the answer to a question, whose `repr` must cover all that the answer depends on."""
        file = self.folder / digest_of(repr((__version__, question)).encode())[:16].hex()
        with suppress(OSError, ValueError):
            answer = msgspec.msgpack.decode(file.read_bytes(), type=kind)
            os.utime(file)
            return answer
        answer = work_out()
        with suppress(OSError):
            scratch_cache.prepare(self.folder)
            disk.write_atomically(file, msgspec.msgpack.encode(answer), durable=False)
        return answer


def stamp_of(path: str | Path) -> tuple[int, ...]:
    """Returns numbers that change whenever a file does. There are none if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
