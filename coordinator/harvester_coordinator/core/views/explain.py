"""Explains why a job is in its present state, and why each machine does not take it."""

from collections import defaultdict
from itertools import islice

from msgspec.structs import replace

from harvester.formatting.text import some_of
from harvester.formatting.units import count, format_duration, format_size
from harvester.model import SAVES_PROCESSES, Calls, CheckpointMode, Gang, JobSpec, MachineInfo, State
from harvester.model.views import WhyView
from harvester_coordinator.core.federation.borrowing import capacity_of_remote
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.placement import able_machines
from harvester_coordinator.core.placement.cluster_view import ClusterView
from harvester_coordinator.core.placement.filters import why_ineligible, why_infeasible
from harvester_coordinator.core.placement.known_machines import known_machines, why_never_borrowed
from harvester_coordinator.core.placement.savability import why_unsavable
from harvester_coordinator.core.state.records import (
    Attempt,
    CheckpointHold,
    Hold,
    Job,
    ParentHold,
    SuspensionHold,
    Task,
    UserHold,
)
from harvester_coordinator.core.state.remote_sites import RemoteMachine, RemoteMachineId
from harvester_coordinator.core.state.resource_request import shape_of
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.views import services
from harvester_coordinator.core.views.timeline import events_of
from harvester_coordinator.scheduling import start_estimate
from harvester_coordinator.scheduling.model import PendingRequest

_NONE_FITS = "no machine fits"
_NONE_NOW = "no machine can take it now"
_REFUSALS_IN_AN_ANSWER = 2
_MACHINES_TRIED_FIRST = 10


def why(state: SiteState, job: Job) -> WhyView:
    rules = rules_of(state, job.id)
    task = rules.leading_task()
    reason = reason_for_state(state, job, task)
    view = WhyView(
        job.id,
        task.state,
        reason,
        {},
        [event.text for event in rules.history_views()],
        answer=_answer(job, task, reason),
        events=events_of(state, job),
    )
    if job.spec.copies:
        task = services.least_well(state, job)
    request = state.scheduler.waiting.requests.get(task.id)
    if request is None:
        return view
    cluster = ClusterView(state)
    refusals = {}
    for machine_id, remote in state.remote_sites.listed():
        refusals[remote.ad.info.name] = _why_not_borrowed(state, task, machine_id, remote)
    for machine in state.own_machines():
        refusals[machine.info.name] = cluster.why_refused(task, machine) or _why_kept(
            state, request, machine.id
        )
    estimate = start_estimate.estimate_start(state.scheduler, request, cluster, state.now)
    starts_in_s = None
    if estimate.wait_s is not None and not state.scheduler.why_blocked(request.needs):
        starts_in_s = round(estimate.wait_s, 1)
    answer = view.answer
    if reason in (
        f"waiting for {_wanted(job)}",
        _refer_to_why(job, _NONE_NOW),
        _refer_to_why(job, _NONE_FITS),
    ):
        answer = f"{_answer(job, task, reason.partition(';')[0])}{_commonest(refusals)}"
    return replace(
        view,
        machines=dict(sorted(refusals.items())),
        place=estimate.place,
        starts_in_s=starts_in_s,
        answer=answer,
    )


def reason_for_state(state: SiteState, job: Job, task: Task) -> str:
    """Returns the line that listings show beside the state of a job, whose leading task is given."""
    if task.outcome and job.stopped_by and task.outcome is not State.DONE:
        stop = f"{job.stopped_by} has stopped it, and only the pool's admin can retry it"
        return stop if task.outcome is State.CANCELLED else "; ".join(filter(None, (task.reason, stop)))
    if task.outcome:
        return task.reason
    if job.spec.copies and not (task.hold or task.cancelling):
        copy = services.least_well(state, job)
        return services.sum_up(state, job, copy, _describe_unfinished(state, job, copy))
    return _describe_unfinished(state, job, task)


def _describe_unfinished(state: SiteState, job: Job, task: Task) -> str:
    if attempt := task.live:
        return _describe_attempt(state, task, attempt)
    return _describe_hold(job, task.hold) if task.hold else _why_waiting(state, job, task)


def obstacle(state: SiteState, job: Job) -> str:
    """Says why the known machines could never run a job. It is empty if they could."""
    task = rules_of(state, job.id).leading_task()
    shape = shape_of(job.spec, task)
    if shape not in state.obstacles:
        state.obstacles[shape] = _find_obstacle(state, job, task)
    found = state.obstacles[shape]
    return _refer_to_why(job, found) if found == _NONE_FITS else found


