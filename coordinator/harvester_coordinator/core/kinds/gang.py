"""A parallel job, whose ranks start together, stand still together, and start again together.

Each rank is a task. All are first prepared, and are told to start once every one is ready. When one stops for
any reason but success, the rest are called off. The job is judged once none is left. A checkpoint counts only
if every rank made one in the same attempt.
"""

from msgspec.structs import replace

from harvester.errors import RequestError
from harvester.jobs.history_text import event_view
from harvester.model import AttemptEnd, CheckpointMode, EndReason, JobSpec, State, history
from harvester.model.views import EventView
from harvester.protocol.address import Addresses
from harvester.protocol.messages import AttemptReport
from harvester_coordinator.core.jobs import attempt_end
from harvester_coordinator.core.kinds.base import JobRules
from harvester_coordinator.core.state.records import CANCELLED, Attempt, Rank, Task, Verdict

_SAVE_EVERY_S = 600.0


class GangJob(JobRules):
    @classmethod
    def complete_spec(cls, spec: JobSpec) -> JobSpec:
        if spec.on:
            raise RequestError("ranks run on different machines, so --nodes takes --require in place of --on")
        return replace(
            spec, network=True, saving=CheckpointMode.OFF if spec.saving.has_runtime else spec.saving
        )

    def submit(self, submitted: JobSpec) -> None:
        ranks = [Task(self.job.id, index, Rank()) for index in range(self.job.spec.nodes)]
        self.state.add_job(self.job, ranks, None)

    def cancel(self, reason: str) -> None:
        if self.job.id not in self.state.running_gangs:
            super().cancel(reason)
            return
        for rank in self.tasks:  # A rank that has already stopped finishes together with the others.
            self.state.edit(rank).cancelling = True
            if rank.live:
                self.state.edit_attempt(rank)

    def can_be_saved_now(self, task: Task) -> bool:
        return self.job.spec.saving is CheckpointMode.FILES

    def evict_for_hold(self, task: Task, *, by_force: bool) -> None:
        super().evict_for_hold(task, by_force=True)

    def tasks_to_release(self) -> list[Task]:
        return self.tasks

    def call_off_hold(self, task: Task) -> None:
        """Does nothing, because another rank may have left already. They all leave, and start again."""

    def task_to_move(self) -> Task:
        if outcome := self.state.outcome_of(self.job.id):
            raise RequestError(f"job {self.job.id} is {outcome}, so there is nothing to move")
        raise RequestError(
            f"job {self.job.id} has {len(self.tasks)} ranks, which cannot be moved; hold and release it"
        )

    def end_attempt(self, task: Task, ending: AttemptEnd, *, lost_work: bool = True) -> None:
        state = self.state
        closed = attempt_end.close(state, task, ending, lost_work=lost_work)
        attempt = closed.attempt
        verdict = attempt_end.judge(state, closed)
        is_saved = ending.by is EndReason.PREEMPT and not lost_work
        was_called_off = attempt.is_called_off and ending.by in (EndReason.CANCEL, EndReason.WITHDRAWN)
        state.edit(task).role = Rank(CANCELLED if was_called_off else verdict)
        if attempt.eviction and attempt.eviction.comes_back:
            if is_saved:
                state.keep_room(attempt.machine, task)
            elif ending.by in (EndReason.PREEMPT, EndReason.UNSAVED):
                state.edit(self.tasks[0]).saves_periodically = False
        if not (is_saved or (verdict and verdict.state is State.DONE)):
            for rank in self.tasks:
                if rank.live and not rank.live.is_called_off:
                    state.edit_attempt(rank).is_called_off = True
        if not any(rank.live for rank in self.tasks):
            self._conclude()

    def may_adopt(self, task: Task) -> bool:
        return False

    def note_readiness_to_leave(self, task: Task, attempt: Attempt, report: AttemptReport) -> None:
        can_be_saved = report.started and report.savable and self.state.tasks[task.job][0].saves_periodically
        self.state.scheduler.allocations[task.id].can_be_saved = can_be_saved

    def after_report(self) -> None:
        """Starts the ranks once all are prepared, and makes each wait while another one is frozen."""
        live = [(rank, rank.live) for rank in self.tasks if rank.live]
        reports = [self.state.report_of(rank, attempt) for rank, attempt in live]
        if len(live) == len(self.tasks) and not live[0][1].peers:
            self._start_if_all_are_ready([attempt.machine for _, attempt in live], reports)
        frozen = [
            attempt
            for (_, attempt), report in zip(live, reports, strict=True)
            if report and report.frozen_by_owner
        ]
        for rank, attempt in live:
            waits_for = next((each.machine_name for each in frozen if each is not attempt), "")
            if attempt.waits_for != waits_for:
                self.state.edit_attempt(rank).waits_for = waits_for

    def tick(self) -> None:
        """Takes a checkpoint if one is due: all ranks save themselves, exit, and start again in place."""
        spec = self.job.spec
        ranks = self.tasks
        every_s = _SAVE_EVERY_S if spec.checkpoint_every_s is None else spec.checkpoint_every_s
        if spec.saving is not CheckpointMode.FILES or not every_s or not ranks[0].saves_periodically:
            return
        if all(_has_run_since(rank, self.state.now - every_s) for rank in ranks):
            for rank in ranks:
                self.state.evict(rank, "all ranks stop for a checkpoint", by_force=True, comes_back=True)

    def history_views(self) -> list[EventView]:
        """Returns rank 0's history, followed by what has happened only to other ranks."""
        views = super().history_views()
        shared = [entry.event for entry in self.tasks[0].history]
        for rank in self.tasks[1:]:
            own = (entry for entry in rank.history if entry.event not in shared)
            views += (event_view(entry, f"rank {rank.index}: ") for entry in own)
        return views

    def _start_if_all_are_ready(self, machines: list[str], reports: list[AttemptReport | None]) -> None:
        ports = [report.port for report in reports if report and report.caught_up]
        are_available = all(self.state.is_available(self.state.machines[machine]) for machine in machines)
        if len(ports) == len(machines) and are_available:
            peers = tuple(zip(self._hosts_of(machines), ports, strict=True))
            for rank in self.tasks:
                self.state.edit_attempt(rank).peers = peers

    def _hosts_of(self, machines: list[str]) -> list[str]:
        """An agent on the coordinator's own machine may call it over loopback, where no other rank could."""
        hosts = [self.state.sessions[machine].host for machine in machines]
        if all(map(_is_loopback, hosts)):
            return hosts
        own = Addresses.parse(self.state.site.address)[0].host
        return [own if _is_loopback(host) else host for host in hosts]

    def _conclude(self) -> None:
        ranks = self.tasks
        kept_machines = [machine for rank in ranks if (machine := self.state.free_kept_room(rank))]
        verdicts = [rank.role.verdict if isinstance(rank.role, Rank) else None for rank in ranks]
        # A rank that has lost a peer often exits with an error. That is not the job's fault.
        culprits = [
            (rank, verdict)
            for rank, verdict in zip(ranks, verdicts, strict=True)
            if verdict and verdict.state is State.FAILED and (rank.exit_code is None or None not in verdicts)
        ]
        if self.is_being_cancelled():
            self._finish(CANCELLED)
        elif culprits:
            culprit, verdict = min(culprits, key=lambda pair: _last_ended_at(pair[0]))
            for rank in ranks:
                self.state.edit(rank).exit_code = culprit.exit_code
            cause = verdict.reason or f"it exited with {culprit.exit_code}"
            self._finish(Verdict(State.FAILED, f"rank {culprit.index}: {cause}"))
        elif all(verdict and verdict.state is State.DONE for verdict in verdicts):
            self._finish(Verdict(State.DONE))
        else:
            self._start_again(kept_machines)

    def _finish(self, verdict: Verdict) -> None:
        for rank in self.tasks:
            self.state.finish_task(rank, verdict)

    def _start_again(self, kept_machines: list[str]) -> None:
        ranks = self.tasks
        saved_by_all = set.intersection(
            *({each.attempt for each in rank.usable_checkpoints} for rank in ranks)
        )
        hold = next((rank.hold for rank in ranks if rank.hold), None)
        memory_bytes = max(rank.memory_bytes for rank in ranks)
        for rank in map(self.state.edit, ranks):
            rank.role = Rank()
            rank.result = None
            rank.exit_code = None
            rank.hold = hold
            rank.memory_bytes = memory_bytes
            rank.checkpoints = [each for each in rank.checkpoints if each.attempt in saved_by_all]
            rank.passed_over = 0
        stays_in_place = len(kept_machines) == len(ranks)
        if ranks[0].attempts and not stays_in_place:
            self.state.log(ranks[0], history.GangRestarted(from_checkpoint=bool(saved_by_all)))
        self.state.enqueue(ranks[0], bound_for=kept_machines if stays_in_place else [])


def _has_run_since(rank: Task, time: float) -> bool:
    attempt = rank.live
    if attempt is None or attempt.restored_at is None or attempt.eviction or attempt.is_called_off:
        return False
    return attempt.state is State.RUNNING and not attempt.waits_for and attempt.restored_at <= time


def _last_ended_at(rank: Task) -> float:
    return rank.attempts[-1].ended_at if rank.attempts else 0.0


def _is_loopback(host: str) -> bool:
    return host.startswith("127.") or host == "::1"
