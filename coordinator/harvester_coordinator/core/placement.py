"""Which machine gets which task. Filters say why they refuse, and that is what `harvester why` prints."""

from collections.abc import Hashable
from dataclasses import dataclass

from msgspec.structs import replace

from harvester import requirement
from harvester.errors import Cause, Refusal
from harvester.model import Availability, EndedBy, JobSpec, MachineInfo, Saving, State, Way
from harvester.units import count, format_size
from harvester_coordinator.core.pool import Pool
from harvester_coordinator.core.records import Attempt, Machine, Move, Task

WASTED_EVICTIONS_MAX = 3


@dataclass
class Room:
    machine: Machine
    cpus: int
    memory_bytes: int
    gpus: int
    shortage: str

    def take(self, spec: JobSpec) -> None:
        self.cpus -= spec.cpus
        self.gpus -= spec.gpus
        self.memory_bytes -= spec.memory_bytes


def mismatch(spec: JobSpec, task: Task, machine: MachineInfo) -> str | None:
    """Why this machine could not run the task even if it were empty."""
    saved_with = (
        task.checkpoint.parcel.python if task.checkpoint and not (spec.python or spec.environment) else None
    )
    if spec.on not in (None, machine.name):
        return f"the job asks for {spec.on}"
    if spec.cpus > machine.cpus:
        return f"needs {spec.cpus} cpus, has {machine.cpus}"
    if spec.memory_bytes > machine.memory_bytes:
        return f"needs {format_size(spec.memory_bytes)}, has {format_size(machine.memory_bytes)}"
    if spec.gpus > machine.gpus:
        return f"needs {count(spec.gpus, 'GPU')}, has {machine.gpus}"
    if spec.network and not machine.network:
        return "needs the network, and the agent lacks --allow-network"
    if spec.platform not in (None, machine.platform):
        return f"the job holds code compiled for {spec.platform}, and this is {machine.platform}"
    if spec.require and not requirement.is_met(spec.require, machine):
        return f"does not meet --require {spec.require}"
    if task.platform not in (None, machine.platform):
        return f"the job started on {task.platform}, and this is {machine.platform}"
    if saved_with not in (None, machine.python):
        return f"the checkpoint needs Python {saved_with}, and this has {machine.python}"
    return None


