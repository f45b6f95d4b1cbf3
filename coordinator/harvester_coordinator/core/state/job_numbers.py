"""Hands out the numbers that serve as second ids of jobs, and finds a job by any number of its block."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from harvester.errors import RequestError
from harvester_coordinator.core.state.pending_work import PendingWork
from harvester_coordinator.core.state.records import NumberBlock

UNUSED_BLOCKS_MAX = 10_000
"""A user who reserves more blocks than this, and submits no job for them, loses the oldest."""


class JobNumbers:
    """Keeps each block for as long as its job, or the record of that job's deletion.

    The newest block always stays on the disk, even if nobody has it any more, so no number is given twice.
    """

    def __init__(self, pending: PendingWork, blocks: Iterable[NumberBlock]) -> None:
        self._pending = pending
        self._blocks = sorted(blocks, key=_first_of)
        self._by_job = {block.job: block for block in self._blocks if block.job}
        self._unused: dict[str, dict[int, NumberBlock]] = {}
        for block in self._blocks:
            if block.user and not block.job:
                self._unused.setdefault(block.user, {})[block.first] = block

    def __iter__(self) -> Iterator[NumberBlock]:
        return iter(self._blocks)

    @property
    def next_free(self) -> int:
        return self._blocks[-1].first + self._blocks[-1].count if self._blocks else 1

    def job_with(self, number: int) -> str | None:
        place = bisect_right(self._blocks, number, key=_first_of)
        block = self._blocks[place - 1] if place else None
        return block.job if block and block.job and number < block.first + block.count else None

    def reserve(self, user: str, count: int) -> None:
        block = NumberBlock(self.next_free, count, user)
        if self._blocks and not self._blocks[-1].user:
            self._pending.erase(self._blocks.pop())
        self._blocks.append(block)
        self._pending.store(block)
        unused = self._unused.setdefault(user, {})
        unused[block.first] = block
        if len(unused) > UNUSED_BLOCKS_MAX:
            self._drop(unused.pop(next(iter(unused))))

    def check_unused(self, user: str, first: int) -> None:
        if first not in self._unused.get(user, {}):
            raise RequestError(f"the number {first} is not reserved for a new job of yours; submit it anew")

    def give_to_job(self, user: str, first: int, job: str) -> None:
        block = self._unused[user].pop(first)
        block.job = job
        self._by_job[job] = block
        self._pending.store(block)

    def forget_job(self, job: str) -> None:
        if block := self._by_job.pop(job, None):
            self._drop(block)

    def _drop(self, block: NumberBlock) -> None:
        if block is self._blocks[-1]:
            block.user = ""
            block.job = ""
            self._pending.store(block)
        else:
            del self._blocks[bisect_left(self._blocks, block.first, key=_first_of)]
            self._pending.erase(block)


def _first_of(block: NumberBlock) -> int:
    return block.first
