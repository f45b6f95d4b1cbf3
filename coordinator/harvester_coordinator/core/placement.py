"""Which machine gets which task. A site's own machines come first, and then those that it has borrowed."""

from collections.abc import Hashable

from msgspec.structs import replace

from harvester.errors import Cause, Refusal
from harvester.model import Availability, Saving, State, Way
from harvester_coordinator.core.fit import Room, choose, objection
from harvester_coordinator.core.outflow import Outflow
from harvester_coordinator.core.pool import Demand, Pool
from harvester_coordinator.core.records import Attempt, Machine, Move, Task


class Planner:
    """The room that is left on each welcoming machine, as of one moment."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._rooms = {
            machine.id: self._room(machine)
            for machine in pool.machines.values()
            if pool.availability(machine)[0] is Availability.AVAILABLE
        }
        self._running = [
            (task, task.live) for lease in pool.leases.values() for task in lease.tasks.values() if task.live
        ]
        for task, attempt in self._running:
            room = (move := attempt.move) and self._rooms.get(move.destination)
            if move and room and pool.successor_of(task, move) not in pool.leases[move.destination].runs:
                room.take(pool.spec_of(task))

    def refusal(self, task: Task, machine: Machine) -> str | None:
        """Why this machine does not take the task now."""
        spec, room = self._pool.spec_of(task), self._rooms.get(machine.id)
        return objection(self._pool, spec, task, machine.id, machine.info) or (
            room.lack(spec) if room else ": ".join(self._pool.availability(machine))
        )

    def place_all(self, *, may_send_out: bool) -> None:
        """Starts the oldest tasks that fit, then offers what is left to tasks that wait frozen."""
        pool = self._pool
        self._place_queue()
        stranded = [task for task, attempt in self._running if self._is_stranded(task, attempt)]
        if may_send_out and (pool.elsewhere.peers.sites or (pool.queue and self._open_rooms())):
            pool.demand = Outflow(pool, self._rooms, stranded, self._running).review()
        elif may_send_out:
            pool.demand = Demand()
        for task, attempt in self._running:
            if attempt.move and (run := pool.run_of(task, attempt)) and run.seeks:
                self._prepare(task, attempt, attempt.move)

    def plan_move(self, task: Task, to: Machine | None, way: Way) -> None:
        attempt = task.live
        if attempt is None or not attempt.started or attempt.state is State.MOVING:
            raise Refusal(f"job {task.job} is {task.state}, so there is nothing to move", Cause.TOO_EARLY)
        run = self._pool.run_of(task, attempt)
        if run is None or not run.savable:
            raise Refusal(
                f"job {task.job} cannot be saved, so moving it would lose its work; "
                "it needs to be a Python script, with no wrapper around it, or to use --checkpoint files",
                Cause.TOO_EARLY,
            )
        if way is Way.PRECOPY and self._pool.spec_of(task).saving is Saving.FILES:
            raise Refusal(f"job {task.job} must stop to save its own files, so it can move only by disk")
        if (move := attempt.move) and (to is None or to.id == move.destination):
            self._pool.set_move(task, attempt, replace(move, asked=True, way=way))  # It has its room there.
            return
        if to is not None and to.id == attempt.machine:
            raise Refusal(f"job {task.job} is already on {to.info.name}")
        if to is not None and (reason := self.refusal(task, to)):
            raise Refusal(f"{to.info.name} cannot take job {task.job}: {reason}", Cause.NO_ROOM)
        rooms = [room for room in self._rooms.values() if to in (None, room.machine)]
        others = [room for room in rooms if room.machine.id != attempt.machine]
        own = (room for room in others if not room.machine.lender)
        if not (room := choose(self._pool, task, own) or choose(self._pool, task, others)):
            raise Refusal(
                f"no other machine can take job {task.job} now; see `harvester machines`", Cause.NO_ROOM
            )
        self._pool.set_move(task, attempt, Move(room.machine.id, asked=True, way=way))

    def _room(self, machine: Machine) -> Room:
        pool, lease = self._pool, self._pool.leases[machine.id]
        report = lease.report
        assert report is not None
        is_unheard = pool.policies.information.trusts_only_answers and machine.id in pool.poll.unanswered
        shortage = "it has not answered the last poll" if is_unheard else report.shortage
        free = report.free_cpus, report.free_memory_bytes, report.free_gpus
        room = Room(machine, *free, shortage, report.forecast, lease.offered_at, report.keepsakes)
        for task in lease.tasks.values():
            if task.live and pool.key_of(task, task.live) not in lease.runs:
                room.take(pool.spec_of(task))
        return room

    def _open_rooms(self) -> list[Room]:
        return [room for room in self._rooms.values() if room.cpus > 0]

    def _place_queue(self) -> None:
        placed = []
        open_rooms = self._open_rooms()
        hopeless: set[Hashable] = set()
        for task in self._pool.queue:
            if not open_rooms:
                break
            if (shape := self._pool.shape_of(task)) in hopeless:
                continue
            move = task.attempts[-1].move if task.attempts else None
            bound_for = move and move.destination
            rooms = (room for room in open_rooms if not room.machine.lender or room.machine.id == bound_for)
            if room := choose(self._pool, task, rooms):
                placed.append((task, room.machine.id))
                open_rooms = self._open_rooms()
            else:
                hopeless.add(shape)
        for task, machine in placed:
            self._pool.issue(task, machine, *self._pool.number_an_attempt(task, machine))

    def _is_stranded(self, task: Task, attempt: Attempt) -> bool:
        """Whether it wants to leave, even after it has been offered the site's own machines."""
        run = self._pool.run_of(task, attempt)
        wants_to_go = bool(run and (run.parked or run.seeks))
        if attempt.move:
            self._call_off_if_pointless(task, attempt, attempt.move, stays=bool(run) and not wants_to_go)
        if not wants_to_go or attempt.move:
            return False
        own = (room for room in self._open_rooms() if not room.machine.lender)
        if room := choose(self._pool, task, (room for room in own if room.machine.id != attempt.machine)):
            self._pool.set_move(task, attempt, Move(room.machine.id, asked=False))
        return room is None

    def _call_off_if_pointless(self, task: Task, attempt: Attempt, move: Move, *, stays: bool) -> None:
        is_closed = self._is_closed(move.destination)
        if is_closed and move.asked:
            task.tell("the move is called off: its destination no longer takes guests")
        if is_closed or (stays and not move.asked):
            self._pool.set_move(task, attempt, None)

    def _prepare(self, task: Task, attempt: Attempt, move: Move) -> None:
        if not move.successor and move.way is not Way.DISK and (room := self._rooms.get(move.destination)):
            successor, boot = self._pool.number_an_attempt(task, move.destination)
            self._pool.set_move(task, attempt, replace(move, successor=successor, boot=boot))
            task.tell(f"copying to {room.machine.info.name} while it runs")

    def _is_closed(self, machine: str) -> bool:
        """After a restart of ours, a machine has a whole lease in which to report."""
        lease = self._pool.leases.get(machine)
        return machine not in self._rooms and not (lease and lease.report is None and not lease.expired)
