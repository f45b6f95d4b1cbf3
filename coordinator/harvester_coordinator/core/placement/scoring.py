"""Picks the best of the machines that may run a task."""

import heapq
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from harvester.jobs import data_hints
from harvester.model import SAVES_PROCESSES, EndReason, JobSpec
from harvester_coordinator.core.placement.filters import FreeCapacity, why_ineligible
from harvester_coordinator.core.state.records import Task, environment_hash
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.policies import Candidate, Need

WASTED_EVICTIONS_MAX = 3
"""A task that has lost work to this many evictions prefers dedicated machines."""
_NO_FAULT_OF_THE_MACHINE = (EndReason.UNSAVED, EndReason.PREEMPT)
_CHOICES_MAX = 128
"""A location policy is asked about at most this many machines beyond those that are needed."""


class _Data(NamedTuple):
    """The numbers by which machines say that they hold a task's data."""

    checkpoint_hint: int
    input_hints: frozenset[int]
    input_bytes: int

    @classmethod
    def of(cls, state: SiteState, task: Task, spec: JobSpec) -> "_Data":
        checkpoint_hint = data_hints.for_checkpoint(*task.id)
        if spec.data is None:
            return cls(checkpoint_hint, frozenset(), 0)
        user = state.jobs[task.job].user
        input_hints = frozenset(data_hints.for_chunk(user, digest) for digest in spec.data.chunks)
        return cls(checkpoint_hint, input_hints, spec.data.size_bytes)

    def bytes_missing_from(self, room: FreeCapacity) -> int:
        missing = self.input_hints - room.data_hints
        return self.input_bytes * len(missing) // len(self.input_hints) if missing else 0


def input_hints_of(state: SiteState, task: Task) -> frozenset[int]:
    return _Data.of(state, task, state.jobs[task.job].spec).input_hints


def choose(state: SiteState, task: Task, rooms: Iterable[FreeCapacity], count: int = 1) -> list[FreeCapacity]:
    """Takes room for the task on that many of the best machines, or on none if too few would do."""
    spec = state.effective_spec(task)
    data = _Data.of(state, task, spec)
    able = (
        room
        for room in rooms
        if not (room.why_full(spec) or why_ineligible(state, spec, task, room.id, room.machine.info))
    )
    chosen = list(islice(able, count + _CHOICES_MAX))
    if len(chosen) < count:
        return []
    if len(chosen) > count:
        chosen = _best(state, task, spec, data, chosen, count)
    for room in chosen:
        room.take(spec)
    return chosen


def _best(
    state: SiteState, task: Task, spec: JobSpec, data: _Data, rooms: list[FreeCapacity], count: int
) -> list[FreeCapacity]:
    """Applies a few fixed preferences first. The location policy decides among machines that tie on those."""
    need = _need(state, task)
    environment = environment_hash(spec.environment)
    reservations = state.scheduler.reservations.by_node
    last = task.attempts[-1] if task.attempts else None
    just_left = last.machine if last and last.ended_by not in _NO_FAULT_OF_THE_MACHINE else None
    prefers_dedicated = task.wasted_evictions >= WASTED_EVICTIONS_MAX
    prefers_saving_processes = spec.is_savable_only_as_processes

    def score(room: FreeCapacity) -> tuple[bool, bool, bool, bool, int, float, int]:
        info = room.machine.info
        # A reserved machine that has passed the filters is reserved for this very user.
        is_reserved = any(each.start <= state.now for each in reservations.get(room.id, ()))
        return (
            is_reserved,
            prefers_dedicated and info.dedicated,
            prefers_saving_processes and SAVES_PROCESSES in info.capabilities,
            room.id != just_left,
            -info.gpus,  # GPUs are better kept for the jobs that need them.
            -state.policies.location.cost(need, _candidate(room, data, environment)),
            room.cpus,
        )

    return heapq.nlargest(count, rooms, key=score)


def _need(state: SiteState, task: Task) -> Need:
    needs = state.resource_request(task)
    return Need(
        user=needs.user,
        cpus=needs.cpus,
        memory_bytes=needs.memory_bytes,
        run_s=needs.time_s,
        can_be_saved=needs.can_be_saved,
        bulk_bytes=task.bulk_bytes,
    )


def _candidate(room: FreeCapacity, data: _Data, environment: int | None) -> Candidate:
    info = room.machine.info
    return Candidate(
        name=info.name,
        cpus=info.cpus,
        free_cpus=room.cpus,
        memory_bytes=info.memory_bytes,
        free_memory_bytes=room.memory_bytes,
        offered_at=room.offered_at,
        has_chunks=data.checkpoint_hint in room.data_hints,
        missing_input_bytes=data.bytes_missing_from(room),
        has_environment=environment is None or environment in room.machine.environments,
        forecast=room.forecast,
    )
