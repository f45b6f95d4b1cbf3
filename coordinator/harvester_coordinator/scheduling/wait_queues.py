"""Holds the waiting requests, and gives the order in which they are offered room.

Requests with equal needs form a *group*, of which only the first need be looked at. A *tier* is all queues of
one priority. A group is filed in the *bin* of its tier and account or, with no fair share, of its tier alone.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_coordinator.scheduling.fair_share import Account, FairShareTree
from harvester_coordinator.scheduling.model import PendingRequest, ResourceRequest
from harvester_coordinator.scheduling.runtime_prediction import RuntimePredictor

UNKNOWN_RUN_S = 3600.0
"""A job of unknown length is assumed to run for this long."""
_REVIEWED_MAX = 64
_STARVING_MAX = 256
_JUMPS_PER_LIMIT = 10
"""In the time that it takes to starve, an account's starving requests may pass others' this often."""

Bin = tuple[int, Account]
Rank = tuple[int, float, tuple[int, int]]
_rank = attrgetter("rank")
_starves_at = attrgetter("starves_at")


@dataclass(eq=False, slots=True)
class RequestGroup:
    needs: ResourceRequest
    account: Account
    bin: Bin
    requests: list[PendingRequest] = field(default_factory=list)
    """The oldest is first."""
    expected_s: float | None = None
    rank: Rank = (0, 0.0, (0, 0))
    starves_at: tuple[float, tuple[int, int]] = (0.0, (0, 0))
    """The group's first request starts to starve at this time. Its number breaks ties."""


