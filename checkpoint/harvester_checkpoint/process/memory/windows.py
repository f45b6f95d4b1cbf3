"""Divides an address space into windows of equal size. A set of a window's pages is an integer's bits."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import PAGE_BYTES

WINDOW_PAGES = 4096
WINDOW_BYTES = WINDOW_PAGES * PAGE_BYTES

_ENTRY_BYTES = 8
# These are the flags in the top byte of an entry of /proc/PID/pagemap.
_PRESENT = 0x80
_SWAPPED = 0x40
_FILES_PAGE = 0x20
_GUARD = 0x04
_WRITE_PROTECTED = 0x02
_EXCLUSIVE = 0x01


def _digits(has: Iterable[object]) -> bytes:
    return bytes(ord("1" if each else "0") for each in has)


_BYTES = range(256)
_IS_PRIVATE = _digits(
    flags & (_PRESENT | _SWAPPED) and not flags & (_FILES_PAGE | _GUARD) for flags in _BYTES
)
_IS_GUARD = _digits(flags & _GUARD for flags in _BYTES)
_IS_WRITE_PROTECTED = _digits(flags & _WRITE_PROTECTED for flags in _BYTES)
_IS_EXCLUSIVE = _digits(flags & _EXCLUSIVE for flags in _BYTES)


class PageStates(NamedTuple):
    private: int
    """These pages are the process's own memory, and not a file's."""
    guards: int
    write_protected: int
    exclusive: int


def spans(start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Cuts a range at the windows' edges, and yields each window's address with the piece inside it."""
    for window in range(start - start % WINDOW_BYTES, end, WINDOW_BYTES):
        yield window, max(start, window), min(end, window + WINDOW_BYTES)


def pages_between(window: int, start: int, end: int) -> int:
    """Returns the window's pages that lie in a range."""
    first = max(0, start - window) // PAGE_BYTES
    last = min(WINDOW_BYTES, end - window) // PAGE_BYTES
    return (1 << last) - (1 << first) if first < last else 0


def runs(pages: int) -> Iterator[tuple[int, int]]:
    """Yields the number of the first page of each run of pages, and of the page after it."""
    return (run.span() for run in re.finditer("1+", f"{pages:b}"[::-1]))


def byte_runs(window: int, pages: int) -> Iterator[tuple[int, int]]:
    """Yields the address and the size of each run of pages."""
    return ((window + first * PAGE_BYTES, (last - first) * PAGE_BYTES) for first, last in runs(pages))


def offsets_among(stored: int, pages: int) -> Iterator[tuple[int, int, int]]:
    """Finds some pages in data that holds the `stored` ones in order.

    Yields the offset in the data, the offset in the window and the size of each run of them.
    """
    for first, last in runs(pages):
        pages_before = (stored & (1 << first) - 1).bit_count()
        yield pages_before * PAGE_BYTES, first * PAGE_BYTES, (last - first) * PAGE_BYTES


def each_page(stored: int, pages: int, data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yields the number and the content of some pages, from data that holds the `stored` ones in order."""
    for offset, in_window, size in offsets_among(stored, pages):
        for page, start in enumerate(range(offset, offset + size, PAGE_BYTES), in_window // PAGE_BYTES):
            yield page, data[start : start + PAGE_BYTES]


def read_states(pagemap: int, window: int, start: int, end: int) -> PageStates:
    entries = os.pread(
        pagemap, (end - start) // PAGE_BYTES * _ENTRY_BYTES, start // PAGE_BYTES * _ENTRY_BYTES
    )
    flags_from_last = entries[::-_ENTRY_BYTES]
    first = (start - window) // PAGE_BYTES
    tables = (_IS_PRIVATE, _IS_GUARD, _IS_WRITE_PROTECTED, _IS_EXCLUSIVE)
    return PageStates(*(int(flags_from_last.translate(table), 2) << first for table in tables))
