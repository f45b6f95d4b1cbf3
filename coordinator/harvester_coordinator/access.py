"""Which jobs and chunks a member may reach."""

from harvester.errors import Cause, Refusal
from harvester.model import Role, RunKey, home_id
from harvester.units import format_duration
from harvester_checkpoint.blobs import Blob
from harvester_coordinator.attestation import Member
from harvester_coordinator.core.home import Home
from harvester_coordinator.core.pool import Pool
from harvester_coordinator.core.records import Job, Task
from harvester_coordinator.register import Register
from harvester_coordinator.vault import Scope

ADMIN = (Role.ADMIN,)
SITES = (Role.ADMIN, Role.COORDINATOR)
USERS = (*SITES, Role.USER)
AGENTS = (*SITES, Role.AGENT)
ANYONE = tuple(Role)


class Access:
    def __init__(self, home: Home, register: Register) -> None:
        self._home, self._pool, self._register = home, home.pool, register

    def job(self, member: Member, name: str) -> Job:
        jobs = self._pool.jobs
        if name == "last":
            job = next((job for job in reversed(jobs.values()) if job.user == member.key), None)
        else:
            job = jobs.get(name) or self._pool.by_key.get((member.key, name))
        if job is None or not may_see(member, job):
            raise Refusal(
                f"you have no job {name!r}; `harvester jobs` lists them, "
                f"and finished ones are kept for {format_duration(self._home.keep_for_s)}"
            )
        return job

    def task(self, member: Member, run: RunKey) -> Task:
        if not (task := self._pool.live_task(run, member.key)):
            raise Refusal(f"attempt {run} is not this machine's to run", Cause.DENIED)
        return task

    def scope(self, member: Member, run: RunKey | None, task: Task | None = None) -> Scope:
        if run is None:
            require_role(member, USERS)
            home = member.site if member.role is Role.USER else home_id(bytes.fromhex(member.key))
            if home != self._pool.home and member.role is not Role.ADMIN:
                raise Refusal(f"{member.name} belongs to another site, and must submit there", Cause.DENIED)
            return Scope(member.key)
        job = self._pool.jobs[(task := task or self.task(member, run)).job]
        calls = self._register.calls(job.id, task.hand) if job.spec.takes_calls else ()
        shared = dict.fromkeys(blob for call in calls for blob in call.shared)
        return Scope(job.user, run, (*inputs_of(job), *parcels_of(self._pool, task), *shared))


def inputs_of(job: Job) -> list[Blob]:
    return [job.spec.inputs, *(blob for each in job.inherited for blob in (each.inputs, each.files))]


def parcels_of(pool: Pool, task: Task) -> list[Blob]:
    parcels = [kept.parcel for kept in (*task.checkpoints, task.result) if kept]
    if task.live:
        parcels += (each.parcel for each in pool.sealed.get(pool.key_of(task, task.live), []))
    return [parcel.manifest for parcel in parcels]


def may_see(member: Member, job: Job) -> bool:
    return job.user == member.key or member.role is Role.ADMIN


def require_role(member: Member, roles: tuple[Role, ...]) -> None:
    if member.role not in roles:
        needed = "the pool's admin" if roles in (ADMIN, SITES) else f"the role {roles[-1]}"
        raise Refusal(f"that takes {needed}, and {member.name} has the role {member.role}", Cause.DENIED)
