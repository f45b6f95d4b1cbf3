"""Sends a running job's checkpoints ahead to another machine, while its own machine expects its owner.

The other machine gets a prepared attempt that only fetches. No room is kept for it, so it delays no other
job. It becomes an ordinary move if the job must leave while that machine still has room.
"""

from collections.abc import Iterator
from copy import copy

from harvester.model.forecast import chance_of_return
from harvester_coordinator.core.placement import scoring
from harvester_coordinator.core.placement.cluster_view import ClusterView
from harvester_coordinator.core.placement.filters import FreeCapacity
from harvester_coordinator.core.state.records import Attempt, Move, Task
from harvester_coordinator.core.state.site_state import SiteState

_SAFE_FOR_S = 2 * 3600.0
_RISK_MAX = 0.5
"""A machine is sent nothing ahead if its own owner is more likely than this to come within `_SAFE_FOR_S`."""
_AT_ONCE_MAX = 16
"""One review plans for no more tasks than this, so that it does not hold up the coordinator."""


def review(state: SiteState, cluster: ClusterView) -> None:
    """Chooses a machine for each task that wants one, and gives up those that have filled up since."""
    unplanned: list[tuple[Task, Attempt]] = []
    for task in list(state.to_send_ahead.values()):
        attempt = task.live
        assert attempt is not None
        reported = state.report_of(task, attempt)
        move = attempt.move
        if not (reported and reported.would_be_sent_ahead) or reported.wants_another_machine:
            del state.to_send_ahead[task.id]
        elif move is None and _may_be_sent(state, task, attempt):
            unplanned.append((task, attempt))
        elif move and move.is_ahead:
            room = cluster.rooms.get(move.destination)
            if room and room.why_full(state.effective_spec(task)):
                state.set_move(task, None)
    if unplanned:
        _plan(state, cluster, unplanned[:_AT_ONCE_MAX])


def is_awaited_at(state: SiteState, machine: str) -> bool:
    """Says whether some job is being sent ahead to this machine."""
    return any(_tasks_sent_to(state, machine))


def _plan(state: SiteState, cluster: ClusterView, unplanned: list[tuple[Task, Attempt]]) -> None:
    for task, attempt in unplanned:
        state.to_send_ahead[task.id] = state.to_send_ahead.pop(task.id)  # The next review tries others first.
        rooms = (
            _as_if_all_had_come(state, room)
            for room in cluster.open_rooms_for(task)
            if room.id != attempt.machine and chance_of_return(room.forecast, _SAFE_FOR_S) <= _RISK_MAX
        )
        for room in scoring.choose(state, task, rooms):
            successor, boot = state.number_an_attempt(task, room.id)
            state.set_move(task, Move(room.id, asked=False, successor=successor, boot=boot, is_ahead=True))


def _as_if_all_had_come(state: SiteState, room: FreeCapacity) -> FreeCapacity:
    left = copy(room)
    for task in _tasks_sent_to(state, room.id):
        left.take(state.effective_spec(task))
    return left


def _tasks_sent_to(state: SiteState, machine: str) -> Iterator[Task]:
    prepared = state.sessions[machine].prepared.values()
    return (task for task in prepared if task.live and task.live.move and task.live.move.is_ahead)


def _may_be_sent(state: SiteState, task: Task, attempt: Attempt) -> bool:
    """An attempt gets its GPUs as it is prepared, and a replica uses up every machine that it touches."""
    spec = state.jobs[task.job].spec
    return task.checkpoint is not None and not (attempt.eviction or spec.gpus or spec.replicas > 1)
