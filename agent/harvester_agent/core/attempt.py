"""Holds one attempt as its agent sees it, and applies the attempt's own events."""

import math
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from harvester.formatting.text import clip
from harvester.model import (
    KILLED,
    LONG_TEXT_MAX,
    AttemptEnd,
    AttemptKey,
    CheckpointMode,
    EndReason,
    Gang,
    JobSpec,
    MigrationMode,
    RunUsage,
    Signal,
    Snapshot,
    State,
)
from harvester.protocol.messages import Assignment, AttemptReport, TransferProgress
from harvester_agent.core import events
from harvester_agent.core.actions import Action, Persist, Upload
from harvester_agent.core.attempt_phases import (
    ACTIVE,
    INTERRUPTED,
    STANDING_STILL,
    TRANSITIONS,
    Phase,
    Trigger,
)
from harvester_agent.core.checkpoint_cost import CheckpointCostModel
from harvester_agent.core.events import AttemptEvent, RecoveryRecord
from harvester_agent.core.health import HealthRecord
from harvester_agent.core.migration import Migration
from harvester_agent.core.policy import AgentPolicy

_AGENT_DIED = AttemptEnd(EndReason.LOST, detail="its agent died")
_CANCELLED_WHILE_SAVED = AttemptEnd(EndReason.CANCEL, KILLED)
_KILLED_BY_SIGNAL = 128
_BULK_BYTES_MIN = 16 << 20
_FIRST_CHECKPOINT_S = 20.0
_SAVING_S_MAX = 600.0
"""A job's time limit runs again once a single saving or loading has taken this long."""
_FIRST_WARNING_S = 10.0
"""A job whose time warning is due from its start has this long to set its handler, or half of its limit."""
_SELDOM_S = 600.0
"""Checkpoints come no more often than this if their cost cannot be seen: a program's own, and refused ones.
"""


class Termination(NamedTuple):
    """An attempt has been sent SIGTERM. It can still be frozen, so its grace counts running time."""

    ending: AttemptEnd
    kill_after_s: float
    """The attempt is killed when its `ran_s` reaches this."""


