"""Decides when guests run, freeze, save and leave.

While the owner is here every guest is frozen, except for at most one that has been thawed to save itself.
Those turns start after `save_after_s` and together last no longer than `save_limit_s`. Only the first half
of that may go to pre-copy, so that there is always time to stand still and be saved. A guest that has been
saved is killed within `save_limit_s` of the owner's return, whether or not its checkpoint has been uploaded.

A guest that cannot be saved waits frozen for `grace_s`. Once it has waited as long as the work that it would
lose, it asks its home for another machine, and leaves early if there is one.

Saving gives way to the owner's programs. While those use every core, a large save has up to `grace_s` more.

A guest that is cancelled, is out of time or has asked to start again gets SIGTERM, and is killed after a
grace. Beside the owner it has only those same turns in which to act on the signal, and is killed when they
are used up. Its user's signals, and the warning of its time limit, wait until it is at work.
"""

import math
from collections.abc import Collection

from harvester.formatting.units import format_duration
from harvester.model import (
    TERMINATION_GRACE_S,
    AttemptEnd,
    Availability,
    CheckpointMode,
    EndReason,
    Gang,
    MigrationMode,
    Restart,
)
from harvester_agent.core import priority
from harvester_agent.core.actions import (
    Action,
    AskToSave,
    Freeze,
    Kill,
    PauseTransfer,
    Proceed,
    SendSignal,
    SetUploadRate,
    StopSaving,
    Terminate,
    Thaw,
)
from harvester_agent.core.attempt import AttemptState, Termination
from harvester_agent.core.attempt_phases import STANDING_STILL, TRANSITIONS, Phase, Trigger
from harvester_agent.core.availability import AvailabilityTracker
from harvester_agent.core.limits import out_of_time
from harvester_agent.core.migration import Migration
from harvester_agent.core.policy import AgentPolicy

_TURN_S_MIN = 1.0
_ROUND_S_MAX = 600.0
_URGENT = (EndReason.SHUTDOWN, EndReason.OWNER)
_SAVING_SHARE = 0.6
"""This share of the time for stopping goes to saving. The rest is for sending what was saved."""
_HANDING_IN_S = 30.0
"""A batch worker times its item's grace by itself, and then has this long to send what the item wrote."""
_ONE_TOUCH_S = 0.5
"""Input this soon after a freeze is still the touch that caused it."""


