"""Replays a workload log through the coordinator's scheduler, on one machine with all of the log's cpus."""

import heapq
import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from msgspec import Struct

from harvester_coordinator.scheduling.config import DEFAULT_QUEUE, SchedulingConfig
from harvester_coordinator.scheduling.model import Allocation, Node, PendingRequest, ResourceRequest
from harvester_coordinator.scheduling.scheduler import Scheduler
from harvester_simulator.swf import Entry

SHORT_JOB_S = 10.0


class Result(Struct, frozen=True):
    jobs: int
    mean_bounded_slowdown: float
    mean_wait_s: float
    max_wait_s: float
    utilization: float


class Replay:
    """One replay.

    It keeps the true run times to itself, and the scheduler learns each when its job has ended.
    """

    def __init__(self, entries: Sequence[Entry], cpus: int, config: SchedulingConfig) -> None:
        self._entries = entries
        self._cpus = cpus
        self._node = Node("", cpus, 0, 0)
        self.nodes = {"": self._node}
        self._scheduler = Scheduler(config)
        self._scheduler.shares.total = (cpus, 0, 0)
        self._now = 0.0
        self._ends: list[tuple[float, int]] = []
        self.waits_s = [math.nan] * len(entries)

    @property
    def open_nodes(self) -> list[Node]:
        return [self._node] if self._node.cpus else []

    @property
    def most_free_cpus(self) -> int:
        return self._node.cpus

    def nodes_for(self, request: PendingRequest) -> list[Node]:
        return [self._node]

    def open_nodes_for(self, request: PendingRequest) -> list[Node]:
        return self.open_nodes

    def suits(self, request: PendingRequest, node: Node) -> bool:
        return True

    def start(self, request: PendingRequest, nodes: Iterable[Node]) -> Sequence[Node]:
        number = request.number[0]
        now = self._now
        self._scheduler.remove(number, now, has_started=True)
        self._scheduler.admit(Allocation(number, request.needs, "", now), now)
        self._node.cpus -= request.needs.cpus
        self.waits_s[number] = now - request.queued_at
        heapq.heappush(self._ends, (now + self._entries[number].run_s, number))
        return [self._node]

    def evict(self, allocation: Allocation, why: str, *, by_force: bool) -> None:
        raise AssertionError("a replay never reviews, so nothing is preempted")

    def run(self) -> Result:
        entries = self._entries
        scheduler = self._scheduler
        coming = 0
        while coming < len(entries) or self._ends:
            next_at = entries[coming].submitted_at if coming < len(entries) else math.inf
            now = self._now = min(next_at, self._ends[0][0] if self._ends else math.inf)
            while self._ends and self._ends[0][0] <= now:
                needs = scheduler.allocations[number := heapq.heappop(self._ends)[1]].needs
                scheduler.release(number, now)
                scheduler.note_run(needs.user, entries[number].run_s)
                self._node.cpus += needs.cpus
            while coming < len(entries) and (entry := entries[coming]).submitted_at <= now:
                needs = ResourceRequest(entry.user, DEFAULT_QUEUE, entry.cpus, time_s=entry.stated_s)
                scheduler.add(PendingRequest((coming, 0), now, coming, needs))
                coming += 1
            while scheduler.start_all(self, now):
                pass
        return self._result()

    def _result(self) -> Result:
        both = list(zip(self.waits_s, self._entries, strict=True))
        slowdowns = (max(1, (wait_s + each.run_s) / max(SHORT_JOB_S, each.run_s)) for wait_s, each in both)
        offered_s = self._cpus * (self._now - self._entries[0].submitted_at)
        return Result(
            jobs=len(both),
            mean_bounded_slowdown=round(fmean(slowdowns), 3),
            mean_wait_s=round(fmean(self.waits_s), 1),
            max_wait_s=max(self.waits_s),
            utilization=round(sum(each.cpus * each.run_s for each in self._entries) / (offered_s or 1), 4),
        )
