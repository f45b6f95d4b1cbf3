"""Shows the scheduler the free room on each available machine, and starts and evicts tasks for it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import cast

from harvester.model import history
from harvester_coordinator.core.placement import able_machines, scoring
from harvester_coordinator.core.placement.filters import FreeCapacity, why_ineligible
from harvester_coordinator.core.state.records import Machine, Task, TaskId
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.scheduling.fair_share import NOTHING, plus
from harvester_coordinator.scheduling.model import Allocation, Amounts, Node, PendingRequest


class ClusterView:
    """Implements the scheduler's `Cluster` interface over the site's state."""

    def __init__(self, state: SiteState) -> None:
        self.rooms: dict[str, FreeCapacity] = {}
        """This has every available machine, including borrowed ones."""
        self.nodes: dict[str, FreeCapacity] = {}
        """This has only the site's own available machines, which are all that the scheduler sees."""
        self.borrowed: dict[str, FreeCapacity] = {}
        """This has the borrowed machines that had a cpu free when they were measured."""
        self.total: Amounts = NOTHING
        self.free_cpus = 0
        """This is the sum over `nodes`."""
        self._state = state
        self._open: dict[str, FreeCapacity] = {}
        self._sizes: dict[str, Amounts] = {}
        self._counted_cpus: dict[str, int] = {}
        self._open_by_cpus: dict[int, set[str]] = {}
        self._holders: dict[int, dict[str, None]] = {}
        """This maps each hint of data to the available machines that report it."""
        self.refresh(state.machines)

    @property
    def open_nodes(self) -> Collection[FreeCapacity]:
        return self._open.values()

    @property
    def most_free_cpus(self) -> int:
        return max(self._open_by_cpus, default=0)

    def nodes_for(self, request: PendingRequest) -> Iterator[FreeCapacity]:
        return able_machines.own_among(self._state, self._task_of(request), self.nodes)

    def open_nodes_for(self, request: PendingRequest) -> Iterator[FreeCapacity]:
        return self.open_rooms_for(self._task_of(request))

    def open_rooms_for(self, task: Task) -> Iterator[FreeCapacity]:
        return self._holders_first(task, self._open, able_machines.own_among(self._state, task, self._open))

    def borrowed_rooms_for(self, task: Task) -> Iterator[FreeCapacity]:
        return self._holders_first(task, self.borrowed, self.borrowed.values())

    def refresh(self, machines: Iterable[str]) -> None:
        """Measures these machines again."""
        for name in machines:
            old = self.rooms.pop(name, None)
            was_a_node = self.nodes.pop(name, None) is not None
            self.borrowed.pop(name, None)
            self._open.pop(name, None)
            self._uncount_free_cpus(name)
            self.total = plus(self.total, self._sizes.pop(name, NOTHING), -1)
            machine = self._state.machines.get(name)
            room = self._measure(machine) if machine and self._state.is_available(machine) else None
            self._index_data(
                name, old.data_hints if old else frozenset(), room.data_hints if room else frozenset()
            )
            if room is None:
                continue
            self.rooms[name] = room
            if not room.machine.lender:
                self._add_node(room, is_new=not was_a_node)
            elif room.cpus > 0:
                self.borrowed[name] = room

    def why_refused(self, task: Task, machine: Machine) -> str | None:
        """Says why this machine does not take the task now."""
        spec = self._state.effective_spec(task)
        if reason := why_ineligible(self._state, spec, task, machine.id, machine.info):
            return reason
        room = self.rooms.get(machine.id)
        return room.why_full(spec) if room else ": ".join(self._state.status_of(machine))

    def suits(self, request: PendingRequest, node: Node) -> bool:
        state = self._state
        task = self._task_of(request)
        room = self.rooms[node.id]
        if room.shortage:
            return False
        return not why_ineligible(state, state.effective_spec(task), task, node.id, room.machine.info)

    def start(self, request: PendingRequest, nodes: Iterable[Node]) -> Sequence[Node]:
        task = self._task_of(request)
        rooms = scoring.choose(self._state, task, cast(Iterable[FreeCapacity], nodes), request.needs.nodes)
        if rooms:
            self._state.start(task, [room.id for room in rooms])
        for room in rooms:
            if room.cpus <= 0:
                self._open.pop(room.id, None)
            if room.id in self.nodes:
                self._uncount_free_cpus(room.id)
                self._count_free_cpus(room)
        return rooms

    def evict(self, allocation: Allocation, why: str, *, by_force: bool) -> None:
        """Preempts a task. If it is a rank, the whole gang must leave, saved or not."""
        state = self._state
        job, index = cast(TaskId, allocation.key)
        is_a_gang = allocation.needs.nodes > 1
        for task in state.tasks_of(job) if is_a_gang else [state.tasks[job][index]]:
            if task.live and not task.live.eviction:
                state.edit(task).preemptions += 1
                state.log(task, history.Preempted(task.live.machine_name, why))
            state.evict(task, why, by_force=by_force or is_a_gang)

    def _task_of(self, request: PendingRequest) -> Task:
        return self._state.queue[cast(TaskId, request.key)]

    def _holders_first(
        self, task: Task, rooms: Mapping[str, FreeCapacity], others: Iterable[FreeCapacity]
    ) -> Iterator[FreeCapacity]:
        """Yields the rooms that have some of the task's inputs first, since only the first are compared."""
        yielded = set[str]()
        for hint in scoring.input_hints_of(self._state, task):
            for name in self._holders.get(hint, ()):
                if name in rooms and name not in yielded:
                    yielded.add(name)
                    yield rooms[name]
        yield from (room for room in others if room.id not in yielded)

    def _add_node(self, room: FreeCapacity, *, is_new: bool) -> None:
        info = room.machine.info
        self.nodes[room.id] = room
        if is_new:
            self._state.scheduler.note_new_node()
        self._sizes[room.id] = info.cpus, info.memory_bytes, info.gpus
        self.total = plus(self.total, self._sizes[room.id])
        if room.cpus > 0 and not room.shortage:
            self._open[room.id] = room
        self._count_free_cpus(room)

    def _count_free_cpus(self, room: FreeCapacity) -> None:
        self._counted_cpus[room.id] = max(0, room.cpus)
        self.free_cpus += max(0, room.cpus)
        if room.id in self._open:
            self._open_by_cpus.setdefault(room.cpus, set()).add(room.id)

    def _uncount_free_cpus(self, name: str) -> None:
        cpus = self._counted_cpus.pop(name, 0)
        self.free_cpus -= cpus
        if alike := self._open_by_cpus.get(cpus):
            alike.discard(name)
            if not alike:
                del self._open_by_cpus[cpus]

    def _index_data(self, name: str, old: frozenset[int], new: frozenset[int]) -> None:
        for hint in old - new:
            del self._holders[hint][name]
            if not self._holders[hint]:
                del self._holders[hint]
        for hint in new - old:
            self._holders.setdefault(hint, {})[name] = None

    def _measure(self, machine: Machine) -> FreeCapacity:
        """Returns the room that the agent has reported, less what it has been promised since."""
        state = self._state
        session = state.sessions[machine.id]
        report = session.report
        assert report is not None
        is_unheard = state.policies.information.trusts_only_answers and machine.id in state.poll.unanswered
        room = FreeCapacity(
            id=machine.id,
            cpus=report.free_cpus,
            memory_bytes=report.free_memory_bytes,
            gpus=report.free_gpus,
            machine=machine,
            shortage="it has not answered the last poll" if is_unheard else report.shortage,
            forecast=report.forecast,
            offered_at=session.offered_at,
            data_hints=report.data_hints,
        )
        for task in session.tasks.values():
            reported = state.report_of(task, task.live) if task.live else None
            if reported is None or reported.is_ahead:
                room.take(state.effective_spec(task))
        for task in session.awaited.values():
            move = task.live.move if task.live else None
            prepared = session.attempts.get(state.successor_of(task, move)) if move else None
            if prepared is None or prepared.is_ahead:
                room.take(state.effective_spec(task))
        return room
