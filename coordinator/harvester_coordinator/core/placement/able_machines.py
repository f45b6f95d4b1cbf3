"""Finds the machines that meet a task's requirements. A search of all machines is made once, and cached."""

from collections.abc import Iterator, Mapping
from itertools import islice

from harvester.model import SAVES_PROCESSES, JobSpec, MachineInfo
from harvester_coordinator.core.placement.filters import (
    FreeCapacity,
    requirements_of,
    why_ineligible,
    why_infeasible,
)
from harvester_coordinator.core.placement.known_machines import borrowable, known_machines
from harvester_coordinator.core.state.records import Task
from harvester_coordinator.core.state.remote_sites import RemoteMachineId
from harvester_coordinator.core.state.site_state import SiteState

_TRIED_FIRST = 256
"""Most tasks fit most machines, so this many are tried before the site is searched."""


def own_among(state: SiteState, task: Task, rooms: Mapping[str, FreeCapacity]) -> Iterator[FreeCapacity]:
    """Yields these rooms on the site's own machines, but for some that could never run the task."""
    if len(rooms) <= _TRIED_FIRST:
        yield from rooms.values()
        return
    index = state.machine_index
    spec = state.effective_spec(task)
    key = requirements_of(spec, task)
    able = index.own_by_name.get(spec.on, []) if spec.on else index.able_here.get(key)
    tried: dict[str, FreeCapacity] = {}
    if able is None:
        for room in islice(rooms.values(), _TRIED_FIRST):
            tried[room.id] = room
            yield room
        able = [machine for machine, info in index.own.items() if not why_infeasible(spec, task, info)]
        index.able_here[key] = able
    machines = able if 2 * len(able) < len(rooms) else rooms
    yield from (rooms[machine] for machine in machines if machine in rooms and machine not in tried)


def could_borrow_for(state: SiteState, task: Task) -> bool:
    """Says whether another site lists a machine that could be offered the task, whatever room it has."""
    spec = state.effective_spec(task)
    cached = state.machine_index.pool.able_elsewhere
    key = requirements_of(spec, task)

    def is_eligible(machine: RemoteMachineId) -> bool:
        return not why_ineligible(state, spec, task, machine[1], state.remote_sites.machines[machine].ad.info)

    if key not in cached:
        cached[key] = next(_able_elsewhere(state, task), None)
    if (first := cached[key]) is None:
        return False
    return is_eligible(first) or any(map(is_eligible, _able_elsewhere(state, task)))


def sites_for(state: SiteState, task: Task) -> set[str]:
    """Returns the other sites that list a machine which meets the task's requirements."""
    cached = state.machine_index.pool.able_sites
    key = requirements_of(state.effective_spec(task), task)
    if key not in cached:
        cached[key] = {site for site, _ in _able_elsewhere(state, task)}
    return cached[key]


def examples_for_saving(state: SiteState, spec: JobSpec, task: Task) -> list[MachineInfo]:
    """Returns one machine that meets the requirements and saves processes, or else up to two that do not."""
    cached = state.machine_index.pool.examples_for_saving
    key = requirements_of(spec, task)
    if key not in cached:
        machines = known_machines(state).values()
        saving = (info for info in machines if SAVES_PROCESSES in info.capabilities)
        first = next((info for info in saving if not why_infeasible(spec, task, info)), None)
        able = (info for info in machines if not why_infeasible(spec, task, info))
        cached[key] = [first] if first else list(islice(able, 2))
    return cached[key]


def _able_elsewhere(state: SiteState, task: Task) -> Iterator[RemoteMachineId]:
    spec = state.effective_spec(task)
    return (key for key, remote in borrowable(state) if not why_infeasible(spec, task, remote.ad.info))