def _find_obstacle(state: SiteState, job: Job, task: Task) -> str:
    spec = job.spec
    own = (each.info for each in islice(state.machines.values(), _MACHINES_TRIED_FIRST) if not each.lender)
    needs_one_machine = max(spec.replicas, spec.nodes, spec.copies) == 1
    if needs_one_machine and not all(why_infeasible(spec, task, info) for info in own):
        return ""  # This is the usual case, and it needs no list of all machines.
    machines = list(known_machines(state).values())
    if not machines:
        return "no machine has joined the pool yet; start `harvester agent` on one"
    if plain := _plain_obstacle(spec, machines):
        return plain
    if all(why_infeasible(spec, task, machine) for machine in machines):
        if spec.require is not None:
            return f"no machine that fits meets --require {spec.require}; see `harvester machines`"
        return _NONE_FITS
    if (needed := max(spec.replicas, spec.copies)) > 1:
        fitting = sum(1 for machine in machines if not why_infeasible(spec, Task(job.id, -1), machine))
        if fitting < needed:
            tasks = "copies" if spec.copies else "replicas"
            return f"its {tasks} need {needed} machines, and the pool has {fitting} that fit"
    if isinstance(spec.kind, Gang):
        able = (machine for machine in state.own_machines() if not why_infeasible(spec, task, machine.info))
        fitting = len(list(islice(able, spec.nodes)))
        if fitting < spec.nodes:
            return f"its ranks need {spec.nodes} machines of this site, and it has {fitting} that would do"
    return ""


def saving_warning(state: SiteState, job: Job, submitted: JobSpec) -> str:
    """Says why a new job cannot be saved, if that is known and its user would expect otherwise.

    `submitted` is the specification as the user gave it, before the job's kind has changed its mode.
    """
    if submitted.saving is CheckpointMode.OFF or isinstance(submitted.kind, Calls):
        return ""
    if not submitted.is_savable_only_as_processes:
        return why_unsavable(submitted, [])
    return why_unsavable(submitted, able_machines.examples_for_saving(state, job.spec, Task(job.id, -1)))


def _answer(job: Job, leading: Task, reason: str) -> str:
    match leading.state:
        case State.FAILED if leading.exit_code:
            start = f"job {job.id} failed with exit code {leading.exit_code}"
        case State.FAILED:
            start = f"job {job.id} failed"
        case State.CANCELLED:
            start = f"job {job.id} was cancelled"
        case State.RUNNING if reason.startswith("on "):
            return f"job {job.id} is running {reason}"
        case _:
            start = f"job {job.id} is {leading.state}"
    return start if reason in ("", leading.state) else f"{start}: {reason}"


def _commonest(refusals: dict[str, str]) -> str:
    """Returns the end of an answer, with the refusals that most machines give."""
    by_refusal = defaultdict[str, list[str]](list)
    for machine, refusal in sorted(refusals.items()):
        if refusal:
            by_refusal[refusal].append(machine)
    commonest = sorted(by_refusal.items(), key=lambda each: -len(each[1]))[:_REFUSALS_IN_AN_ANSWER]
    parts = [
        f"{names[0] if len(names) == 1 else count(len(names), 'machine')}: {refusal}"
        for refusal, names in commonest
    ]
    if len(by_refusal) > len(commonest):
        parts.append("others for other reasons")
    return f" ({'; '.join(parts)})" if parts else ""


def _wanted(job: Job) -> str:
    return "a free machine" if job.spec.nodes == 1 else f"{job.spec.nodes} free machines"


def _refer_to_why(job: Job, finding: str) -> str:
    return f"{finding}; `harvester why {job.id}` says why not"


def _describe_hold(job: Job, hold: Hold) -> str:
    match hold:
        case UserHold(by, is_admins=True):
            return f"{by} has put it on hold; only the pool's admin can release it"
        case UserHold(by):
            return f"{by} has put it on hold; `harvester release {job.id}` ends that"
        case SuspensionHold(reason):
            return f"{reason}; it goes on when the pool's admin lets them work again"
        case ParentHold(failure) if job.spec.conditions:
            return (
                f"{failure}, so a condition of this job cannot be met; cancel it, "
                "or use `harvester release` to start it regardless"
            )
        case ParentHold(failure):
            return (
                f"{failure}, and this comes after it; `harvester retry` runs it again, "
                "or `harvester release` on its child goes on without its files"
            )
        case CheckpointHold(trouble, lost_s):
            return (
                f"{trouble}, and starting again would lose {format_duration(round(lost_s))} of work; "
                f"`harvester release {job.id}` tries its checkpoint again, "
                "and with --restart it starts from the beginning"
            )


def _describe_attempt(state: SiteState, task: Task, attempt: Attempt) -> str:
    machine = attempt.machine_name
    if task.cancelling:
        return f"being cancelled on {machine}"
    if not attempt.started:
        return f"{machine} is getting its files and packages ready"
    if attempt.eviction:
        return f"leaving {machine}: {attempt.eviction.why}"
    reported = state.report_of(task, attempt)
    if attempt.waits_for and not (reported and reported.frozen_by_owner):
        return f"frozen, since the owner of {attempt.waits_for} is there"
    report = state.sessions[attempt.machine].report
    if attempt.state is State.SUSPENDED and report:
        return f"frozen on {machine}: {report.reason}"
    if reported and reported.is_only_on_disk and reported.transfer:
        left = format_size(reported.transfer.left_bytes)
        turn = ", after other uploads" if state.uploads.is_paused(reported.key) else ""
        return f"saved on {machine}, with {left} left to send{turn}"
    if attempt.state is State.MOVING:
        return f"leaving {machine}"
    is_unhealthy = state.jobs[task.job].spec.probe and task.copy.healthy_since is None
    return f"on {machine}, and has yet to pass its probe" if is_unhealthy else f"on {machine}"


