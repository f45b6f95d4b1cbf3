"""Remembers slow answers from one submission to the next, so that an unchanged environment costs little."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from harvester.version import __version__
from harvester_checkpoint.store import disk
from harvester_checkpoint.store.blobs import digest_of

_KEPT_S = 30 * 86400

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
            self.folder.mkdir(exist_ok=True)
            self._forget_unused()
            disk.write_atomically(file, msgspec.msgpack.encode(answer), durable=False)
        return answer

    def _forget_unused(self) -> None:
        """Deletes the answers and the downloaded archives that no submission has needed for a month."""
        for path in self.folder.iterdir():
            if path.stat().st_mtime < time.time() - _KEPT_S:
                disk.remove(path)


def stamp_of(path: str | Path) -> tuple[int, ...]:
    """Returns numbers that change whenever a file does. There are none if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
