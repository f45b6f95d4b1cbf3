"""Starts what may start, keeps nodes for the first request that cannot, and preempts to restore shares.

| scheduler | once a request does not fit |
|---|---|
| fcfs | nothing behind it starts |
| easy | later ones start, in order, if by their stated times they will not delay it |
| lookahead | likewise, but first the set that best fills the held nodes |
| default | as easy, but by predicted times, and with small jobs ahead of large ones |
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, islice

from harvester_coordinator.scheduling import backfill
from harvester_coordinator.scheduling.backfill import BackfillReservation
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_coordinator.scheduling.consumables import ConsumableResources
from harvester_coordinator.scheduling.fair_share import Account, FairShareTree, plus
from harvester_coordinator.scheduling.model import Allocation, Cluster, Node, PendingRequest, ResourceRequest
from harvester_coordinator.scheduling.preemption import PROTECTION_S, PreemptionPlan, Preemptor
from harvester_coordinator.scheduling.reservations import NodeReservations
from harvester_coordinator.scheduling.runtime_prediction import RuntimePredictor
from harvester_coordinator.scheduling.wait_queues import RequestGroup, WaitQueues

_STARTS_MAX = 64
_EFFORT_MAX = 240_000
_EFFORT_PER_ACCOUNT = 60_000
"""These bound one pass, so that no event holds up the coordinator and no user's oversized jobs hide
another's.

