"""A coordinator as the home of its jobs: what each event means for them."""

from msgspec.structs import replace

from harvester import requirement
from harvester.errors import Refusal
from harvester.model import EndedBy, Ending, JobSpec, State, Way, check_command
from harvester.units import format_duration
from harvester_coordinator.core import events, reports
from harvester_coordinator.core.endings import end_attempt
from harvester_coordinator.core.events import Action, Event, Send
from harvester_coordinator.core.placement import Planner
from harvester_coordinator.core.pool import Pool
from harvester_coordinator.core.records import Job, Task

UNFINISHED_JOBS_MAX = 100_000
_ID_LENGTH = 8
_HEARTBEAT_S = 30.0
_HEARTBEATS_MAX = 20
"""In one lease."""


class Home:
    def __init__(self, pool: Pool, *, lost_after_s: float, keep_for_s: float) -> None:
        self.pool = pool
        self.lost_after_s = lost_after_s
        self.keep_for_s = keep_for_s
        self._heartbeat_s = max(min(lost_after_s / 4, _HEARTBEAT_S), lost_after_s / _HEARTBEATS_MAX)
        self._jobs_numbered = max((job.number for job in pool.jobs.values()), default=0)

    def place(self, now: float) -> None:
        pool = self.pool
        is_polling = pool.poll.advance(now, self._ask_machines, in_need=bool(pool.queue))
        if pool.needs_placing and (pool.policies.location.is_hasty or not is_polling):
            Planner(pool).place_all(may_send_out=not is_polling)
            pool.needs_placing = is_polling

    def _ask_machines(self) -> list[str]:
        leases = ((machine.id, self.pool.leases[machine.id]) for machine in self.pool.own_machines())
        asked = [machine for machine, lease in leases if lease.report and not lease.expired]
        self.pool.due_orders |= dict.fromkeys(asked)
        return asked

    def take_actions(self, now: float) -> list[Action]:
        pool = self.pool
        due, pool.due_orders = pool.due_orders, {}
        orders = ((machine, reports.orders_for(pool, machine, self._heartbeat_s, now)) for machine in due)
        return pool.take_changes() + [Send(machine, order) for machine, order in orders if order]

    def apply(self, event: Event, now: float) -> None:
        pool = self.pool
        match event:
            case events.Submitted():
                self._submit(event)
            case events.Reported(machine, report):
                reports.absorb(pool, machine, report, now)
            case events.Sealed(run, parcel):
                if pool.live_task(run) and parcel not in pool.sealed.get(run, []):
                    pool.sealed[run] = [*pool.sealed.get(run, [])[-1:], parcel]
            case events.Cancelled(job):
                self._cancel(job, now)
            case events.Released(job, restart):
                self._release(job, restart)
            case events.Forgotten(job):
                if job not in pool.finished:
                    raise Refusal(f"job {job} has not ended; cancel it first")
                pool.remove_job(pool.jobs[job])
            case events.MoveAsked(job, to, way):
                self._move(job, to, way)
            case events.Drained(name, draining):
                self._drain(name, draining)
            case events.Revoked(member):
                self._expel(member, now)
            case events.Tick():
                self._expire_leases(now)
                self._expire_faults(now)
                self._expire_jobs(now)

    def _submit(self, event: events.Submitted) -> None:
        pool = self.pool
        if (event.user, event.key) in pool.by_key:
            return
        check_command(event.spec.command, event.spec.env)
        if event.spec.require is not None:
            requirement.parse(event.spec.require)
        if len(pool.jobs) - len(pool.finished) >= UNFINISHED_JOBS_MAX:
            raise Refusal(f"the pool is at its limit of {UNFINISHED_JOBS_MAX} unfinished jobs; submit later")
        prefixes = (event.key[:length] for length in range(_ID_LENGTH, len(event.key) + 1))
        if not (job_id := next((prefix for prefix in prefixes if prefix not in pool.jobs), None)):
            raise Refusal("that submission key is taken")
        self._jobs_numbered += 1
        spec = self._with_the_sites_defaults(event.spec)
        job = Job(job_id, self._jobs_numbered, event.user, event.user_name, event.key, spec, event.wall_time)
        task = Task(job_id, 0)
        pool.add_job(job, [task])
        pool.store(job)
        pool.store(task)

    def _with_the_sites_defaults(self, spec: JobSpec) -> JobSpec:
        policies = self.pool.policies
        if spec.checkpoint_every_s is None:
            spec = replace(spec, checkpoint_every_s=policies.checkpoint_every_s)
        return replace(spec, migrate=policies.migrate) if spec.migrate is Way.AUTO else spec

    def _drain(self, name: str, draining: bool) -> None:
        if (machine := self.pool.machine_named(name)).lender:
            raise Refusal(f"{name} is at another site, and only its own coordinator can drain it")
        machine.draining = draining
        self.pool.store(machine)
        self.pool.due_orders[machine.id] = None
        self.pool.needs_placing = True

    def _cancel(self, job: str, now: float) -> None:
        for task in self.pool.tasks[job]:
            if attempt := task.live:
                task.cancelling = True
                self.pool.store(task)
                self.pool.due_orders[attempt.machine] = None
            elif task.outcome is None:
                self.pool.dequeue(task)
                self.pool.finish(task, State.CANCELLED, "cancelled", now)

    def _release(self, job: str, restart: bool) -> None:
        if not (held := [task for task in self.pool.tasks[job] if task.held]):
            raise Refusal(f"job {job} is not held")
        for task in held:
            task.held, task.checkpoints = "", [] if restart else task.checkpoints
            task.tell("released, to start again" if restart else "released, to try its checkpoint again")
            self.pool.enqueue(task)
            self.pool.store(task)

    def _move(self, job: str, to: str | None, way: Way) -> None:
        destination = None if to is None else self.pool.machine_named(to)
        task = self.pool.tasks[job][0]
        if task.outcome:
            raise Refusal(f"job {job} is {task.outcome}, so there is nothing to move")
        Planner(self.pool).plan_move(task, destination, way)

    def _expel(self, member: str, now: float) -> None:
        pool = self.pool
        if member in pool.machines:
            for task in list(pool.leases[member].tasks.values()):
                end_attempt(pool, task, Ending(EndedBy.LOST, detail="the machine was revoked"), now)
            for task in (task for lease in pool.leases.values() for task in lease.tasks.values()):
                if task.live and task.live.move and task.live.move.destination == member:
                    task.tell("the move is called off: its destination was revoked")
                    pool.set_move(task, task.live, None)
            pool.erase(pool.machines.pop(member))
            del pool.leases[member]
            pool.poll.unanswered.discard(member)
            pool.needs_placing = True
        for job in pool.jobs.values():
            if job.user == member:
                self._cancel(job.id, now)

    def _expire_leases(self, now: float) -> None:
        for lease in self.pool.leases.values():
            if lease.expired or now - lease.heard_at < self.lost_after_s:
                continue
            lease.expired = self.pool.needs_placing = True
            silent = Ending(EndedBy.LOST, detail=f"silent for {format_duration(self.lost_after_s)}")
            for task in list(lease.tasks.values()):
                task.attempts[-1].adoptable = True
                end_attempt(self.pool, task, silent, now)

    def _expire_faults(self, now: float) -> None:
        for faults in self.pool.faults.values():
            for machine in [machine for machine, fault in faults.items() if fault.until <= now]:
                del faults[machine]
                self.pool.needs_placing = True

    def _expire_jobs(self, now: float) -> None:
        while job := next(iter(self.pool.finished.values()), None):
            if now - (job.finished_at or 0) < self.keep_for_s:
                break
            self.pool.remove_job(job)
