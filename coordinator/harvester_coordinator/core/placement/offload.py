"""Plans for the work that a site's own machines have not taken: how much leaves, and where it goes."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple, cast

from msgspec.structs import replace

from harvester.model import State
from harvester_coordinator.core.placement import able_machines, scoring
from harvester_coordinator.core.placement.cluster_view import ClusterView
from harvester_coordinator.core.placement.filters import FreeCapacity, why_ineligible
from harvester_coordinator.core.state.records import Attempt, Move, Rank, Task, TaskId
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import Demand
from harvester_coordinator.policies import Load, Movable

_GROUPS_MAX = 1024
_CONSIDERED_MAX = 64
"""Only this many waiting tasks of one request group are considered. The later ones are just counted."""
_RUNNING_CONSIDERED_MAX = 256
"""The selection policy is offered only this many running tasks, which are the last to have started."""


class _Fit(NamedTuple):
    here: bool
    """One of the site's own available machines could run the task."""
    elsewhere: bool
    """A machine that could be borrowed could run it."""


class OffloadPlanner:
    """Applies the transfer and selection policies once. `stranded` tasks are running, and want to leave."""

    def __init__(self, state: SiteState, cluster: ClusterView, stranded: list[Task]) -> None:
        self._state = state
        self._cluster = cluster
        self._rooms = cluster.rooms
        self._fits: dict[Hashable, _Fit] = {}
        self._to_offload: list[Task] = []
        self._waiting: dict[TaskId, Task] = {}
        self._misfits: dict[TaskId, Task] = {}
        """Only another site could run these tasks now."""
        self._turns: dict[TaskId, tuple[int, int]] = {}
        """This orders the tasks so that request groups take turns, in the scheduler's order."""
        self._more_waiting_cpus = 0
        self._more_misfit_cpus = 0
        for number, (first, more) in enumerate(self._groups(stranded)):
            fit = self._fit_of(first[0])
            tasks = {task.id: task for task in first}
            self._turns |= {name: (place, number) for place, name in enumerate(tasks)}
            if fit.here:
                self._waiting |= tasks
                self._more_waiting_cpus += more * self._cpus_of(first[:1])
            elif fit.elsewhere:
                self._misfits |= tasks
                self._more_misfit_cpus += more * self._cpus_of(first[:1])

    def review(self) -> Demand:
        """Starts tasks on machines that are already borrowed, and notes those for which more are needed."""
        load = self._load()
        for task in self._in_turn(self._misfits):  # No threshold holds these back.
            self._offload(task)
        surplus = self._state.policies.transfer.surplus(load, load + self._state.remote_sites.load)
        for movable, task in self._selected() if surplus > 0 else ():
            has_left = self._make_way(task) if movable.is_running else self._offload(task)
            if has_left:
                surplus -= movable.cpus
                if surplus <= 0 or movable.is_running:
                    break
        return self.demand()

    def demand(self) -> Demand:
        misfit_cpus = self._cpus_of(self._misfits.values()) + self._more_misfit_cpus
        return Demand(self._load(), misfit_cpus, self._to_offload, self._one_of_each_shape())

    def _groups(self, stranded: list[Task]) -> Iterator[tuple[list[Task], int]]:
        """Yields the first tasks of each request group, and how many more it has."""
        state = self._state
        yield from (([task], 0) for task in stranded)
        for group in dict.fromkeys(islice(state.scheduler.waiting.order(state.now), _GROUPS_MAX)):
            if not state.scheduler.why_blocked(group.needs):
                first = [state.queue[cast(TaskId, each.key)] for each in group.requests[:_CONSIDERED_MAX]]
                yield first, len(group.requests) - len(first)

    def _in_turn(self, tasks: dict[TaskId, Task]) -> list[Task]:
        return [tasks[name] for name in sorted(tasks, key=self._turns.__getitem__)]

    def _one_of_each_shape(self) -> list[Task]:
        return list({self._state.resource_request(task): task for task in self._waiting.values()}.values())

    def _cpus_of(self, tasks: Iterable[Task]) -> int:
        return sum(self._state.jobs[task.job].spec.cpus for task in tasks)

    def _load(self) -> Load:
        cpus = int(self._cluster.total[0])
        busy = cpus - self._cluster.free_cpus
        return Load(cpus, max(0, busy), self._cpus_of(self._waiting.values()) + self._more_waiting_cpus)

    def _fit_of(self, task: Task) -> _Fit:
        needs = self._state.resource_request(task)
        if needs not in self._fits:
            own = able_machines.own_among(self._state, task, self._cluster.nodes)
            self._fits[needs] = _Fit(here=self._fits_any(task, own), elsewhere=self._fits_elsewhere(task))
        return self._fits[needs]

    def _fits_elsewhere(self, task: Task) -> bool:
        if isinstance(task.role, Rank):  # A gang keeps to its own site.
            return False
        could_borrow = able_machines.could_borrow_for(self._state, task)
        return could_borrow or self._fits_any(task, self._cluster.borrowed.values())

    def _fits_any(self, task: Task, rooms: Iterable[FreeCapacity]) -> bool:
        spec = self._state.effective_spec(task)
        return not all(why_ineligible(self._state, spec, task, room.id, room.machine.info) for room in rooms)

    def _selected(self) -> Iterator[tuple[Movable, Task]]:
        """Yields the tasks that the selection policy would send away, in its order."""
        tasks = {self._movable(task, is_running=False): task for task in self._in_turn(self._waiting)}
        tasks |= {self._movable(task, is_running=True): task for task in self._running_candidates()}
        return ((each, tasks[each]) for each in self._state.policies.selection.choose(list(tasks)))

    def _movable(self, task: Task, *, is_running: bool) -> Movable:
        job = self._state.jobs[task.job]
        return Movable(
            user=job.user_name, cpus=job.spec.cpus, is_running=is_running, bulk_bytes=task.bulk_bytes
        )

    def _running_candidates(self) -> list[Task]:
        """Running tasks are moved one at a time, so there are none to choose while one is moving."""
        state = self._state
        is_one_moving = any(
            task.live and task.live.move and task.live.move.asked for task in state.migrating.values()
        )
        if is_one_moving or not state.policies.selection.takes_running:
            return []
        newest = (cast(TaskId, key) for key in reversed(state.scheduler.allocations))
        running = (state.tasks[job][index] for job, index in newest)
        movable = (task for task in running if task.live and self._may_move(task, task.live))
        return list(islice(movable, _RUNNING_CONSIDERED_MAX))[::-1]

    def _may_move(self, task: Task, attempt: Attempt) -> bool:
        room = self._rooms.get(attempt.machine)
        is_leaving = task.cancelling or attempt.eviction or task.id in self._state.migrating
        if room is None or room.machine.lender or is_leaving or attempt.state is not State.RUNNING:
            return False
        return self._state.scheduler.allocations[task.id].can_be_saved

    def _offload(self, task: Task, *, asked: bool = False) -> bool:
        """Sends a task to a borrowed machine, or notes that it needs one. Returns False if it must stay."""
        state = self._state
        attempt = task.live
        if not self._fit_of(task).elsewhere:
            return False
        if attempt is None and state.scheduler.why_blocked(state.resource_request(task)):
            return False
        borrowed = self._cluster.borrowed_rooms_for(task)
        rooms = (room for room in borrowed if not attempt or room.id != attempt.machine)
        if not (chosen := scoring.choose(state, task, rooms)):
            self._to_offload.append(task)
            return True
        self._waiting.pop(task.id, None)
        self._misfits.pop(task.id, None)
        if attempt:
            state.set_move(task, Move(chosen[0].id, asked))
        else:
            state.start(task, [chosen[0].id])
        return True

    def _make_way(self, task: Task) -> bool:
        """Moves a running task. While others wait, that is done only if one can then start in its place."""
        attempt = task.live
        assert attempt is not None
        if blocked := self._one_of_each_shape():
            if not any(self._would_start(each, task, self._rooms[attempt.machine]) for each in blocked):
                return False
            rooms = (
                room
                for room in self._cluster.open_rooms_for(task)
                if room.id != attempt.machine and not self._state.scheduler.request_keeping(room.id)
            )
            if chosen := scoring.choose(self._state, task, rooms):
                self._state.set_move(task, Move(chosen[0].id, asked=True))
                return True
        return self._offload(task, asked=True)

    def _would_start(self, waiting: Task, running: Task, room: FreeCapacity) -> bool:
        keeping = self._state.scheduler.request_keeping(room.id)
        if keeping and keeping.needs != self._state.resource_request(waiting):
            return False
        wanted = self._state.effective_spec(waiting)
        freed = self._state.effective_spec(running)
        extra = replace(
            wanted,
            cpus=wanted.cpus - freed.cpus,
            memory_bytes=wanted.memory_bytes - freed.memory_bytes,
            gpus=wanted.gpus - freed.gpus,
        )
        if wanted.nodes > 1 or room.why_full(extra):
            return False
        return self._fits_any(waiting, [room])
