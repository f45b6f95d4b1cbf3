"""Decides which machine gets which task, and where running tasks move.

A task goes first to a machine that was kept for it, then to one of the site's own, and then to a borrowed
one.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from harvester.errors import ErrorCode, RequestError
from harvester.model import MigrationMode, State, history
from harvester.protocol.messages import AttemptReport
from harvester_coordinator.core.placement import scoring, sending_ahead
from harvester_coordinator.core.placement.cluster_view import ClusterView
from harvester_coordinator.core.placement.filters import FreeCapacity
from harvester_coordinator.core.placement.offload import OffloadPlanner
from harvester_coordinator.core.placement.savability import why_unsavable
from harvester_coordinator.core.state.records import Attempt, Machine, Move, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import Demand

_WORTH_PREPARING_BYTES = 64 << 20
"""A smaller job that moves by disk is sent before a destination could get ready for it."""


class Planner:
    def __init__(self, state: SiteState) -> None:
        self._state = state
        self._cluster = ClusterView(state)

    def place_all(self, *, may_offload: bool) -> bool:
        """Returns whether there is more to do at the next event."""
        state = self._state
        cluster = self._refreshed()
        for task, machines in state.pending.take_bound_tasks():
            if request := state.scheduler.waiting.requests.get(task.id):
                cluster.start(request, [cluster.rooms[each] for each in machines if each in cluster.rooms])
        has_more = state.scheduler.start_all(cluster, state.now)
        migrating = [(task, task.live) for task in list(state.migrating.values()) if task.live]
        for task, attempt in migrating:
            self._resume_in_place_if_possible(task, attempt)
        stranded = [task for task, attempt in migrating if not self._find_destination(task, attempt)]
        if may_offload and not has_more:
            may_make_way = state.policies.selection.takes_running and state.queue and cluster.open_nodes
            if state.remote_sites.peers.sites or may_make_way:
                state.demand = OffloadPlanner(state, self._refreshed(), stranded).review()
            else:
                state.demand = Demand()
        for task, attempt in migrating:
            reported = state.report_of(task, attempt)
            if attempt.move and reported:
                self._prepare_destination(task, attempt, attempt.move, reported)
        return has_more

    def demand(self) -> Demand:
        """Returns the work that waits. A site with no peers computes that only when it is asked."""
        if self._state.remote_sites.peers.sites:
            return self._state.demand
        return OffloadPlanner(self._state, self._refreshed(), []).demand()

    def review(self) -> None:
        """Takes account of passing time, in which requests starve, predictions lapse and shares come due."""
        self._state.scheduler.review(self._refreshed(), self._state.now)
        if self._state.queue and self._cluster.open_nodes:
            self._state.request_placement()
        if self._state.to_send_ahead:
            sending_ahead.review(self._state, self._cluster)

    def plan_move(self, task: Task, to: Machine | None, way: MigrationMode) -> None:
        """Plans the move that a user has asked for, or raises the reason why there can be none."""
        state = self._state
        attempt = self._movable_attempt(task, way)
        cluster = self._refreshed()
        if (
            attempt.move
            and (to is None or to.id == attempt.move.destination)
            and self._keep_room(task, attempt.move)
        ):
            state.set_move(task, replace(attempt.move, asked=True, way=way))
            return
        if to is not None and to.id == attempt.machine:
            raise RequestError(f"job {task.job} is already on {to.info.name}")
        if to is not None and (reason := cluster.why_refused(task, to)):
            raise RequestError(f"{to.info.name} cannot take job {task.job}: {reason}", ErrorCode.NO_ROOM)
        anywhere = cluster.open_rooms_for(task), cluster.borrowed_rooms_for(task)
        choices: Iterable[Iterable[FreeCapacity]] = [[cluster.rooms[to.id]]] if to else anywhere
        if not any(self._move_to_best(task, attempt, rooms, asked=True, way=way) for rooms in choices):
            raise RequestError(
                f"no other machine can take job {task.job} now; see `harvester machines`", ErrorCode.NO_ROOM
            )

    def _movable_attempt(self, task: Task, way: MigrationMode) -> Attempt:
        attempt = task.live
        if attempt is None or not attempt.started or attempt.state is State.MOVING or attempt.eviction:
            raise RequestError(
                f"job {task.job} is {task.state}, so there is nothing to move", ErrorCode.TOO_EARLY
            )
        reported = self._state.report_of(task, attempt)
        spec = self._state.effective_spec(task)
        refusal = reported.why_unsaved if reported and attempt.last_save_failed else ""
        if reported is None or not reported.savable:
            machine = self._state.machines[attempt.machine].info
            cause = refusal or why_unsavable(spec, [machine]) or "it is not ready for that yet"
            raise RequestError(
                f"job {task.job} cannot be saved, so moving it would lose its work: {cause}",
                ErrorCode.TOO_EARLY,
            )
        if refusal and attempt.state is State.SUSPENDED:  # The cause cannot pass while the job stands still.
            raise RequestError(
                f"job {task.job} is frozen, and could not be saved on {attempt.machine_name}: {refusal}"
            )
        if way is MigrationMode.PRECOPY and spec.saving.saves_only_files:
            raise RequestError(f"job {task.job} has --checkpoint {spec.saving}, so it can move only by disk")
        return attempt

    def _refreshed(self) -> ClusterView:
        self._cluster.refresh(self._state.pending.take_dirty_machines())
        self._state.scheduler.shares.total = self._cluster.total
        return self._cluster

    def _move_to_best(
        self, task: Task, attempt: Attempt, rooms: Iterable[FreeCapacity], *, asked: bool, way: MigrationMode
    ) -> bool:
        chosen = scoring.choose(self._state, task, (room for room in rooms if room.id != attempt.machine))
        if chosen:
            self._state.set_move(task, Move(chosen[0].id, asked, way))
        return bool(chosen)

    def _find_destination(self, task: Task, attempt: Attempt) -> bool:
        """Offers a task the site's own machines. Returns False if it wants to leave instead."""
        state = self._state
        reported = state.report_of(task, attempt)
        is_ready = reported is not None and reported.wants_another_machine
        wants_to_leave = is_ready and not attempt.eviction
        if attempt.move:
            is_of_use = wants_to_leave or (attempt.move.is_ahead and reported and reported.expects_owner)
            self._call_off_if_pointless(task, attempt.move, stays=reported is not None and not is_of_use)
        if attempt.move and wants_to_leave and not self._keep_room(task, attempt.move):
            state.set_move(task, None)
        if attempt.move:
            return True
        if not wants_to_leave:
            del state.migrating[task.id]
            return True
        # Taking the room of a machine that holds another job's checkpoints would waste their journey.
        for may_waste in (False, True):
            rooms = (
                room
                for room in self._cluster.open_rooms_for(task)
                if not state.scheduler.request_keeping(room.id)
                and sending_ahead.is_awaited_at(state, room.id) == may_waste
            )
            if self._move_to_best(task, attempt, rooms, asked=False, way=MigrationMode.AUTO):
                return True
        return False

    def _keep_room(self, task: Task, move: Move) -> bool:
        """Makes an ordinary move of one that was only sent ahead. Returns False if it finds no room."""
        if not move.is_ahead:
            return True
        has_room = self._take_room(task, move.destination)
        if has_room:
            self._state.set_move(task, replace(move, is_ahead=False))
        return has_room

    def _resume_in_place_if_possible(self, task: Task, attempt: Attempt) -> None:
        """Keeps room for a saved job on its own machine, if the owner has left. Its chunks are there."""
        reported = self._state.report_of(task, attempt)
        is_stranded = reported and reported.is_only_on_disk and not (attempt.move or attempt.eviction)
        if is_stranded and self._take_room(task, attempt.machine):
            self._state.set_move(task, Move(attempt.machine, asked=False, way=MigrationMode.DISK))

    def _take_room(self, task: Task, machine: str) -> bool:
        room = self._cluster.nodes.get(machine)
        if room is None or self._state.scheduler.request_keeping(machine):
            return False
        return bool(scoring.choose(self._state, task, [room]))

    def _call_off_if_pointless(self, task: Task, move: Move, *, stays: bool) -> None:
        is_closed = self._is_closed(move.destination)
        if is_closed and move.asked:
            self._state.log(task, history.MoveCalledOff("its destination no longer takes guests"))
        if is_closed or (stays and not move.asked):
            self._state.set_move(task, None)

    def _prepare_destination(self, task: Task, attempt: Attempt, move: Move, reported: AttemptReport) -> None:
        """Numbers the attempt that will fetch the job's state while that is still being sent."""
        state = self._state
        room = self._cluster.rooms.get(move.destination)
        # The attempt would only wait for the link, and its rounds would perhaps be taken beside an owner.
        is_futile = (state.uploads.is_congested or state.downloads.is_congested) and not move.asked
        if not (room and move.may_prepare) or (is_futile and not move.successor):
            return
        is_precopy = reported.wants_destination and move.way is not MigrationMode.DISK
        is_leaving = reported.started and (move.asked or reported.saved_and_frozen)
        has_much_to_send = reported.bulk_bytes >= _WORTH_PREPARING_BYTES and room.id != attempt.machine
        if is_precopy and (move.is_by_disk or not move.successor):
            state.set_move(task, replace(self._with_successor(task, move), is_by_disk=False))
            state.log(task, history.PrecopyBegan(room.machine.info.name))
        elif is_leaving and has_much_to_send and not move.successor:
            state.set_move(task, replace(self._with_successor(task, move), is_by_disk=True))

    def _with_successor(self, task: Task, move: Move) -> Move:
        if move.successor:
            return move
        successor, boot = self._state.number_an_attempt(task, move.destination)
        return replace(move, successor=successor, boot=boot)

    def _is_closed(self, machine: str) -> bool:
        """Says whether a machine takes no guests. After our restart it has one lease to report in."""
        session = self._state.sessions.get(machine)
        may_yet_report = session is not None and session.report is None and not session.expired
        return machine not in self._cluster.rooms and not may_yet_report
