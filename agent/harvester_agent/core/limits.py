"""Enforces each guest's limits, and chooses the guest that must go when the machine as a whole is short."""

from collections.abc import Collection

from harvester.formatting.units import format_duration, format_size
from harvester.model import AttemptEnd, EndReason, JobSpec, MachineInfo
from harvester.protocol.messages import Assignment
from harvester_agent.core.attempt import AttemptState
from harvester_agent.core.attempt_phases import Phase
from harvester_agent.core.events import Sampled
from harvester_agent.core.policy import AgentPolicy

_GIVING_UP_S = 3.0
"""A job that must give up a save has this much running time to free the memory."""
_NO_MEMORY_TO_SAVE = AttemptEnd(EndReason.FAULT, detail="it cannot spare the memory to save or load the job")
DISK_WAS_FULL = AttemptEnd(EndReason.FAULT, detail="its disk was full, so what it wrote may be cut short")


def enforce(
    sample: Sampled, attempts: Collection[AttemptState], machine: MachineInfo, policy: AgentPolicy
) -> None:
    """Sets `breach` on each attempt that must end."""
    measured = [attempt for attempt in attempts if attempt.is_active and attempt.key in sample.usage]
    for attempt in measured:
        usage = attempt.usage = sample.usage[attempt.key]
        attempt.largest_bytes = max(attempt.largest_bytes, usage.memory_bytes + usage.disk_bytes)
        attempt.breach = attempt.breach or _own_breach(attempt, attempt.first_policy or policy)
    # A guest that is already going may be all that it takes.
    if not measured or any(
        attempt.phase is Phase.DYING or (attempt.is_active and attempt.breach) for attempt in attempts
    ):
        return
    is_freeing_memory = _call_off_saves(sample, measured, machine)
    greediest = max(measured, key=lambda attempt: attempt.usage.memory_bytes - attempt.spec.memory_bytes)
    staying = (
        attempt for attempt in measured if attempt.takes_room and attempt.leave_reason is not EndReason.OWNER
    )  # It may have lent more before.
    if (
        sum(max(attempt.usage.memory_bytes, attempt.spec.memory_bytes) for attempt in staying)
        > machine.memory_bytes
    ):
        greediest.breach = out_of_memory(greediest.assignment, greediest.usage.memory_bytes)
    elif sample.memory_is_short and not is_freeing_memory:
        greediest.breach = AttemptEnd(EndReason.OWNER, detail="the machine is short of memory")
    elif sample.disk_is_short:
        largest = max(measured, key=lambda attempt: attempt.usage.disk_bytes)
        largest.breach = AttemptEnd(EndReason.FAULT, detail="its disk is down to the owner's reserve")


def _call_off_saves(sample: Sampled, attempts: Collection[AttemptState], machine: MachineInfo) -> bool:
    """Stops saves that take memory which is not lent, or which the owner needs.

    Saving never counts against a job.

    Returns whether some attempt is about to free memory, so that no other need leave.
    """
    in_use_bytes = sum(attempt.usage.memory_bytes + attempt.usage.saving_bytes for attempt in attempts)
    if in_use_bytes <= machine.memory_bytes and not sample.memory_is_short:
        return False
    saving = [attempt for attempt in attempts if attempt.usage.saving_bytes and attempt.is_saving]
    for attempt in saving:
        if attempt.lacks_memory_since_s is None:
            attempt.lacks_memory_since_s = attempt.ran_s
        elif attempt.ran_s > attempt.lacks_memory_since_s + _GIVING_UP_S:
            attempt.breach = _NO_MEMORY_TO_SAVE
    return any(attempt.phase is Phase.RUNNING for attempt in saving)


def out_of_memory(assignment: Assignment, peak_bytes: int) -> AttemptEnd:
    if not assignment.memory_limit_bytes:
        return AttemptEnd(EndReason.OUTGREW, peak_memory_bytes=peak_bytes)
    asked = format_size(assignment.memory_limit_bytes)
    peak = format_size(peak_bytes)
    return AttemptEnd(EndReason.MEMORY, detail=f"asked for {asked} of memory and used {peak}; raise --memory")


def out_of_time(spec: JobSpec) -> AttemptEnd:
    return AttemptEnd(
        EndReason.TIME, detail=f"ran for its whole --time of {format_duration(spec.time_s or 0)}"
    )


def _own_breach(attempt: AttemptState, policy: AgentPolicy) -> AttemptEnd | None:
    usage = attempt.usage
    # A program that has ignored its checkpoint signal for this long is at its own work.
    has_ignored_signal = (
        attempt.is_saving_itself and attempt.ran_s > attempt.asked_after_s + policy.save_limit_s
    )
    used_bytes = usage.memory_bytes + (usage.saving_bytes if has_ignored_signal else 0)
    if attempt.started and 0 < attempt.assignment.memory_limit_bytes < used_bytes:
        return out_of_memory(attempt.assignment, used_bytes)
    if usage.processes > policy.processes_max:
        return AttemptEnd(
            EndReason.LIMIT,
            detail=f"ran {usage.processes} processes, over the limit of {policy.processes_max}",
        )
    if usage.disk_bytes > policy.disk_bytes_max:
        used = format_size(usage.disk_bytes)
        limit = format_size(policy.disk_bytes_max)
        return AttemptEnd(EndReason.LIMIT, detail=f"filled {used} of disk, over the limit of {limit}")
    return DISK_WAS_FULL if usage.disk_was_full else None
