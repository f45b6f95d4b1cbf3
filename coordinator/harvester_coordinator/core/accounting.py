"""Counts what each user has had of the site, for fair shares here and at other sites."""

from harvester.model import RunUsage, State
from harvester_coordinator.core.state.records import Attempt, Rank, Task, Usage
from harvester_coordinator.core.state.remote_sites import UserUsage
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import Reading

_ADVERTISED_MAX = 12
"""A site tells the others only of this many accounts, which are its largest."""
_GIB = 1 << 30
_FIRST_STORED_S = 60.0
_RATE_OVER_S = 0.5
"""A rate of cpu use is not taken from two readings that are closer than this."""


def charge(state: SiteState, task: Task, attempt: Attempt) -> Usage:
    """Charges the user for the attempt's running since the last call. Call it before the state changes."""
    job = state.jobs[task.job]
    ran_s = uncharged_s(state, attempt)
    state.edit(task)
    attempt.charged_at = state.now
    attempt.unsaved_s += ran_s
    usage = state.edit_usage(job.user_name)
    usage.cpu_s += ran_s * job.spec.cpus
    return usage


def uncharged_s(state: SiteState, attempt: Attempt) -> float:
    is_running = attempt.started and attempt.state is State.RUNNING
    return max(0.0, state.now - attempt.charged_at) if is_running else 0.0


def note_reading(state: SiteState, task: Task, usage: RunUsage, memory_bytes: int) -> None:
    """Keeps what an agent has measured of a task's live attempt.

    Each report repeats the totals, so a restart loses nothing. In case the machine is lost at the same time,
    they are stored whenever the attempt's running time has doubled.
    """
    attempt = task.live
    assert attempt is not None
    readings = state.readings.setdefault(task.job, {})
    last = readings.get(task.index)
    if last is None:
        cpus = usage.cpu_s / max(usage.run_s, _RATE_OVER_S)
    elif state.now - last.at < _RATE_OVER_S:
        cpus = last.cpus
    else:
        cpus = max(0.0, usage.cpu_s - last.usage.cpu_s) / (state.now - last.at)
    readings[task.index] = Reading(usage, state.now, cpus, memory_bytes)
    if usage.run_s >= (2 * attempt.usage.run_s if attempt.usage else 0.0) + _FIRST_STORED_S:
        state.edit(task)
        attempt.usage = usage


def note_end(state: SiteState, task: Task, attempt: Attempt, *, lost_work: bool, ran_s: float | None) -> None:
    """Makes an attempt's last charge. `ran_s` is given if the task ended by itself."""
    job = state.jobs[task.job]
    is_a_later_rank = isinstance(task.role, Rank) and task.index > 0
    if ran_s is not None and not (is_a_later_rank or job.spec.copies):
        state.scheduler.note_run(job.user_name, ran_s)
    usage = charge(state, task, attempt)
    if lost_work:
        usage.lost_cpu_s += attempt.unsaved_s * job.spec.cpus
    attempt.unsaved_s = 0.0


def usage_to_advertise(state: SiteState) -> tuple[UserUsage, ...]:
    """Returns the largest accounts in whole units, so that their slow decay is seldom news."""
    shares = state.scheduler.shares
    usages = []
    for user, leaves in shares.leaves.items():
        for queue, leaf in leaves.items():
            cpus, memory_bytes, gpus = shares.weighed(leaf, state.now)
            amounts = (max(0, round(amount)) for amount in (cpus, memory_bytes / _GIB, gpus))
            usages.append(UserUsage(user, queue, *amounts))
    largest = sorted((each for each in usages if each.cpus), key=lambda each: -each.cpus)
    return tuple(largest[:_ADVERTISED_MAX])


def count_other_sites(state: SiteState) -> None:
    """Tells the scheduler what users hold at other sites, and which counted resources are in use there."""
    state.scheduler.shares.set_remote_usage(state.remote_sites.usage)
    state.scheduler.consumables.in_remote_use = state.remote_sites.resources
