"""Passes each event to the rule that handles it, and then does the work that the changes call for."""

from harvester.errors import RequestError
from harvester_coordinator.core import events, job_commands, reservations, suspension
from harvester_coordinator.core.actions import Action, Send
from harvester_coordinator.core.agents import (
    central_settings,
    checkups,
    labels,
    reconcile,
    sessions,
    transfers,
    waking,
)
from harvester_coordinator.core.agents.orders import orders_for
from harvester_coordinator.core.events import Event
from harvester_coordinator.core.jobs import dependencies, notices
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.kinds.items import batches
from harvester_coordinator.core.kinds.items.array import ArrayJob
from harvester_coordinator.core.kinds.items.base import ItemJob
from harvester_coordinator.core.kinds.items.executor import ExecutorJob
from harvester_coordinator.core.placement.known_machines import machine_named
from harvester_coordinator.core.placement.planner import Planner
from harvester_coordinator.core.state.records import DeletionCause
from harvester_coordinator.core.state.site_state import SiteState


class EventDispatcher:
    """The part of the core that is about this site's own jobs and machines, as opposed to other sites."""

    def __init__(self, state: SiteState) -> None:
        self.planner = Planner(state)
        self._state = state

    def apply(self, event: Event) -> None:
        match event:
            case events.Reported(machine, report, host):
                reconcile.apply_report(self._state, machine, report, host)
            case events.SnapshotCommitted():
                self._state.note_committed(event)
            case events.NumbersReserved(user, count):
                self._state.numbers.reserve(user, count)
            case events.NoticeTried():
                notices.record_try(self._state, event)
            case events.Tick(wall_time):
                self._tick(wall_time)
            case _ if isinstance(event, events.JobEvent):
                self._apply_to_job(event)
            case _ if isinstance(event, events.ItemEvent):
                self._apply_to_items(event)
            case _ if isinstance(event, events.SiteEvent):
                self._apply_to_site(event)

    def place(self) -> None:
        """Starts what can start, unless the information policy says to wait for the answers to a poll."""
        state = self._state
        self._review_jobs()
        is_polling = state.poll.advance(
            state.now, lambda: sessions.poll_own_machines(state), in_need=bool(state.queue)
        )
        if state.pending.needs_placing and (state.policies.location.is_hasty or not is_polling):
            has_more = self.planner.place_all(may_offload=not is_polling)
            state.pending.needs_placing = has_more or is_polling
            self._review_jobs()

    def take_actions(self) -> list[Action]:
        """Returns the writes to the disk, followed by the orders that depend on them."""
        self._make_notices()
        transfers.review(self._state)
        actions = self._state.pending.take_writes()
        for machine in self._state.pending.take_agents_to_notify():
            if orders := orders_for(self._state, machine):
                actions.append(Send(machine, orders))
        actions += self._state.waking.take_packets()
        return actions

    def _make_notices(self) -> None:
        state = self._state
        for job_id in state.pending.take_jobs_with_news():
            if job := state.jobs.get(job_id):
                notices.review(state, job, rules_of(state, job_id).leading_task())

    def _review_jobs(self) -> None:
        state = self._state
        pending = self._state.pending
        while pending.parents_with_news or pending.dirty_jobs:
            if pending.parents_with_news:
                parent, results = pending.parents_with_news.popitem()
                dependencies.update_descendants(state, state.jobs[parent], results)
                continue
            job, _ = pending.dirty_jobs.popitem()
            if job in state.dispatches and isinstance(rules := rules_of(state, job), ItemJob):
                rules.review()

    def _apply_to_job(self, event: events.JobEvent) -> None:
        state = self._state
        match event:
            case events.Submitted():
                job_commands.submit(state, event)
            case events.Cancelled(job, admin):
                job_commands.cancel(state, job, admin=admin)
            case events.TasksCancelled():
                job_commands.cancel_tasks(state, event)
            case events.InputsClosed():
                job_commands.close_inputs(state, event)
            case events.Signalled():
                job_commands.send_signal(state, event)
            case events.Held():
                job_commands.hold(state, event)
            case events.Released():
                job_commands.release(state, event)
            case events.Retried():
                job_commands.retry(state, event)
            case events.Received(job, is_in_place) if job in state.finished:
                state.note_received(state.jobs[job], is_in_place=is_in_place)
            case events.Forgotten(job, by):
                job_commands.delete(state, job, DeletionCause.FORGOTTEN, by)
            case events.RoomNeeded(user, chosen):
                # A job may have been fetched, retried or forgotten since it was chosen.
                overdue = set(state.retention.overdue(user, state.now))
                for job in filter(overdue.__contains__, chosen):
                    job_commands.delete(state, job, DeletionCause.QUOTA)
            case events.MoveAsked(job, to, way):
                task = rules_of(state, job).task_to_move()
                self.planner.plan_move(task, None if to is None else machine_named(state, to), way)

    def _apply_to_items(self, event: events.ItemEvent) -> None:
        state = self._state
        match event:
            case events.BatchReturned(request) if task := state.live_task(request.attempt):
                batches.record_results(state, task, request)
            case events.BatchRequested(key, wants) if task := state.live_task(key):
                batches.assign_batch(state, task, wants)
            case events.CallsSubmitted(job):
                if not isinstance(rules := rules_of(state, job), ExecutorJob):
                    raise RequestError(f"job {job} is not an executor's")
                rules.add_calls(event)
            case events.OutputsMerged(job, round_number) if state.unmerged.get(job) == round_number:
                ArrayJob(state, state.jobs[job]).record_merged_output(event)

    def _apply_to_site(self, event: events.SiteEvent) -> None:
        state = self._state
        match event:
            case events.Drained():
                sessions.drain(state, event)
            case events.SettingChanged():
                central_settings.change(state, event)
            case events.CheckupAsked():
                checkups.ask(state, event)
            case events.Labelled():
                labels.change(state, event)
            case events.Revoked(member):
                if member in state.sessions:
                    sessions.revoke(state, member)
                for job in [job.id for job in state.jobs.values() if job.user == member]:
                    job_commands.cancel(state, job)
            case events.UserSuspended(user, reason):
                suspension.apply(state, user, reason)
            case events.Reserved():
                reservations.make(state, event)
            case events.Unreserved(name, by_admin):
                reservations.cancel(state, name, by_admin=by_admin)
            case events.WakingConfigured():
                waking.configure(state, event)
            case events.ResourceCounted(resource, free):
                state.scheduler.consumables.counts[resource] = free, state.now
                state.request_placement()
            case events.ConfigReloaded(config) if config != state.scheduler.config:
                state.apply_scheduling_config(config)
                reservations.review(state, state.wall_time)

    def _tick(self, wall_time: float | None) -> None:
        state = self._state
        state.wall_offset_s = 0.0 if wall_time is None else wall_time - state.now
        sessions.expire_silent(state)
        sessions.expire_backoffs(state)
        state.machine_index.trim()
        state.remote_sites.drop_old_offers(state.now)
        reservations.review(state, state.wall_time)
        for waiting in state.take_due_alarms():
            dependencies.note_time(state, waiting)
        for job in state.retention.take_expired(state.now):
            job_commands.delete(state, job, DeletionCause.EXPIRED)
        for job in state.retention.surplus(state.now):
            job_commands.delete(state, job, DeletionCause.TOO_MANY)
        for job in [*state.running_gangs, *state.dispatches, *state.services]:
            rules_of(state, job).tick()
        self.planner.review()
        waking.review(state)
