"""The work that a site's own machines have not taken: how much of it leaves, which tasks, and for where."""

from collections.abc import Hashable, Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from harvester.model import MachineInfo, State
from harvester_coordinator.core.fit import Room, choose, objection
from harvester_coordinator.core.pool import Demand, Pool, TaskId
from harvester_coordinator.core.records import Attempt, Move, Task
from harvester_coordinator.policies import Load, Movable

_CONSIDERED_MAX = 64
"""Waiting tasks of one shape. The later ones are only counted."""


class Outflow:
    def __init__(
        self, pool: Pool, rooms: dict[str, Room], stranded: list[Task], running: list[tuple[Task, Attempt]]
    ) -> None:
        self._pool, self._rooms, self._running = pool, rooms, running
        self._borrowed = [room for room in rooms.values() if room.machine.lender and room.cpus > 0]
        self._fits: dict[Hashable, tuple[bool, bool]] = {}
        self._leavers: list[Task] = []
        self._waiting: dict[TaskId, Task] = {}
        self._misfits: dict[TaskId, Task] = {}
        self._more_waiting_cpus = self._more_misfit_cpus = 0
        for alike in (*([task] for task in stranded), *pool.queued_alike.values()):
            fits_here, fits_elsewhere = self._where_it_fits(alike[0])
            first = {(task.job, task.index): task for task in alike[:_CONSIDERED_MAX]}
            more_cpus = (len(alike) - len(first)) * self._cpus_of(alike[:1])
            if fits_here:
                self._waiting |= first
                self._more_waiting_cpus += more_cpus
            elif fits_elsewhere:
                self._misfits |= first
                self._more_misfit_cpus += more_cpus

    def review(self) -> Demand:
        pool, load = self._pool, self._load()
        for task in sorted(self._misfits.values(), key=pool.age):  # No threshold holds these back.
            self._send_out(task)
        surplus = pool.policies.transfer.surplus(load, load + pool.elsewhere.load)
        for movable, task in self._selected() if surplus > 0 else ():
            if self._make_way(task) if movable.is_running else self._send_out(task):
                surplus -= movable.cpus
                if surplus <= 0 or movable.is_running:
                    break
        misfit_cpus = self._cpus_of(self._misfits.values()) + self._more_misfit_cpus
        return Demand(self._load(), misfit_cpus, self._leavers, self._claimants())

    def _claimants(self) -> list[Task]:
        return list({self._pool.shape_of(task): task for task in self._waiting.values()}.values())

    def _cpus_of(self, tasks: Iterable[Task]) -> int:
        return sum(self._pool.jobs[task.job].spec.cpus for task in tasks)

    def _load(self) -> Load:
        own = [room for room in self._rooms.values() if not room.machine.lender]
        cpus = sum(room.machine.info.cpus for room in own)
        busy = cpus - sum(max(0, room.cpus) for room in own)
        return Load(cpus, max(0, busy), self._cpus_of(self._waiting.values()) + self._more_waiting_cpus)

    def _where_it_fits(self, task: Task) -> tuple[bool, bool]:
        """On a machine of the site's own that welcomes guests, and on one that could be borrowed."""
        pool = self._pool
        if (shape := pool.shape_of(task)) not in self._fits:
            own = ((name, room.machine.info) for name, room in self._rooms.items() if not room.machine.lender)
            others = ((machine, hearsay.listing.info) for (_, machine), hearsay in pool.borrowable())
            lent = ((room.machine.id, room.machine.info) for room in self._borrowed)
            self._fits[shape] = self._fits_any(task, own), self._fits_any(task, chain(lent, others))
        return self._fits[shape]

    def _fits_any(self, task: Task, machines: Iterable[tuple[str, MachineInfo]]) -> bool:
        spec = self._pool.spec_of(task)
        return not all(objection(self._pool, spec, task, machine, info) for machine, info in machines)

    def _selected(self) -> Iterator[tuple[Movable, Task]]:
        """Running tasks go one at a time."""
        pool = self._pool
        is_moving = any(attempt.move and attempt.move.asked for _, attempt in self._running)
        running = (
            [] if is_moving else [task for task, attempt in self._running if self._may_move(task, attempt)]
        )
        tasks = {
            Movable(
                user=pool.jobs[task.job].user_name,
                cpus=pool.jobs[task.job].spec.cpus,
                is_running=is_running,
                bulk_bytes=task.bulk_bytes,
            ): task
            for is_running, group in ((False, sorted(self._waiting.values(), key=pool.age)), (True, running))
            for task in group
        }
        return ((each, tasks[each]) for each in pool.policies.selection.choose(list(tasks)))

    def _may_move(self, task: Task, attempt: Attempt) -> bool:
        run, room = self._pool.run_of(task, attempt), self._rooms.get(attempt.machine)
        is_settled = attempt.state is State.RUNNING and not (attempt.move or task.cancelling)
        can_be_saved = bool(run and run.savable and not (run.seeks or run.failed_saves))
        return is_settled and can_be_saved and room is not None and not room.machine.lender

    def _send_out(self, task: Task, *, asked: bool = False) -> bool:
        """False if no other site could ever run it."""
        pool, attempt = self._pool, task.live
        rooms = (room for room in self._borrowed if not attempt or room.machine.id != attempt.machine)
        if (room := choose(pool, task, rooms)) is None:
            self._leavers += [task] if (could_leave := self._where_it_fits(task)[1]) else []
            return could_leave
        for group in (self._waiting, self._misfits):
            group.pop((task.job, task.index), None)
        if attempt:
            pool.set_move(task, attempt, Move(room.machine.id, asked))
        else:
            pool.issue(task, room.machine.id, *pool.number_an_attempt(task, room.machine.id))
        return True

    def _make_way(self, task: Task) -> bool:
        """While tasks wait, a running one moves only if one of them can then start in its place."""
        pool, attempt = self._pool, task.live
        assert attempt is not None
        if blocked := self._claimants():
            if not any(self._would_start(each, task, self._rooms[attempt.machine]) for each in blocked):
                return False
            own = (room for room in self._rooms.values() if not room.machine.lender)
            if room := choose(pool, task, (room for room in own if room.machine.id != attempt.machine)):
                pool.set_move(task, attempt, Move(room.machine.id, asked=True))
                return True
        return self._send_out(task, asked=True)

    def _would_start(self, waiting: Task, running: Task, room: Room) -> bool:
        wanted, freed = self._pool.spec_of(waiting), self._pool.spec_of(running)
        more = replace(
            wanted,
            cpus=wanted.cpus - freed.cpus,
            memory_bytes=wanted.memory_bytes - freed.memory_bytes,
            gpus=wanted.gpus - freed.gpus,
        )
        return not room.lack(more) and self._fits_any(waiting, [(room.machine.id, room.machine.info)])
