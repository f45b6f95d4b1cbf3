"""Decides which jobs and chunks a member may reach."""

import time

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.units import format_duration
from harvester.model import AttemptKey, Calls, Role, home_id
from harvester_coordinator.api.context import Api
from harvester_coordinator.core.state.records import Deletion, DeletionCause, Job, Task
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.storage.chunks import Scope

ADMIN = (Role.ADMIN,)
SITES = (Role.ADMIN, Role.COORDINATOR)
USERS = (*SITES, Role.USER)
AGENTS = (*SITES, Role.AGENT)
ANYONE = tuple(Role)


def find_job(api: Api, member: Member, name: str) -> Job:
    """Returns the job that `look_up` finds. If there is none, or it was deleted, that is raised."""
    job = look_up(api, member, name)
    if job is None:
        raise RequestError(f"you have no job {name!r}; `harvester jobs` lists them", ErrorCode.NOT_FOUND)
    if isinstance(job, Deletion):
        raise RequestError(_describe(job, api.views.keep_for_s), ErrorCode.NOT_FOUND)
    return job


def look_up(api: Api, member: Member, name: str) -> Job | Deletion | None:
    """Finds a job that the member may see by its id, its submission's key, its number, or as "last"."""
    if name == "last":
        return _last_job(api, member)
    views = api.views
    candidates = [views.jobs.get(name), views.job_by_key(member.key, name), views.deletion_of(name)]
    # An id may be all digits too. With a leading zero it is never taken for a number.
    if name.isascii() and name.isdecimal() and not name.startswith("0"):
        candidates.append(views.job_by_number(int(name)))
    return next((job for job in candidates if job and may_see(member, job)), None)


def live_task(api: Api, member: Member, key: AttemptKey) -> Task:
    """Returns the task, if this is its live attempt and runs on the member's machine."""
    if not (task := api.views.live_task(key, member.key)):
        raise RequestError(f"attempt {key} is not this machine's to run", ErrorCode.DENIED)
    return task


def scope_of(api: Api, member: Member, key: AttemptKey | None, task: Task | None = None) -> Scope:
    """Returns the chunks that a member may reach: an attempt's if one is named, and otherwise their own."""
    views = api.views
    if key is None:
        require_role(member, USERS)
        home = member.site if member.role is Role.USER else home_id(bytes.fromhex(member.key))
        if home != views.site.id and member.role is not Role.ADMIN:
            raise RequestError(
                f"{member.name} belongs to another site, and must submit there", ErrorCode.DENIED
            )
        return Scope(member.key)
    task = task or live_task(api, member, key)
    job = views.jobs[task.job]
    calls = api.storage.items.calls(job.id, task.batch) if isinstance(job.spec.kind, Calls) else ()
    arguments = dict.fromkeys(blob for call in calls for blob in call.manifests)
    return Scope(job.user, key, (*views.input_manifests(job), *views.snapshot_manifests(task), *arguments))


def may_see(member: Member, job: Job | Deletion) -> bool:
    return viewer(member) in (None, job.user)


def viewer(member: Member) -> str | None:
    """Returns the user whose jobs the member may see, or None if that is everyone."""
    return None if member.role is Role.ADMIN else member.key


def admin_name(member: Member, job: Job) -> str:
    """Returns the member's name if this is the admin acting on another user's job, and otherwise nothing."""
    return member.name if member.role is Role.ADMIN and job.user != member.key else ""


def require_role(member: Member, roles: tuple[Role, ...]) -> None:
    if member.role not in roles:
        needed = "the pool's admin" if roles in (ADMIN, SITES) else f"the role {roles[-1]}"
        raise RequestError(
            f"that takes {needed}, and {member.name} has the role {member.role}", ErrorCode.DENIED
        )


def require_audit_allowance(api: Api, member: Member) -> None:
    """Makes a user wait who floods the audit record, which no quota covers and nobody can shorten."""
    if member.role is Role.USER and api.storage.audit.is_flooded_by(member.name):
        raise RequestError("you have sent very many commands, so the next ones are slowed", ErrorCode.BUSY)


def _last_job(api: Api, member: Member) -> Job | Deletion | None:
    """Returns the newest job. A deleted one counts, so that an older job is not mistaken for it."""
    kept = api.views.last_job_of(member.key)
    candidates: list[Job | Deletion] = [kept] if kept else []
    for deletion in api.views.deletions_of_user(member.key):
        # After `harvester forget last`, the user means the job before that one.
        if not (kept and deletion.by == member.name):
            candidates.append(deletion)
    return max(candidates, key=lambda each: each.number, default=None)


def _describe(deletion: Deletion, keep_for_s: float) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(deletion.deleted_at))
    ending = f"{deletion.state}, exit {deletion.exit_code}" if deletion.exit_code else deletion.state
    why = _why_deleted(deletion, f"keep-for ({format_duration(keep_for_s)})")
    return f"job {deletion.id} ({ending}) was deleted on {when}: {why}; submit it again if it is needed"


def _why_deleted(deletion: Deletion, period: str) -> str:
    match deletion.cause:
        case DeletionCause.FORGOTTEN:
            return f"{deletion.by} ran `harvester forget`"
        case DeletionCause.EXPIRED if deletion.was_fetched:
            return f"its result had been fetched, and {period} had passed"
        case DeletionCause.EXPIRED:
            return f"it had nothing to fetch, and {period} had passed"
        case DeletionCause.QUOTA:
            return f"its result was not fetched within {period}, and its user's quota was full"
        case DeletionCause.TOO_MANY:
            return f"its result was not fetched within {period}, and the pool held too many such jobs"
