"""Checks that the indexes of a site's state agree with its records. The simulator does so at every step."""

from collections import Counter
from collections.abc import Iterator

from harvester_coordinator.core.state.loan_totals import LoanedCpus
from harvester_coordinator.core.state.records import Rank, Task, TaskId
from harvester_coordinator.core.state.site_state import SiteState


def find_inconsistencies(state: SiteState) -> Iterator[str]:
    """Yields a description of each index that is out of step with the records."""
    tasks = {(task.job, task.index): task for job in state.jobs for task in state.tasks_of(job)}
    yield from _check_jobs(state)
    yield from _check_queue(state, tasks)
    yield from _check_attempts(state, tasks)
    yield from _check_machines(state)
    for job in state.ledgers:
        yield from _check_items(state, job)
    for job in state.services:
        yield from _check_copies(state, job)


def _check_jobs(state: SiteState) -> Iterator[str]:
    if state.tasks.keys() != state.jobs.keys():
        yield "tasks are kept for other jobs than there are"
    if state.by_key != {(job.user, job.key): job for job in state.jobs.values()}:
        yield "the index of submission keys is wrong"
    finished = {job.id for job in state.jobs.values() if job.finished_at is not None}
    if state.finished.keys() != finished:
        yield "the index of finished jobs is wrong"
    if state.dispatches.keys() != state.ledgers.keys() - finished:
        yield "items are dispatched for other jobs than the unfinished ones"
    if state.services.keys() != {job.id for job in state.jobs.values() if job.spec.copies} - finished:
        yield "the index of services is wrong"
    indexed = {(parent, child) for parent, children in state.children.items() for child in children}
    unfinished = (job for job in state.jobs.values() if job.id not in finished)
    waiting = {
        (parent, job.id) for job in unfinished for parent in job.awaited_parents if parent in state.jobs
    }
    if {pair for pair in indexed if pair[0] in state.jobs} != waiting:
        yield "the index of children is wrong"


def _check_queue(state: SiteState, tasks: dict[TaskId, Task]) -> Iterator[str]:
    if state.queue.keys() != state.scheduler.waiting.requests.keys():
        yield "the queue and the scheduler's requests differ"
    for name, task in state.queue.items():
        if tasks.get(name) is not task:
            yield f"queued task {name} is not among its job's tasks"
    for name, task in tasks.items():
        if (name in state.queue) != state.may_be_queued(task):
            yield f"task {name} is {'queued, and must not be' if name in state.queue else 'not queued'}"


def _check_attempts(state: SiteState, tasks: dict[TaskId, Task]) -> Iterator[str]:
    live = {name: task.live for name, task in tasks.items() if task.live}
    machines = {name: attempt.machine for name, attempt in live.items()}
    if state.sessions.keys() != state.machines.keys():
        yield "there are leases for other machines than there are"
    if machines != {name: machine for machine, session in state.sessions.items() for name in session.tasks}:
        yield "the leases list other tasks than those with a live attempt"
    if live.keys() != state.scheduler.allocations.keys():
        yield "the scheduler counts other tasks than those with a live attempt"
    if state.running_gangs.keys() != {name[0] for name in live if isinstance(tasks[name].role, Rank)}:
        yield "the index of running gangs is wrong"
    if not state.committed.keys() <= {state.key_of(tasks[name], attempt) for name, attempt in live.items()}:
        yield "snapshots are remembered for an attempt that has ended"
    moving = {name: attempt.move for name, attempt in live.items() if attempt.move}
    if not moving.keys() <= state.migrating.keys() <= live.keys():
        yield "the index of migrating tasks is wrong"
    prepared = {
        state.successor_of(tasks[name], move): move.destination
        for name, move in moving.items()
        if move.successor and move.destination in state.sessions
    }
    if prepared != {key: machine for machine, session in state.sessions.items() for key in session.prepared}:
        yield "the index of prepared attempts is wrong"


def _check_machines(state: SiteState) -> Iterator[str]:
    if state.machine_index.own != {machine.id: machine.info for machine in state.own_machines()}:
        yield "the index of the site's own machines is wrong"
    loans = state.loans
    if loans.grants != {machine: each.grant for machine, each in state.sessions.items() if each.grant}:
        yield "the index of loans is wrong"
    for machine in {*state.machines, *loans.by_machine}.difference(loans.uncounted):
        counted = loans.by_machine.get(machine, LoanedCpus()), machine in loans.with_room
        if counted != (state.loaned_cpus(machine), state.has_room_to_lend(machine)):
            yield f"machine {machine} has changed, and its loans will not be counted again"


def _check_copies(state: SiteState, job: str) -> Iterator[str]:
    copies = state.tasks_of(job)
    machines = [copy.live.machine for copy in copies if copy.live]
    if len(machines) != len(set(machines)):
        yield f"one machine has two copies of job {job}"
    if any(task.copy.healthy_since is not None and not task.live for task in copies):
        yield f"a copy of job {job} counts as healthy, and is on no machine"


def _check_items(state: SiteState, job: str) -> Iterator[str]:
    ledger = state.ledgers[job]
    waiting = [item for first, stop in ledger.waiting.ranges for item in range(first, stop)]
    in_batches = [item for task in state.tasks_of(job) for item in task.batch]
    alone = Counter(task.item for task in state.tasks_of(job) if task.item is not None)
    unended = [*waiting, *in_batches, *alone]
    if len(waiting) != ledger.waiting.size:
        yield f"job {job} miscounts its waiting items"
    if not len(unended) == len(set(unended)) == ledger.unended:
        yield f"an item of job {job} is in no place, or in two"
    dispatch = state.dispatches.get(job)
    if dispatch and alone != {item: len(tasks) for item, tasks in dispatch.by_item.items()}:
        yield f"the index of job {job}'s items is wrong"