class Planner:
    """The room that is left on each welcoming machine, as of one moment."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._rooms = {
            machine.id: self._room(machine)
            for machine in pool.machines.values()
            if pool.availability(machine)[0] is Availability.AVAILABLE
        }
        self._running = [(task, task.live) for lease in pool.leases.values() for task in lease.tasks.values()]
        for task, attempt in self._running:
            move = attempt and attempt.move
            room = move and self._rooms.get(move.destination)
            if move and room and pool.successor_of(task, move) not in pool.leases[move.destination].runs:
                room.take(pool.spec_of(task))

    def refusal(self, task: Task, machine: Machine) -> str | None:
        """Why this machine does not take the task now."""
        spec = self._pool.spec_of(task)
        if reason := mismatch(spec, task, machine.info):
            return reason
        if spec.os not in (None, machine.info.os) and self._fits_its_own_system(spec, task):
            return f"the job is from {spec.os}, and the pool has such a machine for it"
        if fault := self._pool.faults.get((task.job, task.index), {}).get(machine.id):
            return fault.reason
        if (room := self._rooms.get(machine.id)) is None:
            return ": ".join(self._pool.availability(machine))
        if room.shortage:
            return room.shortage
        if spec.gpus > room.gpus:
            return f"needs {count(spec.gpus, 'GPU')}, has {max(0, room.gpus)} that nobody is using"
        if spec.cpus > room.cpus:
            return f"needs {count(spec.cpus, 'cpu')}, has {max(0, room.cpus)} free"
        if spec.memory_bytes > room.memory_bytes:
            return (
                f"needs {format_size(spec.memory_bytes)}, has {format_size(max(0, room.memory_bytes))} free"
            )
        return None

    def place_all(self) -> None:
        """Starts the oldest tasks that fit, then offers what is left to tasks that wait frozen."""
        placed = []
        open_rooms = self._open_rooms()
        hopeless: set[Hashable] = set()
        for task in self._pool.queue:
            if not open_rooms:
                break
            if (shape := self._shape(task)) in hopeless:
                continue
            if room := self._choose(task, open_rooms):
                placed.append((task, room.machine))
                open_rooms = self._open_rooms()
            else:
                hopeless.add(shape)
        for task, machine in placed:
            self._issue(task, machine)
        for task, attempt in self._running:
            if attempt:
                self._review_move(task, attempt)

    def plan_move(self, task: Task, to: Machine | None, way: Way) -> None:
        attempt = task.live
        if attempt is None or not attempt.started or attempt.state is State.MOVING:
            raise Refusal(f"job {task.job} is {task.state}, so there is nothing to move", Cause.TOO_EARLY)
        run = self._pool.leases[attempt.machine].runs.get(self._pool.key_of(task, attempt))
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
            raise Refusal(f"{to.info.name} cannot take job {task.job}: {reason}")
        rooms = [room for room in self._open_rooms(attempt.machine) if to in (None, room.machine)]
        if not (room := self._choose(task, rooms)):
            raise Refusal(f"no other machine can take job {task.job} now; see `harvester machines`")
        self._pool.set_move(task, attempt, Move(room.machine.id, asked=True, way=way))

    def _fits_its_own_system(self, spec: JobSpec, task: Task) -> bool:
        """On another system a job can differ in silence, down to the ends of its lines."""
        alike = (machine.info for machine in self._pool.machines.values() if machine.info.os == spec.os)
        return not all(mismatch(spec, task, machine) for machine in alike)

    def _shape(self, task: Task) -> Hashable:
        """Tasks of one shape are refused by the same machines."""
        spec = self._pool.spec_of(task)
        needs = (
            spec.on,
            spec.require,
            spec.cpus,
            spec.memory_bytes,
            spec.gpus,
            spec.network,
            spec.platform,
            spec.os,
        )
        return (
            (task.job, task.index)
            if task.attempts or (task.job, task.index) in self._pool.faults or task.memory_bytes
            else needs
        )

    def _room(self, machine: Machine) -> Room:
        lease = self._pool.leases[machine.id]
        assert lease.report is not None
        report = lease.report
        room = Room(machine, report.free_cpus, report.free_memory_bytes, report.free_gpus, report.shortage)
        for task in lease.tasks.values():
            if task.live and self._pool.key_of(task, task.live) not in lease.runs:
                room.take(self._pool.spec_of(task))
        return room

    def _open_rooms(self, other_than: str | None = None) -> list[Room]:
        return [room for room in self._rooms.values() if room.cpus > 0 and room.machine.id != other_than]

    def _choose(self, task: Task, rooms: list[Room]) -> Room | None:
        """Takes room on the best machine that does not refuse."""
        last = task.attempts[-1] if task.attempts else None

        def score(room: Room) -> tuple[bool, bool, bool, int, int]:
            machine = room.machine
            return (
                bool(last and last.move and last.move.destination == machine.id),
                task.wasted_evictions >= WASTED_EVICTIONS_MAX and machine.info.dedicated,
                not (last and last.machine == machine.id and last.ended_by is not EndedBy.UNSAVED),
                -machine.info.gpus,  # They are better kept for jobs that need them.
                room.cpus,
            )

        best = max((room for room in rooms if not self.refusal(task, room.machine)), key=score, default=None)
        if best is not None:
            best.take(self._pool.spec_of(task))
        return best

    def _issue(self, task: Task, machine: Machine) -> None:
        self._pool.issue(task, machine.id, *self._number_an_attempt(task, machine.id))

    def _number_an_attempt(self, task: Task, machine: str) -> tuple[int, str]:
        """With the boot of the agent that it is for."""
        report = self._pool.leases[machine].report
        assert report is not None
        task.attempts_issued += 1
        return task.attempts_issued, report.boot

    def _review_move(self, task: Task, attempt: Attempt) -> None:
        pool = self._pool
        run = pool.leases[attempt.machine].runs.get(pool.key_of(task, attempt))
        wants_to_go = bool(run and (run.parked or run.seeks))
        if attempt.move:
            self._call_off_if_pointless(task, attempt, attempt.move, stays=bool(run) and not wants_to_go)
        if (
            wants_to_go
            and not attempt.move
            and (room := self._choose(task, self._open_rooms(attempt.machine)))
        ):
            pool.set_move(task, attempt, Move(room.machine.id, asked=False))
        if attempt.move and run and run.seeks:
            self._prepare(task, attempt, attempt.move)

    def _call_off_if_pointless(self, task: Task, attempt: Attempt, move: Move, *, stays: bool) -> None:
        is_closed = self._is_closed(move.destination)
        if is_closed and move.asked:
            task.tell("the move is called off: its destination no longer takes guests")
        if is_closed or (stays and not move.asked):
            self._pool.set_move(task, attempt, None)

    def _prepare(self, task: Task, attempt: Attempt, move: Move) -> None:
        if not move.successor and move.way is not Way.DISK and (room := self._rooms.get(move.destination)):
            successor, boot = self._number_an_attempt(task, move.destination)
            self._pool.set_move(task, attempt, replace(move, successor=successor, boot=boot))
            task.tell(f"copying to {room.machine.info.name} while it runs")

    def _is_closed(self, machine: str) -> bool:
        """After a restart of ours, a machine has a whole lease in which to report."""
        lease = self._pool.leases.get(machine)
        return machine not in self._rooms and not (lease and lease.report is None and not lease.expired)
