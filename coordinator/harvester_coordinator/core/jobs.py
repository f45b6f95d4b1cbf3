"""What a user can do to a job: submit, hold, release and cancel it."""

from msgspec.structs import replace

from harvester import requirement
from harvester.errors import Cause, Refusal
from harvester.model import JobSpec, Saving, State, Way, check_command
from harvester_coordinator.core import events, graph
from harvester_coordinator.core.pool import Pool
from harvester_coordinator.core.records import Job, Task

UNFINISHED_JOBS_MAX = 200_000
_ID_LENGTH = 8


def submit(pool: Pool, event: events.Submitted) -> None:
    if (event.user, event.key) in pool.by_key:
        return
    check_command(event.spec.command, event.spec.env)
    if event.spec.require is not None:
        requirement.parse(event.spec.require)
    pool.scheduler.charter.check(event.user_name, spec := _completed(pool, event.spec))
    for parent in spec.after:
        if parent not in pool.jobs or pool.jobs[parent].user != event.user:
            raise Refusal(f"--after: you have no job {parent!r}")
    if len(pool.jobs) - len(pool.finished) >= UNFINISHED_JOBS_MAX:
        raise Refusal(f"the pool is at its limit of {UNFINISHED_JOBS_MAX} unfinished jobs; submit later")
    prefixes = (event.key[:length] for length in range(_ID_LENGTH, len(event.key) + 1))
    if not (name := next((prefix for prefix in prefixes if prefix not in pool.jobs), None)):
        raise Refusal("that submission key is taken")
    job = Job(name, pool.jobs_numbered + 1, event.user, event.user_name, event.key, spec, event.wall_time)
    job.came_at, job.awaits = pool.now, list(spec.after)
    pool.add_job(job, tasks := [Task(name, index) for index in range(spec.nodes)])
    pool.store(job)
    for task in tasks:
        pool.store(task)
    graph.adopt(pool, job)


def cancel(pool: Pool, job: str) -> None:
    tasks = pool.tasks[job]
    is_placed = any(task.live for task in tasks)
    for task in (task for task in tasks if task.outcome is None):
        if is_placed:
            task.cancelling = True
            pool.store(task)
            pool.due_orders |= {task.live.machine: None} if task.live else {}
        else:
            pool.dequeue(task)
            pool.finish(task, State.CANCELLED, "cancelled", pool.now)


def hold(pool: Pool, job: str, by: str, *, by_force: bool) -> None:
    """One that runs is saved first."""
    tasks, saving = pool.tasks[job], pool.jobs[job].spec.saving
    if job in pool.finished:
        raise Refusal(f"job {job} is {tasks[0].outcome}, so there is nothing to hold")
    is_gang = len(tasks) > 1
    for task in (task for task in tasks if task.live and task.live.started and not by_force):
        if not (saving is Saving.FILES if is_gang else pool.scheduler.tenants[job, task.index].can_be_saved):
            raise Refusal(
                f"job {job} cannot be saved now, so holding it would lose its work; --force accepts that",
                Cause.TOO_EARLY,
            )
    for task in tasks:
        pool.dequeue(task)
        task.held = f"{by} has put it on hold; `harvester release {job}` ends that"
        task.tell(f"put on hold by {by}")
        pool.evict(task, "it is put on hold", by_force=by_force or is_gang)
        pool.store(task)


def release(pool: Pool, job: str, *, restart: bool) -> None:
    tasks = pool.tasks[job]
    if not any(task.held for task in tasks):
        raise Refusal(f"job {job} is not held")
    if restart and any(task.live for task in tasks):
        raise Refusal(f"job {job} is still being stopped; try again in a moment", Cause.TOO_EARLY)
    graph.overlook_failures(pool, pool.jobs[job])
    for task in tasks:
        task.held, task.checkpoints = "", [] if restart else task.checkpoints
        task.tell("released, to start again" if restart else "released")
        if len(tasks) == 1:
            pool.reprieve(task)
        pool.store(task)
    pool.enqueue(tasks[0])


def _completed(pool: Pool, spec: JobSpec) -> JobSpec:
    """With what the site and the queue say of all that the job leaves open."""
    policies, limit_s = pool.policies, pool.scheduler.charter.queue(spec.queue).max_time
    if spec.nodes > 1:
        if spec.on:
            raise Refusal("ranks run on different machines, so --nodes takes --require in place of --on")
        spec = replace(spec, network=True, saving=Saving.OFF if spec.saving.has_runtime else spec.saving)
    return replace(
        spec,
        after=tuple(dict.fromkeys(spec.after)),
        time_s=spec.time_s or limit_s,
        migrate=policies.migrate if spec.migrate is Way.AUTO else spec.migrate,
        checkpoint_every_s=policies.checkpoint_every_s
        if spec.checkpoint_every_s is None
        else spec.checkpoint_every_s,
    )