class AttemptState(Struct):
    """All that the agent's core knows of one attempt. Its phase changes only through `transition`.

    Times whose names end in `after_s` or `since_s` are values of `ran_s`, so they stand still with the job.
    """

    assignment: Assignment
    phase: Phase = Phase.FETCHING

    # These describe starting and running.
    started: bool = False
    restored: bool = False
    """The job has started and, if it had a checkpoint, has loaded that."""
    was_prepared: bool = False
    caught_up: bool = False
    """The attempt is prepared, and has fetched the newest checkpoint."""
    awaits_proceed: bool = False
    """The attempt has been fetched or saved, and does nothing until it gets `Proceed`."""
    ran_s: float = 0.0
    gpus: tuple[int, ...] = ()
    port: int = 0
    usage: events.ResourceUsage = field(default_factory=events.ResourceUsage)
    largest_bytes: int = 0
    """The job's memory and files together have been this large."""
    frozen_at: float = math.inf
    """The attempt was frozen for the owner at this time."""
    turns: int = 0
    """This counts how often it has been thawed since the owner came."""
    is_stalled: bool = False
    """Its home has said that another rank is frozen."""
    health: HealthRecord = field(default_factory=HealthRecord)
    first_policy: AgentPolicy | None = None
    """If the settings have changed since the attempt came, it is still held to the limits of these."""

    # These describe signals.
    signals: list[tuple[int, Signal]] = field(default_factory=list)
    """These are the signals in the latest orders from the job's home, each with its number."""
    last_signal: int = 0
    warned_after_s: float | None = None
    """The job had the warning of its time limit at this time, or had had it by then."""

    # These describe saving.
    savable: bool = False
    is_transparent: bool = False
    """The job does not know that it is being saved."""
    has_safe_points: bool = True
    """The job can be saved only at certain places in its code."""
    lossless: bool = False
    """The job has done no work since its last checkpoint."""
    save_asked: bool = False
    asked_after_s: float = 0.0
    saved_after_s: float = 0.0
    """The job was last saved at this time, or last failed to be."""
    recorded_after_s: float = 0.0
    """The newest checkpoint that the home has recorded is from this time."""
    forked_after_s: float | None = None
    """A copy of the job, made at this time, is being saved."""
    save_failed: bool = False
    failed_saves: int = 0
    why_unsaved: str = ""
    saving_since_s: float | None = None
    """The job has been being saved or loaded since this time."""
    saving_s: float = 0.0
    """This much of `ran_s` has gone on saving and loading."""
    lacks_memory_since_s: float | None = None
    """Since this time, saving or loading has been taking more memory than can be spared."""
    is_told_to_stop_saving: bool = False
    costs: CheckpointCostModel = field(default_factory=CheckpointCostModel)
    snapshot: Snapshot | None = None
    """This is the one checkpoint or result that the home has not recorded yet."""
    uploaded: bool = False
    refusal: str = ""
    """The home had no room for the checkpoint, and said this.

    The checkpoint is sent again if the job is killed, and given up if the job runs on.
    """
    waits_for_room_since: float = math.inf
    has_stopped_waiting_for_room: bool = False
    upload_bytes_per_s: int = 0
    owner_expected_in_s: float = math.inf
    """The machine's forecast gives this. It is 0 once the owner may come at any moment."""

    # These describe a long upload or download.
    transfer: TransferProgress | None = None
    must_pause: bool = False
    """The home has given its link to other transfers."""
    is_paused: bool = False

    # These describe leaving and ending.
    leave_reason: EndReason | None = None
    leave_asked_at: float = math.inf
    must_leave: bool = False
    """If the attempt is preempted, it leaves even if it cannot be saved."""
    would_restart: bool = False
    """The attempt is frozen and cannot be saved, and has waited as long as the work that it would lose."""
    has_room_to_restart: bool = False
    """Its home has answered `would_restart`, and keeps room for it on another machine."""
    way_asked: MigrationMode = MigrationMode.AUTO
    migration: Migration | None = None
    cancelled: bool = False
    breach: AttemptEnd | None = None
    """The attempt has broken a limit, and must end in this way."""
    termination: Termination | None = None
    ending: AttemptEnd | None = None
    final_usage: RunUsage | None = None

    @classmethod
    def assigned(cls, assignment: Assignment) -> "AttemptState":
        attempt = cls(assignment)
        attempt.follow(assignment)
        return attempt

    @classmethod
    def recovered(cls, recovery_record: RecoveryRecord) -> "AttemptState":
        return cls(
            recovery_record.assignment,
            Phase.ENDED,
            started=True,
            lossless=recovery_record.lossless,
            snapshot=recovery_record.snapshot,
            ending=recovery_record.ending,
            final_usage=recovery_record.usage,
        )

    @property
    def key(self) -> AttemptKey:
        return self.assignment.key

    @property
    def spec(self) -> JobSpec:
        return self.assignment.spec

    @property
    def is_active(self) -> bool:
        return self.phase in ACTIVE

    @property
    def takes_room(self) -> bool:
        return self.phase is not Phase.ENDED and not self.assignment.is_ahead

    @property
    def time_left_s(self) -> float:
        """Returns what is left of `--time`. A batch worker times each item by itself."""
        if not self.spec.time_s or self.assignment.is_batch_worker:
            return math.inf
        return self.spec.time_s - (self.ran_s - self.saving_s)

    @property
    def warning_in_s(self) -> float:
        """Returns the running time after which the job must be warned of its time limit."""
        warning = self.spec.time_warning
        if not (warning and self.spec.time_s) or self.warned_after_s is not None:
            return math.inf
        if warning.before_s < self.spec.time_s:
            return self.time_left_s - warning.before_s
        return self.time_left_s - max(self.spec.time_s - _FIRST_WARNING_S, self.spec.time_s / 2)

    @property
    def takes_signals(self) -> bool:
        """Says whether the job is at work, so that its next checkpoint would hold the effect of a signal."""
        is_being_halted = self.save_asked and not self.has_safe_points
        is_at_work = self.phase is Phase.RUNNING and self.restored and not self.awaits_proceed
        return is_at_work and not (self.is_saving or is_being_halted)

    @property
    def is_saving_itself(self) -> bool:
        """A program that writes its own checkpoint has been sent its signal, and has not yet exited."""
        return self.spec.saving is CheckpointMode.FILES and self.save_asked

    @property
    def is_saving(self) -> bool:
        return self.saving_since_s is not None or self.is_saving_itself

    @property
    def is_copying(self) -> bool:
        return bool(self.migration and self.migration.is_copying)

    @property
    def can_be_saved(self) -> bool:
        is_alone = (
            not isinstance(self.spec.kind, Gang) or self.leave_reason is EndReason.PREEMPT
        )  # Ranks are saved only together.
        return self.savable and is_alone and not self.save_failed

    @property
    def needs_to_run(self) -> bool:
        """Says whether work would be lost if the attempt could not have a turn beside the owner."""
        return self.termination is not None or (self.can_be_saved and not self.lossless)

    @property
    def checkpoint_due_after_s(self) -> float:
        """Returns when the next checkpoint is due.

        A script's first comes early, to show whether it can be saved.
        """
        if (every_s := self.spec.checkpoint_every_s) is None:
            is_opaque = self.spec.saving is CheckpointMode.FILES or self.save_failed
            every_s = max(
                _SELDOM_S if is_opaque else 0.0, self.costs.interval_s(self.assignment.loss_every_s)
            )
        every_s = every_s or math.inf
        if self._prepares_for_owner:
            # Each checkpoint comes half way between the last one and the owner.
            half_way_s = (self.ran_s - self.saved_after_s + self.owner_expected_in_s) / 2
            every_s = min(every_s, max(half_way_s, self.costs.interval_before_owner_s))
        is_untried = self.is_transparent and not self.saved_after_s
        return self.saved_after_s + (min(every_s, _FIRST_CHECKPOINT_S) if is_untried else every_s)

    @property
    def _prepares_for_owner(self) -> bool:
        """Says whether the job is checkpointed more often, so that little is left to send when it leaves."""
        is_allowed = self.spec.checkpoint_every_s != 0 and self.spec.saving is not CheckpointMode.FILES
        is_of_use = self.savable and not self.save_failed and self.costs.is_worth_preparing
        return self.owner_expected_in_s < math.inf and is_allowed and is_of_use

    @property
    def state(self) -> State:
        if not self.started:
            return State.QUEUED
        if self.phase in STANDING_STILL:
            return State.SUSPENDED
        is_being_saved = self.phase is Phase.THAWED and not self.termination
        is_leaving = is_being_saved or (self.ending and not self.ending.by.has_result)
        return State.MOVING if is_leaving else State.RUNNING

    def transition(self, trigger: Trigger) -> None:
        self.phase = TRANSITIONS[self.phase, trigger]

    def spend(self, seconds: float) -> None:
        """Counts time in which the attempt was not frozen."""
        is_saving = self.saving_since_s is not None and self.ran_s < self.saving_since_s + _SAVING_S_MAX
        self.ran_s += seconds
        if is_saving or self.awaits_proceed:
            self.saving_s += seconds

    def ask_to_leave(self, cause: EndReason | None, now: float) -> None:
        is_committed = (
            isinstance(self.spec.kind, Gang)
            and self.leave_reason is EndReason.PREEMPT
            and cause in (None, EndReason.DRAIN)
        )
        if cause is not self.leave_reason and self.leave_reason is not EndReason.OWNER and not is_committed:
            self.leave_reason = cause
            self.leave_asked_at = now
            self.save_failed = self.save_failed and cause is None

    def follow(self, assignment: Assignment) -> None:
        base = assignment.checkpoint
        self.assignment = assignment
        self.caught_up = False
        self.was_prepared |= assignment.prepared
        self.lossless = bool(base and base.has_memory)
        self.savable = self.lossless or assignment.spec.saving.saves_only_files
        self.ran_s = self.saved_after_s = self.recorded_after_s = base.ran_s if base else 0.0
        self.saving_s = base.saving_s if base else 0.0
        self.saving_since_s = self.ran_s if self.lossless else None
        self.warned_after_s = self.ran_s if base and base.is_warned else None

    def note(self, event: AttemptEvent, now: float) -> list[Action]:
        if isinstance(event, events.Probed):
            self._note_probe(event.failure)
        elif isinstance(event, events.Transferring):
            self.transfer = event.progress
            self.must_pause &= event.progress is not None
        elif isinstance(event, events.WaitsForRoom):
            self.waits_for_room_since = now
        actions = self._note(event, now)
        if (
            self.lossless
            and self.migration
            and (ending := self._ending_to_report)
            and not ending.migration_stats
        ):
            self.ending = replace(ending, migration_stats=self.migration.migration_stats(now))
        return actions

    def _note(self, event: AttemptEvent, now: float) -> list[Action]:
        match event:
            case events.Fetched():
                self.awaits_proceed = True
            case events.CaughtUp(checkpoint=checkpoint, port=port):
                self.caught_up = checkpoint == self.assignment.checkpoint
                self.port = port
            case events.RuntimeReady():
                self.savable = True
                self.restored = True
                self.lossless = False
                self.is_transparent = event.is_transparent
                self.has_safe_points = event.has_safe_points
                self._end_saving()
            case events.SavingBegan() if self.saving_since_s is None:
                self.saving_since_s = self.ran_s
            case events.SavingEnded():
                self._end_saving()
            case events.Forked():
                self.forked_after_s = self.ran_s
            case events.Saved():
                self._note_saved(event, now)
                return [self.persist(), *self.upload()]
            case events.SaveFailed(why=why):
                self.save_asked = False
                self.fail_save(why)
            case events.Ended(ending=ending, measured=measured):
                self.final_usage = self._usage_with(measured)
                return self._end(ending)
            case events.Uploaded(number=number, sent_bytes=sent_bytes):
                if self.snapshot and self.snapshot.number == number:
                    self.snapshot = event.instead or self.snapshot
                    self.uploaded = True
                if self.migration:
                    self.migration.sent_bytes += sent_bytes
            case events.UploadFailed(number=number) if self.snapshot and self.snapshot.number == number:
                return self._note_failed_upload(event)
        return []

    def upload(self) -> list[Action]:
        self.uploaded = False
        self.refusal = ""
        if not self.snapshot:
            return []
        is_result = bool(self.ending and self.ending.result)
        waits_for_room = is_result or (self._has_only_its_checkpoint and self._can_wait_for_room)
        without_memory = not is_result and self.ending == _CANCELLED_WHILE_SAVED
        return [Upload(self.key, self.snapshot, is_result, waits_for_room, without_memory)]

    def stop_waiting_for_room(self) -> list[Action]:
        """Tries the checkpoint's upload a last time. After a refusal the job goes back to the one before."""
        self.has_stopped_waiting_for_room = True
        return self.upload()

    def give_up_memory_if_cancelled(self) -> list[Action]:
        """Lets a job that is cancelled after it has left end without waiting for its memory to be sent.

        Its files are still sent, since its user gets those. A rank is left alone, as its gang may run again.
        """
        has_left = self.phase is Phase.ENDED and self.ending and not self.ending.by.has_result
        is_sending_memory = self.snapshot and self.snapshot.has_memory and not self.uploaded
        if not (self.cancelled and has_left and is_sending_memory) or isinstance(self.spec.kind, Gang):
            return []
        self.ending = _CANCELLED_WHILE_SAVED
        self.migration = None
        self._forget_transfer()
        return [self.persist(), *self.upload()]

    def persist(self) -> Persist:
        ending = self.ending if self.ending and self.phase is Phase.ENDED else _AGENT_DIED
        record = RecoveryRecord(self.assignment, ending, self.snapshot, self.lossless, self.final_usage)
        return Persist(self.key, record)

    def report(self) -> AttemptReport:
        """Describes the attempt.

        A snapshot is mentioned only once it is uploaded, and an ending once its snapshot is.
        """
        is_prepared = self.assignment.prepared
        usage = self.final_usage or self._usage_with(self.usage.measured)
        return AttemptReport(
            self.key,
            self.state,
            self.started,
            savable=self.savable,
            failed_saves=self.failed_saves,
            why_unsaved=self.why_unsaved,
            saved_and_frozen=self.phase is Phase.FETCHING_FROZEN
            or (self.lossless and self.state in (State.SUSPENDED, State.MOVING)),
            checkpoint=self.snapshot if self.uploaded and not (self.ending and self.ending.result) else None,
            ending=self._ending_to_report,
            restored=self.restored,
            wants_destination=bool(self.migration and self.migration.wants_destination),
            prepared=is_prepared,
            follows=self.assignment.checkpoint if is_prepared else None,
            caught_up=self.caught_up,
            bulk_bytes=self._bulk_bytes,
            frozen_by_owner=isinstance(self.spec.kind, Gang) and self.is_active and self.frozen_at < math.inf,
            port=self.port,
            would_restart=self.would_restart,
            usage=usage,
            memory_bytes=self.usage.used_bytes if usage else 0,
            is_healthy=self._is_healthy,
            last_signal=self.last_signal,
            transfer=self.transfer,
            has_result=bool(self.ending and self.ending.result),
            is_only_on_disk=self.phase is Phase.ENDED and self.lossless and self.state is State.MOVING,
            expects_owner=self._prepares_for_owner,
            is_ahead=self.assignment.is_ahead,
        )

    def give_up_checkpoint(self, why: str) -> None:
        self.snapshot = None
        self.lossless = False
        self.refusal = ""
        self.fail_save(why)

    def fail_save(self, why: str) -> None:
        self.save_failed = True
        self.why_unsaved = clip(why, LONG_TEXT_MAX)
        self.failed_saves += 1
        self.saved_after_s = self.ran_s
        self.forked_after_s = None
        self.migration = None

    @property
    def _bulk_bytes(self) -> int:
        """Returns the size of a move, rounded down to a power of two so that it seldom changes the report."""
        moves_memory = self.savable and self.spec.saving.has_runtime
        size = self.costs.size_bytes or (self.usage.memory_bytes if moves_memory else 0)
        return 1 << size.bit_length() - 1 if size >= _BULK_BYTES_MIN else 0

    @property
    def _has_only_its_checkpoint(self) -> bool:
        """Says whether the job has been saved and then killed, so that it cannot be saved again."""
        return self.lossless and not self.is_active

    @property
    def _can_wait_for_room(self) -> bool:
        """Being up matters more to a copy of a service than its past work does."""
        return not (self.spec.copies or self.has_stopped_waiting_for_room)

    @property
    def _may_soon_be_killed(self) -> bool:
        """Says whether the owner has returned, or the job must make way. A requested move costs no work."""
        is_sent_away = self.leave_reason not in (None, EndReason.MIGRATE)
        return self.is_active and (is_sent_away or self.frozen_at < math.inf)

    @property
    def _ending_to_report(self) -> AttemptEnd | None:
        return self.ending if self.phase is Phase.ENDED and (self.uploaded or not self.snapshot) else None

    def _usage_with(self, measured: events.Measured | None) -> RunUsage | None:
        if not (measured and self.started):
            return None
        base = self.assignment.checkpoint
        return RunUsage(max(0.0, self.ran_s - (base.ran_s if base else 0.0)), *measured)

    @property
    def _is_healthy(self) -> bool:
        is_up = self.spec.copies > 0 and self.restored and self.is_active and not self.termination
        return is_up and (self.spec.probe is None or self.health.is_healthy)

    def _note_probe(self, failure: str) -> None:
        if self.spec.probe and self.phase is Phase.RUNNING and not (self.is_saving or self.termination):
            base = self.assignment.checkpoint
            worked_s = self.ran_s - self.saving_s - (base.ran_s - base.saving_s if base else 0.0)
            self.breach = self.breach or self.health.note(self.spec.probe, failure, worked_s)

    def _with_times(self, snapshot: Snapshot, ran_s: float) -> Snapshot:
        is_warned = self.warned_after_s is not None and self.warned_after_s <= ran_s
        return replace(snapshot, ran_s=ran_s, saving_s=min(self.saving_s, ran_s), is_warned=is_warned)

    def _end_saving(self) -> None:
        self.saving_since_s = None
        self.lacks_memory_since_s = None
        self.is_told_to_stop_saving = False

    def _note_saved(self, saved: events.Saved, now: float) -> None:
        stats = saved.stats
        after_s = self.ran_s if self.forked_after_s is None else self.forked_after_s
        took_s = min(stats.took_s, self.ran_s - self.asked_after_s)  # It may have been frozen meanwhile.
        self.costs.note(stats, after_s - self.saved_after_s, took_s)
        self.awaits_proceed = self.lossless = not saved.runs_on
        self.save_asked = False
        self.save_failed = False
        self.saved_after_s = after_s
        self.forked_after_s = None
        self.snapshot = self._with_times(saved.snapshot, after_s)
        if (migration := self.migration) and saved.runs_on:
            migration.note_round(saved.snapshot.number, stats)
        elif migration:
            migration.stop_copying()
            migration.still_since = now - took_s if migration.rounds else min(now - took_s, self.frozen_at)

    def _note_failed_upload(self, failure: events.UploadFailed) -> list[Action]:
        may_wait = failure.lacks_room and self._can_wait_for_room
        if may_wait and self._has_only_its_checkpoint:
            return self.upload()
        if self.ending and self.ending.result:
            self.snapshot = None
            self.lossless = False
            self.ending = AttemptEnd(EndReason.FAULT, detail=clip(failure.why, LONG_TEXT_MAX))
        elif may_wait and self.lossless:
            self.refusal = failure.why
        elif may_wait and self._may_soon_be_killed:
            # A failed save would bar the one that keeps its work, which can wait on this machine's disk.
            self.snapshot = None
            if self.migration:
                self.migration.note_destination(None)
        else:
            self.give_up_checkpoint(failure.why)
        return []

    def _forget_transfer(self) -> None:
        """The next upload may be far smaller than the one that it replaces, so it starts unpaused."""
        self.transfer = None
        self.must_pause = False

    def _end(self, ending: AttemptEnd) -> list[Action]:
        evicted_by = EndReason.OWNER if self.phase in INTERRUPTED else self.leave_reason
        if ending.by is EndReason.UNSAVED and evicted_by:
            ending = replace(ending, by=evicted_by)
        elif (
            ending.by is EndReason.EXIT and self.leave_reason is EndReason.SHUTDOWN and _was_signalled(ending)
        ):
            ending = AttemptEnd(EndReason.SHUTDOWN)  # A system that is going down signals every process.
        if ending.result:
            ending = replace(ending, result=self._with_times(ending.result, self.ran_s))
        self.transition(Trigger.PROCESSES_GONE)
        self.ending = replace(ending, detail=clip(ending.detail, LONG_TEXT_MAX))
        if ending.result:
            self.snapshot = ending.result
            self._forget_transfer()
        actions: list[Action] = [self.persist()] if self.started else []
        return actions + (self.upload() if ending.result or self.refusal else [])


def _was_signalled(ending: AttemptEnd) -> bool:
    return (ending.exit_code or 0) > _KILLED_BY_SIGNAL and not ending.restart
