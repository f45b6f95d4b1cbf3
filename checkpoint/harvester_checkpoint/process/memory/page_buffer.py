"""Copies pages out of a process, and holds them one after another."""

import contextlib
import ctypes
import mmap
import os
import sys
from itertools import accumulate

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import PAGE_BYTES, Call
from harvester_checkpoint.process.memory import windows
from harvester_checkpoint.process.memory.windows import WINDOW_BYTES
from harvester_checkpoint.process.tasks.remote import transfer

_MADV_HUGEPAGE = 14


class Unreadable(OSError):
    """A process's memory could not be read."""


class PageBuffer:
    """Has room for one window's pages, besides those that it has been asked to keep."""

    def __init__(self, keeping_bytes: int = 0) -> None:
        memory = mmap.mmap(-1, keeping_bytes + WINDOW_BYTES, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # This only saves time.
            memory.madvise(_MADV_HUGEPAGE)
        self._view = memoryview(memory)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._keeping_bytes = keeping_bytes
        self._kept_bytes = 0

    def keep(self, pages: memoryview) -> bool:
        """Keeps what was read last from being overwritten, and returns whether there was room for that."""
        has_room = self._kept_bytes + len(pages) <= self._keeping_bytes
        if has_room:
            self._kept_bytes += len(pages)
        return has_room

    def read(self, pid: int, window: int, pages: int, *, are_exclusive: bool = False) -> memoryview:
        """Returns these pages of a window, in order.

        `process_vm_readv` is the quicker way, but would give the process its own copy of each page that it
        shares with a fork. It also cannot reach pages that the process itself may not read.
        """
        runs = list(windows.byte_runs(window, pages))
        offsets = accumulate((size for _, size in runs), initial=self._kept_bytes)
        pieces = [(offset, address, size) for offset, (address, size) in zip(offsets, runs, strict=False)]
        in_place = ((self._address + offset, address, size) for offset, address, size in pieces)
        if not (are_exclusive and transfer(Call.PROCESS_VM_READV, pid, in_place)):
            try:
                self._read_slowly(pid, pieces)
            except OSError as error:
                raise Unreadable(f"its memory at {window:#x} cannot be read") from error
        return self._view[self._kept_bytes : self._kept_bytes + pages.bit_count() * PAGE_BYTES]

    def _read_slowly(self, pid: int, pieces: list[tuple[int, int, int]]) -> None:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for offset, address, size in pieces:
                if os.preadv(memory.fileno(), [self._view[offset : offset + size]], address) != size:
                    raise OSError
