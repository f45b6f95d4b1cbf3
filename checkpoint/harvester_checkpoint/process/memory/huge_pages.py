"""Keeps the tracking of writes from costing a job its huge pages.

A write to a protected huge page splits it into small ones, which slows some programs by a third. So such
memory is tracked only while a checkpoint or a move is under way, and is joined up again afterwards.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.kernel.procfs import Region
from harvester_checkpoint.process.memory import windows
from harvester_checkpoint.process.tasks import threads, tree
from harvester_checkpoint.process.tasks.remote import Remote

HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25


class Rejoiner:
    """Joins a process's pages from a thread that is added to it for a moment, so that it need not wait."""

    def __init__(self, pid: int, ranges: Sequence[tuple[int, int]]) -> None:
        """The process must be halted."""
        self._remote = Remote(pid)
        self._ranges = ranges
        with threads.borrow(self._remote, [pid]):
            self._tid = tree.make_thread(self._remote)

    def run(self) -> None:
        """Does the work while the process runs. If that ends meanwhile, init collects the thread."""
        with contextlib.closing(self._remote), contextlib.suppress(ProcessLookupError):
            for start, size in self._ranges:
                self._remote.try_call(Call.MADVISE, [start, size, _MADV_COLLAPSE], self._tid)
            self._remote.call_to_end(Call.EXIT, 0, self._tid)


def regions_with_them(regions: Sequence[Region], earlier: Sequence[Region]) -> list[Region]:
    """Returns the regions that have huge pages, or had them before tracking split them all."""

    def had_them(region: Region) -> bool:
        return any(each.start < region.end and region.start < each.end for each in earlier)

    return [region for region in regions if region.huge_bytes or ("uw" in region.flags and had_them(region))]


def full_blocks(region: Region, in_use: Mapping[int, int]) -> Iterator[tuple[int, int]]:
    """Yields the address and size of each part of a region that can be joined without taking more memory."""
    for window, start, end in windows.spans(region.start, region.end):
        pages = in_use.get(window, 0) & windows.pages_between(window, start, end)
        for address, size in windows.byte_runs(window, pages):
            first = address + -address % HUGE_PAGE_BYTES
            last = address + size - (address + size) % HUGE_PAGE_BYTES
            if first < last:
                yield first, last - first