class WaitQueues:
    def __init__(self, config: SchedulingConfig, shares: FairShareTree, runtimes: RuntimePredictor) -> None:
        self.requests: dict[Hashable, PendingRequest] = {}
        self.by_needs: dict[ResourceRequest, RequestGroup] = {}
        self.by_user: dict[str, dict[RequestGroup, None]] = {}
        self.bins: dict[Bin, list[RequestGroup]] = {}
        self._config = config
        self._shares = shares
        self._runtimes = runtimes
        self._learns = config.scheduler == "default"
        self._is_fair = config.fair_share != "fifo"
        self.widths: Counter[int] = Counter()
        """This counts the groups that need each number of cpus."""
        self._by_starvation: list[RequestGroup] = []
        self._branches: dict[Bin, dict[Account, None]] = {}
        """This maps a tier and an account to those of its children under which something waits."""
        self._tiers = sorted({0, *(queue.priority for queue in config.queues.values())}, reverse=True)
        self._jumped_at: dict[Account, float] = {}

    def add(self, request: PendingRequest) -> None:
        needs = request.needs
        self.requests[request.key] = request
        if group := self.by_needs.get(needs):
            self._unfile(group)
        else:
            group = self._open(needs)
        insort(group.requests, request)
        self._file(group)

    def take_over(self, old: "WaitQueues") -> None:
        self.requests = old.requests
        for needs, theirs in old.by_needs.items():
            (group := self._open(needs)).requests = theirs.requests
            self._file(group)

    def remove(self, key: Hashable, now: float, *, has_started: bool) -> PendingRequest:
        request = self.requests.pop(key)
        self._unfile(group := self.by_needs[request.needs])
        if has_started and self.jumps(group, now):
            self._jumped_at[group.account] = now
        del group.requests[bisect_left(group.requests, request)]
        (self._file if group.requests else self._close)(group)
        return request

    def reconsider(self, user: str) -> None:
        """Orders a user's groups again, after more has been learned of their running times."""
        for group in islice(self.by_user.get(user, ()), _REVIEWED_MAX if self._learns else 0):
            self._unfile(group)
            group.expected_s = self._runtimes.predict(group.needs)
            self._file(group)

    def order(self, now: float, done_with: Container[Account] = ()) -> Iterator[RequestGroup]:
        """Yields groups tier by tier, the starving ones first.

        A group whose request has started comes up again.
        """
        starving = self._by_starvation and now > self._by_starvation[0].starves_at[0]
        for tier in self._tiers:
            yield from self._starving(tier, now) if starving else ()
            yield from self._walk(tier, self._shares.root, now, done_with)

    def jumps(self, group: RequestGroup, now: float) -> bool:
        """Says whether the group is starving, and may go ahead whatever its share."""
        limit_s = self._config.queue(group.needs.queue).starve_after
        pause_s = limit_s / _JUMPS_PER_LIMIT if self._is_fair else 0.0
        is_starving = bool(group.requests) and now > group.starves_at[0]
        return is_starving and now >= self._jumped_at.get(group.account, -math.inf) + pause_s

    def rank_of(self, group: RequestGroup, request: PendingRequest) -> Rank:
        """Returns a sort key. The default scheduler sets a job back by its expected cpu seconds."""
        size_s = group.needs.cpus * group.needs.nodes * (group.expected_s or UNKNOWN_RUN_S)
        return -group.needs.priority, request.queued_at + size_s if self._learns else 0.0, request.number

    def _starving(self, tier: int, now: float) -> Iterator[RequestGroup]:
        groups = self._by_starvation
        place = 0
        while (
            place < min(len(groups), _STARVING_MAX)
            and now > (starves_at := (group := groups[place]).starves_at)[0]
        ):
            if group.bin[0] == tier and self.jumps(group, now):
                yield group
            if group.requests and group.starves_at == starves_at:  # Otherwise it has left this place.
                place += 1

    def _walk(
        self, tier: int, account: Account, now: float, done_with: Container[Account]
    ) -> Iterator[RequestGroup]:
        if groups := self.bins.get((tier, account)):
            place = 0
            while place < len(groups) and account not in done_with:
                group = groups[place]
                rank = groups[place].rank
                yield group
                if group.requests and group.rank == rank:  # Otherwise it has left this place.
                    place += 1
            return
        # A child goes by how it would stand with its next request, so that none overshoots at another's cost.
        # One that holds nothing goes by how it stands, or a wide job would never come first.
        turns: list[tuple[float, int, Account, Iterator[RequestGroup], RequestGroup | None]] = [
            (self._shares.standing(child, now), number, child, self._walk(tier, child, now, done_with), None)
            for number, child in enumerate(self._branches.get((tier, account), ()))
        ]
        heapq.heapify(turns)
        while turns:
            _, number, child, walk, found = turns[0]
            if found:
                yield found
            if found := next(walk, None):
                more = found.needs.amounts(found.needs.nodes if child.held[0] else 0)
                standing = self._shares.standing(child, now, more)
                heapq.heapreplace(turns, (standing, number, child, walk, found))
            else:
                heapq.heappop(turns)

    def _open(self, needs: ResourceRequest) -> RequestGroup:
        account = self._shares.account(needs.user, needs.queue)
        tier = self._config.queue(needs.queue).priority
        group = self.by_needs[needs] = RequestGroup(
            needs, account, (tier, account if self._is_fair else self._shares.root)
        )
        group.expected_s = self._runtimes.predict(needs) if self._learns else needs.time_s
        self.widths[needs.cpus] += 1
        self.by_user.setdefault(needs.user, {})[group] = None
        if group.bin not in self.bins:
            self.bins[group.bin] = []
            path = group.bin[1].path
            for parent, child in zip((self._shares.root, *path), path, strict=False):
                self._branches.setdefault((tier, parent), {})[child] = None
        return group

    def _close(self, group: RequestGroup) -> None:
        del self.by_needs[group.needs], self.by_user[group.needs.user][group]
        self.widths -= Counter([group.needs.cpus])
        if not self.bins[group.bin]:
            del self.bins[group.bin]
            tier = group.bin[0]
            path = group.bin[1].path
            for parent, child in reversed(list(zip((self._shares.root, *path), path, strict=False))):
                del self._branches[tier, parent][child]
                if self._branches[tier, parent]:
                    break

    def _file(self, group: RequestGroup) -> None:
        first = group.requests[0]
        limit_s = self._config.queue(group.needs.queue).starve_after
        group.rank = self.rank_of(group, first)
        group.starves_at = first.queued_at + limit_s, first.number
        insort(self.bins[group.bin], group, key=_rank)
        insort(self._by_starvation, group, key=_starves_at)

    def _unfile(self, group: RequestGroup) -> None:
        del self.bins[group.bin][bisect_left(self.bins[group.bin], group.rank, key=_rank)]
        del self._by_starvation[bisect_left(self._by_starvation, group.starves_at, key=_starves_at)]