class GuestControl:
    """Chooses the actions that bring each attempt into line with what the owner and the homes want."""

    def __init__(self, policy: AgentPolicy, availability_tracker: AvailabilityTracker) -> None:
        self.policy = policy
        self._availability_tracker = availability_tracker
        self._availability = Availability.OWNER
        self._save_budget_s = policy.save_limit_s
        self._starved_s = 0.0
        self._turn_ends_at = math.inf
        self._others_need_turns = False
        """More guests wait to be saved than the one whose turn it is."""

    @property
    def _owner_is_here(self) -> bool:
        return self._availability is not Availability.AVAILABLE

    @property
    def _lingering_left_s(self) -> float:
        return self._save_budget_s - self.policy.save_limit_s / 2 if self.policy.precopy_bytes_per_s else 0.0

    def spend(self, attempts: Collection[AttemptState], seconds: float) -> None:
        for attempt in attempts:
            if self._is_starved(attempt, attempts):
                self._starved_s += seconds
                continue
            if attempt.phase in (Phase.RUNNING, Phase.THAWED):
                attempt.spend(seconds)
            if attempt.phase is Phase.THAWED:
                self._save_budget_s -= seconds

    def _is_starved(self, attempt: AttemptState, attempts: Collection[AttemptState]) -> bool:
        """Says whether a large save is held up by the owner's use of every core, and may wait for that."""
        return (
            attempt.phase is Phase.THAWED
            and self._availability_tracker.sample.cpu_is_short
            and self._starved_s < self.policy.grace_s
            and not (attempt.is_copying or attempt.termination)
            and priority.are_large(attempts)
        )

    def decide(self, attempts: Collection[AttemptState], now: float) -> list[Action]:
        self._availability = self._availability_tracker.availability(now)[0]
        if not self._owner_is_here:
            self._save_budget_s = self.policy.save_limit_s
            self._starved_s = 0.0
        # Freeze first: everything else can wait, and the owner is typing.
        actions: list[Action] = [
            self._freeze(attempt, now) for attempt in attempts if self._must_freeze(attempt, now)
        ]
        for attempt in attempts:
            if attempt.ran_s >= self._too_late_after_s(attempt):
                attempt.save_asked = False
                limit = format_duration(self.policy.save_limit_s)
                attempt.fail_save(
                    f"in {limit} it reached no line of its own; break its long call into shorter ones"
                    if attempt.saving_since_s is None
                    else f"saving its objects took longer than {limit}"
                )
            actions += _stop_saving_if_due(attempt)
            actions += _terminate_if_due(attempt)
            actions += attempt.give_up_memory_if_cancelled()
            if now >= self._stops_waiting_for_room_at(attempt):
                actions += attempt.stop_waiting_for_room()
            if attempt.is_active and (ending := self._ending_due(attempt, now)):
                attempt.transition(Trigger.KILLED)
                attempt.ending = ending
                actions.append(Kill(attempt.key, ending))
            elif attempt.termination:
                actions += [] if self._owner_is_here else _thaw(attempt)
            elif attempt.is_active and not self._owner_is_here:
                actions += self._let_run(attempt, now)
            elif attempt.phase is Phase.THAWED:
                actions += self._save_to_leave(attempt, now)
            elif attempt.phase is Phase.FROZEN and not attempt.lossless and self._save_budget_s <= 0:
                attempt.migration = None  # It cannot be saved now, so no destination should wait for it.
            actions += _signal_if_due(attempt)
        actions += self._give_turn(attempts, now) if self._owner_is_here else []
        for attempt in attempts:
            attempt.would_restart = now >= self._would_restart_at(attempt)
            attempt.has_room_to_restart &= attempt.would_restart
            actions += _pause_if_due(attempt)
        return [*actions, *filter(None, map(self._set_upload_rate, attempts))]

    def deadlines(self, attempts: Collection[AttemptState], now: float) -> list[float]:
        times = [self._turn_ends_at]
        for attempt in attempts:
            times += [attempt.frozen_at + self.policy.save_after_s, attempt.frozen_at + self.policy.grace_s]
            times += [self._must_leave_at(attempt), self._would_restart_at(attempt)]
            times.append(self._stops_waiting_for_room_at(attempt))
            if attempt.lossless:
                times.append(self._must_free_memory_at(attempt))
            if attempt.is_copying:
                times += [self._must_stop_copying_at(attempt), now + self._lingering_left_s]
            if attempt.termination and attempt.phase in (Phase.RUNNING, Phase.THAWED):
                times.append(now + attempt.termination.kill_after_s - attempt.ran_s)
            elif attempt.phase is Phase.RUNNING:
                times.append(now + attempt.checkpoint_due_after_s - attempt.ran_s)
                times.append(now + self._too_late_after_s(attempt) - attempt.ran_s)
                times += [now + attempt.time_left_s, now + attempt.warning_in_s]
        return times

    def _too_late_after_s(self, attempt: AttemptState) -> float:
        """Returns when an unanswered request to save has failed.

        A script inside one long call cannot say so itself.
        """
        is_awaited = (
            attempt.is_transparent
            and attempt.has_safe_points
            and attempt.save_asked
            and attempt.forked_after_s is None
            and not attempt.termination
        )
        return attempt.asked_after_s + self.policy.save_limit_s if is_awaited else math.inf

    def _must_freeze(self, attempt: AttemptState, now: float) -> bool:
        if not self._owner_is_here:
            return False
        if attempt.phase is Phase.THAWED:
            return not (attempt.needs_to_run and now < self._turn_ends_at)
        return (attempt.phase, Trigger.OWNER_RETURNED) in TRANSITIONS

    def _freeze(self, attempt: AttemptState, now: float) -> Freeze:
        if attempt.phase is Phase.THAWED:
            attempt.transition(Trigger.TURN_ENDED)
        else:
            attempt.transition(Trigger.OWNER_RETURNED)
            attempt.frozen_at = now
            attempt.turns = 0
            attempt.save_failed = False
        return Freeze(attempt.key)

    def _ending_due(self, attempt: AttemptState, now: float) -> AttemptEnd | None:
        """Returns how the attempt must end now, or None if it may go on."""
        if attempt.phase in (Phase.FETCHING, Phase.FETCHING_FROZEN):
            return self._ending_before_start(attempt, now)
        if attempt.termination:
            return self._ending_in_the_grace(attempt, attempt.termination)
        if attempt.breach:
            return attempt.breach
        if attempt.leave_reason and (self._is_ready_to_leave(attempt) or now >= self._must_leave_at(attempt)):
            only_moving = attempt.leave_reason is EndReason.MIGRATE and self._owner_is_here
            return AttemptEnd(EndReason.OWNER if only_moving else attempt.leave_reason)
        return self._eviction(attempt, now) if self._owner_is_here else None

    def _is_ready_to_leave(self, attempt: AttemptState) -> bool:
        """Says whether a job that was asked to leave is saved, and gains nothing by waiting in memory."""
        if not attempt.lossless:
            return False
        if attempt.refusal:
            # If it ran on, it would be killed later with no checkpoint.
            return self._must_leave_at(attempt) < math.inf
        return attempt.snapshot is None or attempt.leave_reason is EndReason.SHUTDOWN

    def _ending_in_the_grace(self, attempt: AttemptState, termination: Termination) -> AttemptEnd | None:
        if attempt.breach:
            # This ending keeps a job that has filled the disk from sending all of that back.
            return attempt.breach if attempt.breach.by is EndReason.LIMIT else termination.ending
        may_not_linger = self._save_budget_s <= 0 or self._availability_tracker.sample.memory_is_short
        is_over = attempt.ran_s >= termination.kill_after_s or (self._owner_is_here and may_not_linger)
        return termination.ending if is_over else None

    def _ending_before_start(self, attempt: AttemptState, now: float) -> AttemptEnd | None:
        if attempt.breach and attempt.breach.by is not EndReason.OWNER:
            is_the_jobs_fault = attempt.breach.by is not EndReason.FAULT and not attempt.was_prepared
            by = EndReason.ENVIRONMENT if is_the_jobs_fault else EndReason.FAULT
            return AttemptEnd(
                by, detail=f"while it was made ready: {attempt.breach.detail or 'out of memory'}"
            )
        is_evicted = self._owner_is_here and self._eviction(attempt, now)
        return (
            AttemptEnd(EndReason.WITHDRAWN)
            if is_evicted or attempt.breach or attempt.leave_reason or attempt.cancelled
            else None
        )

    def _eviction(self, attempt: AttemptState, now: float) -> AttemptEnd | None:
        if self._availability_tracker.sample.memory_is_short:
            return AttemptEnd(EndReason.OWNER, detail="the machine is short of memory")
        policy = self.policy
        owner_stays = self._availability is Availability.PAUSED or (
            self._availability_tracker.last_input_at
            > attempt.frozen_at + max(policy.save_after_s, _ONE_TOUCH_S)
        )
        loses_nothing = attempt.lossless or attempt.phase is Phase.FETCHING_FROZEN
        loses_little = (
            attempt.assignment.is_batch_worker and not attempt.spec.stay
        )  # Its items are better off elsewhere.
        if (
            (loses_nothing and owner_stays) or loses_little
        ) and now >= attempt.frozen_at + policy.save_after_s:
            return AttemptEnd(EndReason.OWNER)
        if attempt.lossless and attempt.started and now >= self._must_free_memory_at(attempt):
            return AttemptEnd(EndReason.OWNER)
        if attempt.has_room_to_restart and now >= self._would_restart_at(attempt):
            return AttemptEnd(EndReason.OWNER)
        may_yet_be_saved = attempt.phase is Phase.THAWED or self._wants_turn(attempt)
        waits_on = may_yet_be_saved or (attempt.spec.stay and not loses_nothing)
        return (
            AttemptEnd(EndReason.OWNER)
            if now >= attempt.frozen_at + policy.grace_s and not waits_on
            else None
        )

    def _must_free_memory_at(self, attempt: AttemptState) -> float:
        """Returns when a saved guest is killed even if the owner has only touched the desktop."""
        return attempt.frozen_at + max(self.policy.save_after_s, self.policy.save_limit_s)

    def _would_restart_at(self, attempt: AttemptState) -> float:
        """Returns when a frozen attempt that cannot be saved has waited as long as its unsaved work took.

        A rank always waits, because its whole gang would have to start again. A copy of a service does not
        wait, because being up matters more to it than its past work.
        """
        is_stuck = attempt.phase is Phase.FROZEN and not (
            attempt.lossless or attempt.termination or self._wants_turn(attempt)
        )
        if not is_stuck or attempt.spec.stay or isinstance(attempt.spec.kind, Gang):
            return math.inf
        unsaved_s = 0.0 if attempt.spec.copies else attempt.ran_s - attempt.recorded_after_s
        return attempt.frozen_at + max(self.policy.save_after_s, unsaved_s)

    def _stops_waiting_for_room_at(self, attempt: AttemptState) -> float:
        """Returns when a killed guest's checkpoint has waited for room as long as its work took.

        It may never fit, and the job could have done that work again by then. A result, or the files of a
        cancelled job, wait for as long as it takes.
        """
        checkpoint = None if attempt.ending and attempt.ending.result else attempt.snapshot
        if not checkpoint or attempt.uploaded or attempt.cancelled or attempt.has_stopped_waiting_for_room:
            return math.inf
        return attempt.waits_for_room_since + max(
            self.policy.grace_s, checkpoint.ran_s - attempt.recorded_after_s
        )

    def _must_leave_at(self, attempt: AttemptState) -> float:
        """Returns when an attempt that was asked to leave goes, saved or not.

        A requested move never costs work.
        """
        saving_s = self.policy.save_after_s + self.policy.save_limit_s if attempt.can_be_saved else 0.0
        match attempt.leave_reason:
            case EndReason.SHUTDOWN:
                return attempt.leave_asked_at + min(saving_s, _SAVING_SHARE * self.policy.stop_within_s)
            case EndReason.OWNER:
                return attempt.leave_asked_at + saving_s
            case EndReason.PREEMPT if attempt.must_leave:
                return attempt.leave_asked_at + saving_s
            case EndReason.DRAIN if not attempt.spec.stay:
                return attempt.leave_asked_at + max(saving_s, self.policy.grace_s)
            case _:
                return math.inf

    def _let_run(self, attempt: AttemptState, now: float) -> list[Action]:
        if not attempt.leave_reason:
            attempt.migration = None
        if attempt.is_stalled and attempt.started and attempt.leave_reason is not EndReason.PREEMPT:
            return _stall(attempt)
        actions = _thaw(attempt)
        if attempt.refusal:
            attempt.give_up_checkpoint(attempt.refusal)
        if attempt.awaits_proceed and attempt.leave_reason and attempt.lossless:
            return actions  # It leaves once the home has its checkpoint.
        if attempt.awaits_proceed:
            attempt.transition(Trigger.PROCEEDED)
            attempt.awaits_proceed = False
            if attempt.started:
                attempt.lossless = False
            else:
                attempt.started = True
                attempt.restored = not attempt.lossless
                actions.append(attempt.persist())
            actions.append(Proceed(attempt.key))
        elif attempt.phase is Phase.RUNNING and attempt.leave_reason and attempt.can_be_saved:
            actions += self._save_to_leave(attempt, now)
        elif attempt.phase is Phase.RUNNING and _checkpoint_is_due(attempt):
            actions += _ask_to_save(attempt, runs_on=not attempt.leave_reason)
        return actions

    def _save_to_leave(self, attempt: AttemptState, now: float) -> list[Action]:
        migration = attempt.migration = attempt.migration or Migration.by(self._choose_way(attempt))
        is_late = now >= self._must_stop_copying_at(attempt) or (
            self._owner_is_here and self._lingering_left_s <= 0
        )
        if is_late or attempt.way_asked is MigrationMode.DISK:
            migration.stop_copying()
        # A destination that has stalled must not leave the job without checkpoints.
        is_overdue = _checkpoint_is_due(attempt) and attempt.ran_s >= attempt.saved_after_s + _ROUND_S_MAX
        if migration.is_copying and (attempt.snapshot or not (migration.is_between_rounds or is_overdue)):
            return []
        return _ask_to_save(attempt, runs_on=migration.is_copying)

    def _choose_way(self, attempt: AttemptState) -> MigrationMode:
        may_linger = not self._owner_is_here or self._lingering_left_s > 0
        if (
            attempt.spec.saving.saves_only_files
            or attempt.leave_reason in (*_URGENT, EndReason.PREEMPT)
            or not may_linger
        ):
            return MigrationMode.DISK
        for way in (attempt.way_asked, attempt.spec.migrate):
            if way is not MigrationMode.AUTO:
                return way
        if not self._owner_is_here:
            return attempt.costs.way_at_leisure(attempt.usage.memory_bytes)
        if attempt.snapshot or attempt.owner_expected_in_s < math.inf or self._others_need_turns:
            return MigrationMode.DISK  # Rounds would spend the time for saving on a wait for the network.
        unsaved_s = attempt.ran_s - attempt.saved_after_s
        return attempt.costs.way_beside_owner(
            unsaved_s, self.policy.precopy_bytes_per_s, self._lingering_left_s
        )

    def _must_stop_copying_at(self, attempt: AttemptState) -> float:
        """Returns when pre-copy must stop, which is half way to when the attempt must be gone."""
        return (
            -math.inf
            if attempt.leave_reason in _URGENT
            else (attempt.leave_asked_at + self._must_leave_at(attempt)) / 2
        )

    def _set_upload_rate(self, attempt: AttemptState) -> SetUploadRate | None:
        bytes_per_s = self.policy.precopy_bytes_per_s if self._owner_is_here and attempt.is_copying else 0
        if bytes_per_s == attempt.upload_bytes_per_s:
            return None
        attempt.upload_bytes_per_s = bytes_per_s
        return SetUploadRate(attempt.key, bytes_per_s)

    def _wants_turn(self, attempt: AttemptState) -> bool:
        return attempt.phase is Phase.FROZEN and attempt.needs_to_run and self._save_budget_s > 0

    def _give_turn(self, attempts: Collection[AttemptState], now: float) -> list[Action]:
        """Thaws one attempt so that it can be saved.

        The time is shared out, so a slow one cannot starve the rest.
        """
        wanting = [attempt for attempt in attempts if self._wants_turn(attempt)]
        ready = [
            attempt
            for attempt in wanting
            if attempt.leave_reason in _URGENT or now >= attempt.frozen_at + self.policy.save_after_s
        ]
        if not ready or any(attempt.phase is Phase.THAWED for attempt in attempts):
            return []
        attempt = min(ready, key=lambda attempt: attempt.turns)
        attempt.transition(Trigger.TURN_BEGAN)
        attempt.turns += 1
        self._others_need_turns = len(wanting) > 1
        self._turn_ends_at = now + min(
            self._save_budget_s, max(_TURN_S_MIN, self._save_budget_s / len(wanting))
        )
        if attempt.termination:
            return [Thaw(attempt.key, for_a_turn=True)]
        # A job that awaits leave to proceed has a checkpoint that never reached the home, and needs another.
        proceed: list[Action] = [Proceed(attempt.key)] if attempt.awaits_proceed else []
        attempt.awaits_proceed = False
        saving = self._save_to_leave(attempt, now)
        return [Thaw(attempt.key, only_to_save=not attempt.is_copying, for_a_turn=True), *proceed, *saving]


