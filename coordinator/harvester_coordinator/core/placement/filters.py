"""Decides whether a machine may run a task. Each filter returns a reason, which `harvester why` prints.

`why_infeasible` is about what the machine is, `why_ineligible` adds the pool's rules and the task's past, and
`FreeCapacity.why_full` is about its room just now.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from harvester.formatting.text import some_of
from harvester.formatting.units import count, format_size
from harvester.jobs import requirement
from harvester.model import RUNS_IMAGES, SAVES_PROCESSES, CheckpointMode, JobSpec, MachineInfo, Snapshot
from harvester.model.forecast import Forecast
from harvester_coordinator.core.placement.known_machines import known_machines
from harvester_coordinator.core.state.records import Item, Machine, Rank, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.scheduling.model import Node


@dataclass(eq=False)
class FreeCapacity(Node):
    """The room that is left on one machine, with what a location policy may want to know of it."""

    machine: Machine
    shortage: str
    forecast: Forecast
    offered_at: float
    data_hints: frozenset[int] = frozenset()

    def take(self, spec: JobSpec) -> None:
        self.cpus -= spec.cpus
        self.gpus -= spec.gpus
        self.memory_bytes -= spec.memory_bytes

    def why_full(self, spec: JobSpec) -> str | None:
        if self.shortage:
            return self.shortage
        if spec.gpus > self.gpus:
            return f"needs {count(spec.gpus, 'GPU')}, has {max(0, self.gpus)} that nobody is using"
        if spec.cpus > self.cpus:
            return f"needs {count(spec.cpus, 'cpu')}, has {max(0, self.cpus)} free"
        if spec.memory_bytes > self.memory_bytes:
            return (
                f"needs {format_size(spec.memory_bytes)}, has {format_size(max(0, self.memory_bytes))} free"
            )
        return None


def why_infeasible(spec: JobSpec, task: Task, machine: MachineInfo) -> str | None:
    """Says why this machine could not run the task even if it were empty."""
    if spec.on not in (None, machine.name):
        return f"the job asks for {spec.on}"
    if spec.cpus > machine.cpus:
        return f"needs {spec.cpus} cpus, has {machine.cpus}"
    if spec.memory_bytes > machine.memory_bytes:
        return f"needs {format_size(spec.memory_bytes)}, has {format_size(machine.memory_bytes)}"
    if spec.gpus > machine.gpus:
        return f"needs {count(spec.gpus, 'GPU')}, has {machine.gpus}"
    if spec.network and not machine.network:
        return "needs the network, and the agent lacks --allow-network or cannot isolate a network"
    if not machine.takes_gangs and spec.is_reachable:
        return "it takes no parallel jobs or Dask workers"
    if spec.saving is CheckpointMode.PROCESS and SAVES_PROCESSES not in machine.capabilities:
        return "the job has --checkpoint process, and this cannot save processes"
    if spec.platform and spec.platform != machine.platform:
        needs = "the job's image is for" if spec.image else "the job holds code compiled for"
        return f"{needs} {spec.platform}, and this is {machine.platform}"
    if spec.image and RUNS_IMAGES not in machine.capabilities:
        return "the job has --image, which needs bubblewrap, and that does not work here"
    if spec.require and not requirement.is_met(spec.require, machine):
        return f"does not meet --require {spec.require}"
    if task.platform and task.platform != machine.platform:
        return f"the job started on {task.platform}, and this is {machine.platform}"
    return _why_not_resumable(task.checkpoint.snapshot, machine) if task.checkpoint else None


def requirements_of(spec: JobSpec, task: Task) -> Hashable:
    """Returns all that `why_infeasible` reads of a task, as a key under which its answers can be cached."""
    size = spec.cpus, spec.memory_bytes, spec.gpus
    features = spec.network, spec.is_reachable, spec.saving is CheckpointMode.PROCESS, bool(spec.image)
    resuming = task.checkpoint.snapshot.requires if task.checkpoint else ()
    return spec.on, spec.require, size, features, spec.platform, task.platform, resuming


def why_ineligible(
    state: SiteState, spec: JobSpec, task: Task, machine: str, info: MachineInfo
) -> str | None:
    """Says why this machine is not offered the task, whatever room it has."""
    if reason := why_infeasible(spec, task, info):
        return reason
    if spec.os not in (None, info.os) and _fits_its_own_system(state, spec, task):
        return f"the job is from {spec.os}, and the pool has such a machine for it"
    is_a_replica = isinstance(task.role, Item) and spec.replicas > 1
    if is_a_replica and (reason := _why_kept_for_another_replica(state, task, machine)):
        return reason
    if spec.copies > 1 and _has_another_copy(state, task, machine):
        return "it has another copy of the service"
    for index in range(spec.nodes) if isinstance(task.role, Rank) else (task.index,):
        if backoff := state.backoffs.get((task.job, index), {}).get(machine):
            return backoff.reason
    scheduler = state.scheduler
    if not scheduler.reservations.keeps_any_node:
        return None
    request = scheduler.waiting.requests.get(task.id)
    needs = request.needs if request else state.resource_request(task)
    return scheduler.reservations.why_barred(
        needs, scheduler.runtimes.predict(needs), machine, info.name, state.now
    )


def _why_not_resumable(snapshot: Snapshot, machine: MachineInfo) -> str | None:
    """Names what is missing of the first kind of capability that the machine does not have in full."""
    capabilities = set(machine.capabilities)
    missing = [each for each in snapshot.requires if each not in capabilities]
    if not missing:
        return None
    name, _ = missing[0]
    needed = some_of([value for kind, value in missing if kind == name])
    offered = [value for kind, value in machine.capabilities if kind == name]
    instead = f"and this has {offered[0]}" if len(offered) == 1 else "which this lacks"
    return f"the checkpoint needs {name} {needed}, {instead}"


def _why_kept_for_another_replica(state: SiteState, replica: Task, machine: str) -> str | None:
    """No machine may have a part in two replicas of an item, so a replica that moves uses up two machines."""
    others = state.other_replicas(replica)
    if any(machine in each.machines_trusted for each in others):
        return "it has another replica of the same task"
    own = replica.machines_trusted
    if own and machine not in own and not all(each.machines_trusted or each.outcome for each in others):
        return "it is kept for a replica that has not started"
    return None


def _has_another_copy(state: SiteState, copy: Task, machine: str) -> bool:
    others = (each.live for each in state.tasks_of(copy.job) if each is not copy and each.live)
    return any(machine in (each.machine, each.move and each.move.destination) for each in others)


def _fits_its_own_system(state: SiteState, spec: JobSpec, task: Task) -> bool:
    """On another operating system a job's output can differ without any error, down to its line endings."""
    cached = state.machine_index.pool.fits_its_own_system
    key = requirements_of(spec, task), spec.os
    if key not in cached:
        alike = (info for info in known_machines(state).values() if info.os == spec.os)
        cached[key] = not all(why_infeasible(spec, task, info) for info in alike)
    return cached[key]