def _why_waiting(state: SiteState, job: Job, task: Task) -> str:
    scheduler = state.scheduler
    if parents := [unmet.condition.job for unmet in job.unmet_conditions if unmet.met_at is None]:
        choice = "any of " if job.spec.any_condition and len(parents) > 1 else ""
        return f"waiting for {choice}job {some_of(list(dict.fromkeys(parents)))}"
    if (alarm := job.next_alarm) is not None:
        return f"waiting for its time to start, in {format_duration(max(0, round(alarm - state.wall_time)))}"
    if task.index < 0:  # The job has items, and no task just now.
        is_an_executors = isinstance(job.spec.kind, Calls)
        return "waiting for its program's next call" if is_an_executors else "its files are being gathered"
    request = scheduler.waiting.requests.get(task.id)
    if request is None:
        return services.why_paused(task) if job.spec.copies else "waiting for its other ranks to stop"
    backoffs = state.backoffs.get(task.id)
    if backoffs and backoffs.keys() >= known_machines(state).keys():
        return _refer_to_why(job, _NONE_NOW)
    if cause := obstacle(state, job) or scheduler.why_blocked(request.needs):
        return cause
    if request.key in scheduler.preemptions:
        return "other jobs are making way for it"
    wanted = _wanted(job)
    is_starving = state.now > job.queued_at + scheduler.config.queue(job.spec.queue).starve_after
    if is_starving and scheduler.backfill and scheduler.backfill.request.key == request.key:
        return f"waiting for {wanted}; it is starving, and machines are held for it"
    return f"waiting for {wanted}"


def _why_kept(state: SiteState, request: PendingRequest, machine: str) -> str:
    """Explains why a machine that fits the request and has room does not run it."""
    kept_for = state.scheduler.request_keeping(machine)
    if kept_for is None:
        return "it is free, but too few others are" if request.needs.nodes > 1 else ""
    if kept_for.key == request.key:
        return "it is held for this job"
    return f"it is held for a job of {kept_for.needs.user}'s; a short enough --time would fit in before it"


def _why_not_borrowed(
    state: SiteState, task: Task, machine_id: RemoteMachineId, remote: RemoteMachine
) -> str:
    spec = state.effective_spec(task)
    site, machine = machine_id
    if isinstance(spec.kind, Gang):
        return "a parallel job keeps to its own site"
    refusal = (
        why_ineligible(state, spec, task, machine, remote.ad.info)
        or why_never_borrowed(state, site)
        or state.remote_sites.why_silent(site, state.now)
        or remote.declined
        or capacity_of_remote(state, machine, remote).why_full(spec)
    )
    if refusal:
        return refusal
    if task in state.demand.to_offload:
        return "it has not been lent yet"
    return "the transfer and selection policies keep the job at its own site"


def _plain_obstacle(spec: JobSpec, machines: list[MachineInfo]) -> str | None:
    """Names the one demand that no machine meets, if there is such a demand."""
    cpus = max(machine.cpus for machine in machines)
    memory_bytes = max(machine.memory_bytes for machine in machines)
    gpus = max(machine.gpus for machine in machines)
    if spec.on is not None and all(machine.name != spec.on for machine in machines):
        return f"no machine is called {spec.on}; see `harvester machines`"
    if spec.cpus > cpus:
        return f"no machine has {spec.cpus} cpus (the largest has {cpus}); lower --cpus"
    if spec.memory_bytes > memory_bytes:
        return (
            f"no machine has {format_size(spec.memory_bytes)} of memory "
            f"(the largest has {format_size(memory_bytes)}); lower --memory"
        )
    if spec.gpus > gpus:
        return f"no machine has {count(spec.gpus, 'GPU')} (the most is {gpus}); lower --gpus"
    if spec.network and not any(machine.network for machine in machines):
        flag = "--nodes" if isinstance(spec.kind, Gang) else "--network"
        return f"no machine allows the network; drop {flag}, or have an agent run with --allow-network"
    if spec.saving is CheckpointMode.PROCESS and not any(map(_saves_processes, machines)):
        return "no machine can save processes (that needs bubblewrap on x86-64); drop --checkpoint process"
    if spec.platform is not None and all(machine.platform != spec.platform for machine in machines):
        return f"it holds code compiled for {spec.platform}, and no machine is one"
    return None


def _saves_processes(machine: MachineInfo) -> bool:
    return SAVES_PROCESSES in machine.capabilities