def _pause_if_due(attempt: AttemptState) -> list[Action]:
    if attempt.is_paused == attempt.must_pause:
        return []
    attempt.is_paused = attempt.must_pause
    return [PauseTransfer(attempt.key, attempt.is_paused)]


def _stop_saving_if_due(attempt: AttemptState) -> list[Action]:
    if attempt.lacks_memory_since_s is None or attempt.is_told_to_stop_saving:
        return []
    attempt.is_told_to_stop_saving = True
    return [StopSaving(attempt.key)]


def _signal_if_due(attempt: AttemptState) -> list[Action]:
    if not attempt.takes_signals:
        return []
    actions: list[Action] = []
    for number, signal in attempt.signals:
        if number > attempt.last_signal:
            attempt.last_signal = number
            actions.append(SendSignal(attempt.key, signal))
    if attempt.spec.time_warning and attempt.warning_in_s <= 0:
        attempt.warned_after_s = attempt.ran_s
        actions.append(SendSignal(attempt.key, attempt.spec.time_warning.signal))
    return actions


def _terminate_if_due(attempt: AttemptState) -> list[Action]:
    is_due = attempt.cancelled or attempt.time_left_s <= 0 or attempt.usage.asks_to_restart
    if not (is_due and attempt.started and attempt.is_active) or attempt.termination:
        return []
    if attempt.cancelled:
        ending = AttemptEnd(EndReason.CANCEL)
    elif attempt.usage.asks_to_restart:
        ending = AttemptEnd(EndReason.EXIT, restart=Restart.ASKED)
    else:
        ending = out_of_time(attempt.spec)
    grace_s = TERMINATION_GRACE_S + (_HANDING_IN_S if attempt.assignment.is_batch_worker else 0)
    attempt.termination = Termination(ending, attempt.ran_s + grace_s)
    attempt.migration = None
    # If it was thawed only to be saved, its processes must now run to act on the signal.
    thaw: list[Action] = [Thaw(attempt.key, for_a_turn=True)] if attempt.phase is Phase.THAWED else []
    return [Terminate(attempt.key, ending), *thaw]


def _stall(rank: AttemptState) -> list[Action]:
    """Freezes a rank because another is frozen. With no owner here, its grace does not run out."""
    actions: list[Action] = [] if rank.phase in STANDING_STILL else [Freeze(rank.key)]
    rank.transition(Trigger.PEER_FROZEN)
    rank.frozen_at = math.inf
    return actions


def _thaw(attempt: AttemptState) -> list[Action]:
    if (attempt.phase, Trigger.FREED) not in TRANSITIONS:
        return []
    attempt.transition(Trigger.FREED)
    attempt.frozen_at = math.inf
    return [Thaw(attempt.key)]


def _checkpoint_is_due(attempt: AttemptState) -> bool:
    return attempt.savable and not attempt.snapshot and attempt.ran_s >= attempt.checkpoint_due_after_s


def _ask_to_save(attempt: AttemptState, *, runs_on: bool) -> list[Action]:
    if attempt.save_asked:
        return []
    attempt.save_asked = True
    attempt.asked_after_s = attempt.ran_s
    return [
        AskToSave(
            attempt.key, runs_on and attempt.spec.saving is not CheckpointMode.FILES, attempt.is_copying
        )
    ]