One unit is one look at a node's room.
"""
_EFFORT_PER_GROUP = 40
_EFFORT_TO_SUIT = 25
_EFFORT_TO_CLAIM = 10_000
_EFFORT_PER_ALLOCATION = 100
_REST_S = 5.0
"""An account that has found nobody to preempt waits this long before it looks again."""
_SUITING_LASTS_S = 10.0
_LOOKAHEAD = 50
_BACKFILL_CHOICES = 16
_BACKFILL_LOOKS = 256
_CLAIMS_AT_ONCE = 8
_CLAIMS_MAX = 64
_PATIENCE_S = 2.0
"""A request waits this long before it preempts, since room may come by itself or from another site."""


class Scheduler:
    """Orders the waiting requests, and starts them through a `Cluster`.

    Its owner must report every request and allocation that comes or goes, so that the accounts stay right.
    """

    def __init__(self, config: SchedulingConfig) -> None:
        self.config = config
        self.shares = FairShareTree(config)
        self.runtimes = RuntimePredictor()
        self.consumables = ConsumableResources(config.resources)
        self.reservations = NodeReservations(config)
        self.waiting = WaitQueues(config, self.shares, self.runtimes)
        self.allocations: dict[Hashable, Allocation] = {}
        self.backfill: BackfillReservation | None = None
        self.preemptions: dict[Hashable, PreemptionPlan] = {}
        self._on: dict[str, dict[Allocation, None]] = {}
        self._of: dict[Account, dict[Allocation, None]] = {}
        self._preemptor = Preemptor(config, self.shares, self.waiting, self._of)
        self._protected: set[Hashable] = set()
        self._suited: dict[Hashable, tuple[bool, float]] = {}
        """This caches whether enough nodes suit a kind of request, and until when that is taken to hold."""
        self._effort = 0
        self._rests_until: dict[Account, float] = {}

    def note_new_node(self) -> None:
        self._suited.clear()

    def add(self, request: PendingRequest) -> None:
        self.waiting.add(request)

    def remove(self, key: Hashable, now: float, *, has_started: bool) -> None:
        self.waiting.remove(key, now, has_started=has_started)
        if key in self.preemptions:
            self._drop_preemption(key, now)
            if has_started:
                self._protected.add(key)
        if self.backfill and self.backfill.request.key == key:
            self.backfill = None

    def admit(self, allocation: Allocation, now: float) -> None:
        needs = allocation.needs
        allocation.predicted_s = self.runtimes.predict(needs) if self.config.scheduler == "default" else None
        if allocation.preemptions or allocation.key in self._protected:
            allocation.protected_until = allocation.began_at + PROTECTION_S
        self._protected.discard(allocation.key)
        self.allocations[allocation.key] = allocation
        self._on.setdefault(allocation.node, {})[allocation] = None
        self._of.setdefault(self._account(needs), {})[allocation] = None
        self.shares.charge(self._account(needs), needs.amounts(), now)
        self.consumables.take(allocation)

    def release(self, key: Hashable, now: float) -> None:
        allocation = self.allocations.pop(key)
        self.note_leaving(allocation, True, now)
        account = self._account(allocation.needs)
        del self._on[allocation.node][allocation]
        del self._of[account][allocation]
        if not self._of[account]:
            del self._of[account]
        self.consumables.give_back(allocation)

    def note_leaving(self, allocation: Allocation, is_leaving: bool, now: float) -> None:
        """Marks an allocation as leaving, so that it counts in no account.

        If it stays after all, the plan to preempt it is dropped.
        """
        if allocation.is_leaving != is_leaving:
            allocation.is_leaving = is_leaving
            self.shares.charge(
                self._account(allocation.needs), allocation.needs.amounts(-1 if is_leaving else 1), now
            )
        if not is_leaving:
            for key in [key for key, plan in self.preemptions.items() if allocation in plan.victims]:
                self._drop_preemption(key, now)

    def note_run(self, user: str, ran_s: float) -> None:
        """Learns the running time of a job that has ended by itself."""
        self.runtimes.note(user, ran_s)
        self.waiting.reconsider(user)

    def allocations_on(self, node: str) -> Iterable[Allocation]:
        return self._on.get(node, ())

    def why_blocked(self, needs: ResourceRequest) -> str | None:
        """Says which quota or counted resource stops a request, whatever room there is."""
        for whose, limits, held in self.shares.quotas(needs.user, needs.queue) if self._has_quotas else ():
            if limit := limits.exceeded_by(*plus(held, needs.amounts(needs.nodes))):
                return f"it would take {whose} past the quota of {limit}"
        return self.consumables.why_short(needs) if needs.resources else None

    def start_all(self, cluster: Cluster, now: float) -> bool:
        """Returns whether it had to stop before it had started all that it could."""
        self._start_preemptors(cluster)
        if cluster.most_free_cpus < min(self.waiting.widths, default=1):
            return False
        claimed = self.claimed_nodes()
        previous = self.backfill
        self.backfill = None
        starts = 0
        kept = set[Hashable]()
        order = self._within_effort(now)
        while cluster.open_nodes and (group := next(order, None)):
            if self.why_blocked(group.needs) or (kept and not kept.isdisjoint(self._draws_on(group))):
                kept |= self._starves_for(group, now)
            elif self._start(group, cluster, claimed, now):
                if (starts := starts + 1) >= _STARTS_MAX:
                    return True
            elif self.backfill is None and (reserved := self._plan_backfill(group, cluster, previous, now)):
                self.backfill = reserved
                if self.config.scheduler == "fcfs":
                    break
                if self.config.scheduler == "lookahead":
                    self._look_ahead(reserved, cluster, claimed, now)
                    order = self._within_effort(now)
        self.backfill = self.backfill or (None if cluster.open_nodes else previous)
        return False

    def review(self, cluster: Cluster, now: float) -> None:
        """Preempts for reservations, and for users who are owed room. Call it about once a second."""
        self._suited = {kind: known for kind, known in self._suited.items() if now < known[1]}
        for node in self.reservations.by_node:
            for allocation in list(self.allocations_on(node)):
                if reservation := self.reservations.displaces(allocation, now):
                    cluster.evict(
                        allocation,
                        f"it is reserved for {reservation.holder}",
                        by_force=now >= reservation.start,
                    )
        for key in [key for key, plan in self.preemptions.items() if now >= plan.until]:
            self._drop_preemption(key, now)
        self._preemptor.forget_standings()
        most = min(_CLAIMS_MAX, len(self.preemptions) + _CLAIMS_AT_ONCE)
        resting = [account for account, until in self._rests_until.items() if now < until]
        has_rivals = self._of and len({*self._of, *(account for _, account in self.waiting.bins)}) > 1
        for group in self._within_effort(now, resting) if has_rivals else ():
            while len(self.preemptions) < most and self._preempt_for(group, cluster, now):
                pass
            if len(self.preemptions) >= most:
                break

    def claimed_nodes(self) -> set[str]:
        return {node for plan in self.preemptions.values() for node in plan.nodes}

    def request_keeping(self, node: str) -> PendingRequest | None:
        """Returns the request for which a node is being kept, if there is one."""
        preemptions = (plan for plan in self.preemptions.values() if node in plan.nodes)
        if plan := next(preemptions, None):
            return plan.request
        return self.backfill.request if self.backfill and node in self.backfill.spare else None

    @property
    def _has_quotas(self) -> bool:
        return bool(self.config.users or self.config.groups)

    def _account(self, needs: ResourceRequest) -> Account:
        return self.shares.account(needs.user, needs.queue)

    def _within_effort(self, now: float, left_out: Iterable[Account] = ()) -> Iterator[RequestGroup]:
        """Yields the groups in order, and drops an account once too much effort has gone into its groups."""
        spent = Counter[Account]()
        done_with = set(left_out)
        self._effort = 0
        for group in self.waiting.order(now, done_with):
            before = self._effort
            self._effort += _EFFORT_PER_GROUP
            if group.account not in done_with:
                yield group
            spent[group.account] += self._effort - before
            if spent[group.account] > _EFFORT_PER_ACCOUNT:
                done_with.add(group.account)
            if self._effort > _EFFORT_MAX:
                return

    def _draws_on(self, group: RequestGroup) -> set[Hashable]:
        return {*(name for name, _ in group.needs.resources), *group.account.path[:-2]}

    def _starves_for(self, group: RequestGroup, now: float) -> set[Hashable]:
        """Returns the counted resources and group quotas that must be kept for a starving request."""
        if not self.waiting.jumps(group, now):
            return set()
        wanted = group.needs.amounts(group.needs.nodes)
        groups = self.config.groups
        above = (each for each in group.account.path[:-2] if each.name in groups)
        full = (each for each in above if groups[each.name].exceeded_by(*plus(each.held, wanted)))
        return {
            *full,
            *(name for name, _ in group.needs.resources if self.consumables.why_short(group.needs)),
        }

    def _is_suited(self, group: RequestGroup, cluster: Cluster, now: float) -> bool:
        needs = group.needs
        kind = needs if self.reservations.keeps_any_node or needs.shape is None else needs.shape
        if kind not in self._suited:
            request = group.requests[0]
            suiting = (node for node in cluster.nodes_for(request) if cluster.suits(request, node))
            is_suited = len(list(islice(suiting, needs.nodes))) == needs.nodes
            self._suited[kind] = is_suited, now + _SUITING_LASTS_S
            self._effort += 0 if is_suited else _EFFORT_TO_SUIT * len(cluster.nodes)
        return self._suited[kind][0]

    def _start_preemptors(self, cluster: Cluster) -> None:
        for plan in list(self.preemptions.values()):
            if not self.consumables.why_short(needs := plan.request.needs, has_claim=True):
                nodes = (cluster.nodes[name] for name in sorted(plan.nodes) if name in cluster.nodes)
                cluster.start(plan.request, [node for node in nodes if node.has_room_for(needs)])

    def _start(self, group: RequestGroup, cluster: Cluster, claimed: set[str], now: float) -> bool:
        needs = group.needs
        reserved = self.backfill
        request = group.requests[0]
        offered: list[Node] = []

        def nodes_with_room() -> Iterator[Node]:
            for node in cluster.open_nodes_for(request):
                if not node.has_room_for(needs) or node.id in claimed:
                    continue
                if not reserved or reserved.allows(group, node, now):
                    offered.append(node)
                    yield node

        nodes = nodes_with_room()
        first = list(islice(nodes, needs.nodes))
        if len(first) < needs.nodes or not (taken := cluster.start(request, chain(first, nodes))):
            self._effort += len(cluster.open_nodes) + _EFFORT_TO_SUIT * len(offered)
            return False
        if reserved:
            reserved.note_start(group, taken, now)
        return True

    def _plan_backfill(
        self, group: RequestGroup, cluster: Cluster, previous: BackfillReservation | None, now: float
    ) -> BackfillReservation | None:
        """Plans a backfill reservation.

        In a large pool it tries only the last plan's nodes and the emptiest.
        """
        request = group.requests[0]
        needs = group.needs
        if request.key in self.preemptions or not self._is_suited(group, cluster, now):
            return None
        had = (cluster.nodes[name] for name in previous.spare if name in cluster.nodes) if previous else ()
        count = needs.nodes + _BACKFILL_CHOICES
        nodes: dict[Node, None] = {}
        some_open = islice(cluster.open_nodes_for(request), needs.nodes + _BACKFILL_LOOKS)
        for node in chain(had, heapq.nlargest(count, some_open, key=_free_cpus), cluster.nodes_for(request)):
            if node not in nodes and cluster.suits(request, node):
                nodes[node] = None
                if len(nodes) == count:
                    break
        if reserved := backfill.plan(request, list(nodes), self.allocations_on, now):
            # A gang, and a request that has starved, must not be delayed by a wrong prediction.
            reserved.trusts_predictions = needs.nodes == 1 and not self.waiting.jumps(group, now)
        return reserved

    def _look_ahead(
        self, reserved: BackfillReservation, cluster: Cluster, claimed: set[str], now: float
    ) -> None:
        for node in (cluster.nodes[name] for name in reserved.spare if name not in claimed):
            waiting = [
                group
                for group in dict.fromkeys(islice(self.waiting.order(now), _LOOKAHEAD))
                if group.needs.nodes == 1
                and node.has_room_for(group.needs)
                and cluster.suits(group.requests[0], node)
            ]
            each = [
                group
                for group in waiting
                for _ in range(min(len(group.requests), node.cpus // group.needs.cpus))
            ]
            for group in backfill.fill(each[: 4 * _LOOKAHEAD], node, reserved, now):
                may_start = (
                    not self.why_blocked(group.needs)
                    and node.has_room_for(group.needs)
                    and reserved.allows(group, node, now)
                )
                if may_start and cluster.start(group.requests[0], [node]):
                    reserved.note_start(group, [node], now)

    def _preempt_for(self, group: RequestGroup, cluster: Cluster, now: float) -> bool:
        needs = group.needs
        request = next((each for each in group.requests if each.key not in self.preemptions), None)
        if request is None or now < request.queued_at + _PATIENCE_S:
            return False
        if self.why_blocked(needs) or not self._is_suited(group, cluster, now):
            return False
        self._preemptor.allocations_tried = 0
        plan = self._preemptor.plan(group, request, cluster, self.claimed_nodes(), now)
        self._effort += _EFFORT_TO_CLAIM + _EFFORT_PER_ALLOCATION * self._preemptor.allocations_tried
        self._rests_until[group.account] = now + (0 if plan else _REST_S)
        if plan is None:
            return False
        self.preemptions[request.key] = plan
        self._preemptor.forget_standings()
        self.shares.charge(group.account, needs.amounts(needs.nodes), now)
        self.consumables.claimed.update(dict(needs.resources))
        for victim in plan.victims:
            is_lower = self.config.queue(victim.needs.queue).priority < group.bin[0]
            why = (
                f"a job of the queue {needs.queue} goes first"
                if is_lower
                else f"{needs.user} is owed a fair share"
            )
            cluster.evict(victim, why, by_force=not victim.can_be_saved)
        return True

    def _drop_preemption(self, key: Hashable, now: float) -> None:
        needs = self.preemptions.pop(key).request.needs
        self.shares.charge(self._account(needs), needs.amounts(-needs.nodes), now)
        self.consumables.claimed.subtract(dict(needs.resources))


def _free_cpus(node: Node) -> int:
    return node.cpus
