"""Describes a task in the scheduler's terms."""

from collections.abc import Hashable

from harvester.model import CheckpointMode, JobSpec
from harvester_coordinator.core.state.records import Rank, Task
from harvester_coordinator.scheduling.model import ResourceRequest


def request_for(user: str, spec: JobSpec, task: Task, *, pool_saves_processes: bool) -> ResourceRequest:
    ran_s = task.checkpoint.snapshot.ran_s if task.checkpoint else 0.0
    is_a_later_rank = isinstance(task.role, Rank) and task.index > 0  # Rank 0 counts for the whole gang.
    return ResourceRequest(
        user=user,
        queue=spec.queue,
        cpus=spec.cpus,
        memory_bytes=spec.memory_bytes,
        gpus=spec.gpus,
        time_s=max(1.0, spec.time_s - ran_s) if spec.time_s else None,
        nodes=spec.nodes,
        priority=spec.priority,
        resources=() if is_a_later_rank else tuple(sorted(spec.resources.items())),
        can_be_saved=_is_likely_to_be_savable(spec, task, pool_saves_processes),
        shape=shape_of(spec, task),
    )


def shape_of(spec: JobSpec, task: Task) -> Hashable:
    """Returns a value that is equal only for tasks which the same machines would refuse."""
    if task.attempts_issued or task.memory_bytes or spec.replicas > 1 or spec.copies > 1:
        return task.id
    return (
        spec.on,
        spec.require,
        spec.cpus,
        spec.memory_bytes,
        spec.gpus,
        spec.network,
        spec.platform,
        spec.os,
        spec.image is None,
        spec.nodes,
        spec.listens,
        spec.saving is CheckpointMode.PROCESS,
    )


def _is_likely_to_be_savable(spec: JobSpec, task: Task, pool_saves_processes: bool) -> bool:
    if isinstance(task.role, Rank):
        return False
    gets_such_a_machine = pool_saves_processes or spec.saving is CheckpointMode.PROCESS
    has_a_method = spec.is_savable_on_any_machine or (
        spec.is_savable_only_as_processes and gets_such_a_machine
    )
    return task.checkpoint is not None or (has_a_method and not task.wasted_evictions)
