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
    """Finds a job by its id, by its submission's key or as "last". If it was deleted, that is raised."""
    views = api.views
    if name == "last":
        job = _last_job(api, member)
    else:
        job = views.jobs.get(name) or views.job_by_key(member.key, name) or views.deletion_of(name)
    if job is None or not may_see(member, job):
        raise RequestError(f"you have no job {name!r}; `harvester jobs` lists them", ErrorCode.NOT_FOUND)
    if isinstance(job, Deletion):
        raise RequestError(_describe(job, views.keep_for_s), ErrorCode.NOT_FOUND)
    return job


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
