"""Records a job's items. The record stays small for millions, since their results go straight to disk."""

from bisect import bisect_left
from collections.abc import Iterable

from msgspec import Struct, field

from harvester.model import (
    BATCHED_RUN_S_MAX,
    EndReason,
    ItemResult,
    MergedOutput,
    RunUsage,
    State,
    total_usage,
)
from harvester.model.history import HistoryEntry
from harvester_coordinator.core.state.records import Hold, Verdict

_QUICK_S = 5.0
_QUICK_ITEMS_AFTER_A_MISFIT = 200
"""Running this many quick items alone costs about as much as one long item wastes in a batch worker."""


class RangeQueue(Struct):
    """A queue of item numbers, which is stored as ranges."""

    ranges: list[tuple[int, int]] = []
    """Each range is its first item and the one after its last. The front of the queue is the list's end."""
    size: int = 0

    @property
    def front(self) -> int | None:
        return self.ranges[-1][0] if self.ranges else None

    def extend(self, first: int, stop: int) -> None:
        """Adds a range of items at the back."""
        self.size += stop - first
        if self.ranges and self.ranges[0][1] == first:
            self.ranges[0] = self.ranges[0][0], stop
        elif stop > first:
            self.ranges.insert(0, (first, stop))

    def put_back(self, items: Iterable[int]) -> None:
        """Adds items at the front."""
        for item in sorted(items, reverse=True):
            stop = self.ranges.pop()[1] if self.front == item + 1 else item + 1
            self.ranges.append((item, stop))
            self.size += 1

    def remove(self, items: Iterable[int]) -> list[int]:
        """Takes these items out of the queue, and returns those that were in it."""
        unwanted = sorted(items)
        removed: list[int] = []
        kept: list[tuple[int, int]] = []
        for first, stop in reversed(self.ranges):
            inside = unwanted[bisect_left(unwanted, first) : bisect_left(unwanted, stop)]
            removed += inside
            kept += zip([first, *(item + 1 for item in inside)], [*inside, stop], strict=True)
        self.ranges = [(first, stop) for first, stop in reversed(kept) if first < stop]
        self.size -= len(removed)
        return removed

    def take(self, most: int) -> list[int]:
        taken: list[int] = []
        while self.ranges and len(taken) < most:
            first, stop = self.ranges.pop()
            cut = min(stop, first + most - len(taken))
            taken += range(first, cut)
            if cut < stop:
                self.ranges.append((cut, stop))
        self.size -= len(taken)
        return taken


class ItemLedger(Struct):
    """Accounts for every item of an array or an executor.

    Each item is in exactly one place: waiting, in a worker's batch, with tasks of its own, or ended.
    """

    id: str
    """This is the job's id."""
    size: int = 0
    waiting: RangeQueue = field(default_factory=RangeQueue)
    ended: dict[State, int] = {}
    is_open: bool = False
    """The job's executor may still send more calls."""
    may_be_batched: bool = False
    quick_items_needed: int = 1
    """This many more items must prove quick before batch workers take over."""
    tasks_made: int = 0
    memory_bytes: int = 0
    """Once a batch worker has outgrown a machine, this much is set aside for each."""
    retries_used: dict[int, int] = {}
    losses: dict[int, int] = {}
    """This counts, for items in batches, the machines that have failed under them."""
    breaches: int = 0
    """This many batch workers have broken a limit since an item last ended."""
    attempts: dict[str, dict[EndReason, int]] = {}
    """This counts, by machine, the attempts of items that no longer have a task."""
    hold: Hold | None = None
    halted: Verdict | None = None
    """Once this is set no more items start, and it is the verdict on those that wait."""
    first_failure: tuple[int, int | None, str] | None = None
    """This is the failed item with the lowest number, its exit code and the reason."""
    merged_output: MergedOutput | None = None
    round: int = 0
    """This counts how often the job has been retried, so that an outdated merge can be recognised."""
    history: list[HistoryEntry] = []
    usage: RunUsage | None = None
    """This is the total of all the work that no longer has a task."""

    @property
    def unended(self) -> int:
        return self.size - sum(self.ended.values())

    @property
    def has_work_left(self) -> bool:
        return self.is_open or self.unended > 0

    @property
    def outcome(self) -> State:
        """Returns the job's final state, given that nothing more will run."""
        if self.halted:
            return self.halted.state
        if self.ended.get(State.DONE, 0) == self.size:
            return State.DONE
        return State.FAILED if self.ended.get(State.FAILED) else State.CANCELLED

    def grow(self, count: int) -> None:
        self.waiting.extend(self.size, self.size + count)
        self.size += count

    def note_result(self, result: ItemResult) -> None:
        self.ended[result.state] = self.ended.get(result.state, 0) + 1
        self.breaches = 0
        self.retries_used.pop(result.item, None)
        self.losses.pop(result.item, None)
        if result.state is State.FAILED and not (self.first_failure and self.first_failure[0] < result.item):
            self.first_failure = result.item, result.exit_code, result.detail

    def note_attempt(self, machine: str, by: EndReason) -> None:
        counts = self.attempts.setdefault(machine, {})
        counts[by] = counts.get(by, 0) + 1

    def add_usage(self, parts: Iterable[RunUsage | None]) -> None:
        self.usage = total_usage((self.usage, *parts))

    def note_run_time(self, ran_s: float) -> None:
        """Learns from an item's running time whether batch workers suit the job."""
        if ran_s >= BATCHED_RUN_S_MAX:
            self.note_misfit()
        elif ran_s >= _QUICK_S:
            self.quick_items_needed = max(1, self.quick_items_needed)
        else:
            self.quick_items_needed = max(0, self.quick_items_needed - 1)

    def note_misfit(self) -> None:
        self.quick_items_needed = _QUICK_ITEMS_AFTER_A_MISFIT
