"""Works out which sleeping machines the waiting tasks need, by placing those tasks on paper."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import cast

from harvester.model import Array
from harvester_coordinator.core.placement.cluster_view import ClusterView
from harvester_coordinator.core.placement.filters import why_ineligible
from harvester_coordinator.core.state.records import Machine, Task, TaskId
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.scheduling.fair_share import NOTHING, plus
from harvester_coordinator.scheduling.model import Amounts, Node, ResourceRequest
from harvester_coordinator.scheduling.wait_queues import RequestGroup

_PATIENCE_S = 5.0
"""A job waits this long before it wakes a machine, since room may come by itself or from another site."""
_GROUPS_MAX = 100
_TASKS_MAX = 4096
"""These bound one plan, so that it does not hold up the coordinator."""


@dataclass(eq=False)
class _Room(Node):
    machine: Machine


def machines_needed(state: SiteState, sleepers: list[Machine]) -> list[Machine]:
    """Returns those of these sleeping machines that would get a task, once all that are awake were full."""
    return _Plan(state, sleepers).make()


class _Plan:
    def __init__(self, state: SiteState, sleepers: list[Machine]) -> None:
        self._state = state
        self._needed: dict[str, Machine] = {}
        self._amounts: dict[str, Amounts] = {}
        self._resources = Counter[str]()
        self._tasks_left = _TASKS_MAX
        wake_ups = state.waking.wake_ups
        failed = {machine for machine, history in state.waking.histories.items() if history.has_failed}
        free = [
            _Room(room.id, room.cpus, room.memory_bytes, room.gpus, room.machine)
            for room in ClusterView(state).open_nodes
        ]
        starting = [
            machine
            for machine in map(state.machines.get, wake_ups)
            if machine and not (machine.sleep or machine.draining or wake_ups[machine.id].has_been_available)
        ]
        in_order = sorted(
            sleepers, key=lambda each: (each.id not in wake_ups, each.id in failed, -each.info.cpus, each.id)
        )
        self._rooms = free + [
            _Room(each.id, each.info.cpus, each.info.memory_bytes, each.info.gpus, each)
            for each in (*starting, *in_order)
        ]
        """Tasks fill these in order. Large sleepers come before small ones, so that few are woken."""

    def make(self) -> list[Machine]:
        state = self._state
        for group in dict.fromkeys(islice(state.scheduler.waiting.order(state.now), _GROUPS_MAX)):
            rooms = self._rooms
            for task in islice(self._tasks_of(group), self._tasks_left):
                if not self._is_within_limits(group.needs):
                    break
                rooms = self._place(task, group.needs, rooms)
                if not rooms:
                    break
        return list(self._needed.values())

    def _tasks_of(self, group: RequestGroup) -> Iterator[Task]:
        """Yields a group's tasks, and each array's task again for every item that has no task yet."""
        state = self._state
        arrays: dict[str, Task] = {}
        for request in group.requests:
            if state.now >= request.queued_at + _PATIENCE_S:
                task = state.queue[cast(TaskId, request.key)]
                yield task
                if task.item is not None:
                    arrays[task.job] = task
        yield from chain.from_iterable(repeat(task, self._long_items(job)) for job, task in arrays.items())

    def _long_items(self, job: str) -> int:
        """Counts the further items that could run at once. Those that may be quick wake no machine."""
        ledger = self._state.ledgers[job]
        kind = self._state.jobs[job].spec.kind
        may_be_quick = ledger.may_be_batched and ledger.quick_items_needed <= 1
        if may_be_quick or not isinstance(kind, Array):
            return 0
        allowed = kind.at_once - len(self._state.dispatches[job].by_item) if kind.at_once else _TASKS_MAX
        return max(0, min(ledger.waiting.size, allowed))

    def _is_within_limits(self, needs: ResourceRequest) -> bool:
        """Says whether quotas and licences allow a request on top of those that the plan has placed."""
        cpus, memory_bytes, gpus = plus(self._amounts.get(needs.user, NOTHING), needs.amounts(needs.nodes))
        in_all = needs._replace(
            nodes=1,
            cpus=int(cpus),
            memory_bytes=int(memory_bytes),
            gpus=int(gpus),
            resources=tuple((name, count + self._resources[name]) for name, count in needs.resources),
        )
        return not self._state.scheduler.why_blocked(in_all)

    def _place(self, task: Task, needs: ResourceRequest, rooms: list[_Room]) -> list[_Room]:
        """Places a task, or a whole gang. Returns the rooms that are worth trying for the next like it."""
        state = self._state
        spec = state.effective_spec(task)
        suitable = (
            room
            for room in rooms
            if room.has_room_for(needs)
            and not self._is_kept_from(needs, room)
            and not why_ineligible(state, spec, task, room.id, room.machine.info)
        )
        chosen = list(islice(suitable, needs.nodes))
        if len(chosen) < needs.nodes:
            return []
        for room in chosen:
            room.cpus -= needs.cpus
            room.memory_bytes -= needs.memory_bytes
            room.gpus -= needs.gpus
            if room.machine.sleep:
                self._needed[room.id] = room.machine
        self._tasks_left -= 1
        self._amounts[needs.user] = plus(self._amounts.get(needs.user, NOTHING), needs.amounts(needs.nodes))
        self._resources.update(dict(needs.resources))
        needs_a_machine_each = spec.replicas > 1 or spec.copies > 1
        return rooms[rooms.index(chosen[0]) + (1 if needs_a_machine_each else 0) :]

    def _is_kept_from(self, needs: ResourceRequest, room: _Room) -> bool:
        keeper = self._state.scheduler.request_keeping(room.id)
        return keeper is not None and keeper.needs != needs
