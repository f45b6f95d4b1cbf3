"""Shows the scheduler the free room on each available machine, and starts and evicts tasks for it."""

from collections.abc import Collection, Iterable, Sequence
from typing import cast

from harvester.model import history
from harvester_coordinator.core.placement import scoring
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
        self.total: Amounts = NOTHING
        self._state = state
        self._open: dict[str, FreeCapacity] = {}
        self._sizes: dict[str, Amounts] = {}
        self.refresh(state.machines)

    @property
    def open_nodes(self) -> Collection[FreeCapacity]:
        return self._open.values()

    def refresh(self, machines: Iterable[str]) -> None:
        """Measures these machines again."""
        for name in machines:
            was_a_node = name in self.nodes
            for rooms in (self.rooms, self.nodes, self._open):
                rooms.pop(name, None)
            self.total = plus(self.total, self._sizes.pop(name, NOTHING), -1)
            machine = self._state.machines.get(name)
            if machine is None or not self._state.is_available(machine):
                continue
            room = self._measure(machine)
            self.rooms[name] = room
            if machine.lender:
                continue
            self.nodes[name] = room
            if not was_a_node:
                self._state.scheduler.note_new_node()
            self._sizes[name] = machine.info.cpus, machine.info.memory_bytes, machine.info.gpus
            self.total = plus(self.total, self._sizes[name])
            if room.cpus > 0 and not room.shortage:
                self._open[name] = room

    def why_refused(self, task: Task, machine: Machine) -> str | None:
        """Says why this machine does not take the task now."""
        spec = self._state.effective_spec(task)
        if reason := why_ineligible(self._state, spec, task, machine.id, machine.info):
            return reason
        room = self.rooms.get(machine.id)
        return room.why_full(spec) if room else ": ".join(self._state.status_of(machine))

    def suits(self, request: PendingRequest, node: Node) -> bool:
        state = self._state
        task = state.queue[cast(TaskId, request.key)]
        room = self.rooms[node.id]
        if room.shortage:
            return False
        return not why_ineligible(state, state.effective_spec(task), task, node.id, room.machine.info)

    def start(self, request: PendingRequest, nodes: Sequence[Node]) -> Sequence[Node]:
        task = self._state.queue[cast(TaskId, request.key)]
        rooms = scoring.choose(self._state, task, cast(Sequence[FreeCapacity], nodes), request.needs.nodes)
        if rooms:
            self._state.start(task, [room.id for room in rooms])
        for room in rooms:
            if room.cpus <= 0:
                self._open.pop(room.id, None)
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
