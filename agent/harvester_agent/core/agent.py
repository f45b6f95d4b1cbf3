"""The agent's core: one event goes in, and its actions come out."""

import math

from msgspec.structs import replace

from harvester.formatting.text import clip
from harvester.model import (
    LONG_TEXT_MAX,
    AttemptEnd,
    AttemptKey,
    Availability,
    EndReason,
    MachineInfo,
    MigrationMode,
)
from harvester.model.forecast import NO_OWNER
from harvester.protocol.messages import LAST_UPLOADS_S, Assignment, Orders, Report
from harvester_agent.core import events, limits
from harvester_agent.core.actions import (
    Action,
    Discard,
    Fetch,
    Send,
    Suspend,
    UpdateAssignment,
    WakeNeighbour,
)
from harvester_agent.core.attempt import AttemptState
from harvester_agent.core.attempt_phases import Phase, Trigger
from harvester_agent.core.availability import AvailabilityTracker
from harvester_agent.core.events import Event
from harvester_agent.core.freezing_and_eviction import GuestControl
from harvester_agent.core.homes import Homes
from harvester_agent.core.idle_forecast import IdleForecaster, IdleHistory
from harvester_agent.core.policy import AgentPolicy
from harvester_agent.core.priority import Priority, choose_priority
from harvester_agent.core.reasons import LendingStatus
from harvester_agent.core.sleep import SleepControl
from harvester_agent.core.upkeep import Upkeep

_AWAKE_GAP_SAMPLES_MAX = 2.5
"""A longer gap between events is sleep, in which no guest ran."""
_FALLING_ASLEEP_S_MAX = 120.0
"""An agent that runs this long after word of sleep is awake, whether or not it was told."""
_NAP_S_MAX = 60.0
_FAREWELL_S = 1.0
_FREEING_S = 5.0


class Agent:
    """Makes all of an agent's decisions.

    After every event it lets `GuestControl` act on each attempt, and then reports to each home whatever has
    changed.
    """

    def __init__(
        self,
        machine: MachineInfo,
        policy: AgentPolicy,
        home: str,
        boot: str,
        now: float,
        forecaster: IdleHistory,
    ) -> None:
        self.machine = machine
        self.attempts: dict[AttemptKey, AttemptState] = {}
        self.given_s = 0.0
        """Guests have had this much cpu time since the agent started."""
        self.forecaster = IdleForecaster(forecaster)
        self._boot = boot
        self._evicts_foreign_attempts = False
        self._is_upgrading = False
        self._policy = policy
        self._now = now
        self._availability_tracker = AvailabilityTracker(policy, machine.dedicated)
        self._guest_control = GuestControl(policy, self._availability_tracker)
        self._upkeep = Upkeep()
        self._earlier_memory_bytes = 0
        """The machine lent this much before a central setting lowered it, and older guests may keep it."""
        self.sleep = SleepControl(policy, self._availability_tracker, now)
        self._data_hints: dict[str, frozenset[int]] = {}
        self._had_cached_at = -math.inf
        self._homes = Homes(home)
        self._senders = self._homes.senders
        self._must_wake_at = self._must_exit_at = self._emptied_at = math.inf

    def handle(self, event: Event, now: float) -> list[Action]:
        awake_s = min(now - self._now, gap_s_max := _AWAKE_GAP_SAMPLES_MAX * self._policy.sample_every_s)
        if now - self._now > max(gap_s_max, _NAP_S_MAX):
            self.forecaster.note(False, self._now)
        self._guest_control.spend(self.attempts.values(), awake_s)
        self.given_s += awake_s * sum(
            attempt.spec.cpus for attempt in self.attempts.values() if attempt.phase is Phase.RUNNING
        )
        self._now = now
        if now >= self._must_wake_at:
            self._note_machine_event(events.Woke())
        actions = self._note(event)
        for attempt in self.attempts.values():
            attempt.owner_expected_in_s = max(0.0, self.forecaster.owner_expected_at - now)
        actions += self._guest_control.decide(self.attempts.values(), now)
        if self._stopping and not self._unended_attempts():
            self._emptied_at = min(self._emptied_at, now)
        if not self.machine.dedicated:
            self.forecaster.note(
                self._availability_tracker.availability(now).state is Availability.AVAILABLE, now
            )
        must_stay_up = bool(self.attempts) or self._is_upgrading
        if self.sleep.review(now, has_guests=must_stay_up, is_working=self._is_working):
            actions.append(Suspend())
        actions += self._homes.review({key.home for key in self.attempts}, now)
        reports = ((home, sender.to_send(self._report(home), now)) for home, sender in self._senders.items())
        return actions + [Send(home, report) for home, report in reports if report]

    def next_deadline(self) -> float:
        """Returns the time at which a `Tick` is needed, if nothing else happens first."""
        times = self._availability_tracker.deadlines() + self._guest_control.deadlines(
            self.attempts.values(), self._now
        )
        times += [*self._homes.deadlines(), *self.sleep.deadlines(), self._exit_at(), self._must_exit_at]
        return min((time for time in times if time > self._now), default=math.inf)

    def availability(self) -> LendingStatus:
        if self._stopping:
            if self._unended_attempts():
                return LendingStatus(Availability.DRAINING, "its agent is stopping")
            return LendingStatus(Availability.LOST, "its agent was stopped")
        if self._is_sleeping:
            if self._unended_attempts():
                return LendingStatus(Availability.DRAINING, "going to sleep")
            return LendingStatus(Availability.ASLEEP, "asleep")
        status = self._availability_tracker.availability(self._now)
        if status.state is Availability.AVAILABLE and self.is_drained:
            return LendingStatus(Availability.DRAINING, "drained by the admin")
        if status.state is Availability.AVAILABLE and self._is_upgrading:
            return LendingStatus(Availability.DRAINING, "its agent is being upgraded")
        return status

    @property
    def needs_close_watch(self) -> bool:
        has_guests = bool(self._unended_attempts())
        return (
            has_guests and self._availability_tracker.is_available(self._now)
        ) or self.sleep.plans_to_sleep

    @property
    def priority(self) -> Priority:
        is_available = self._availability_tracker.is_available(self._now)
        is_stopping = self._stopping or self._is_sleeping
        return choose_priority(self.attempts.values(), is_available=is_available, is_stopping=is_stopping)

    @property
    def delays_sleep(self) -> bool:
        """Says whether a sleep must wait, until the guests have left and the coordinator has heard of it."""
        own = self._senders[self._homes.own]
        return not self._is_sleeping or bool(self.attempts) or (own.connected and not own.is_up_to_date)

    @property
    def is_paused(self) -> bool:
        return self._availability_tracker.is_paused(self._now)

    @property
    def _is_working(self) -> bool:
        """Says whether a guest is running, or its files are on their way, with the owner away."""
        at_work = (
            attempt.phase in (Phase.FETCHING, Phase.RUNNING, Phase.DYING)
            or (attempt.phase is Phase.ENDED and self._senders[key.home].connected)
            for key, attempt in self.attempts.items()
        )
        return any(at_work) and self._availability_tracker.is_available(self._now)

    @property
    def is_drained(self) -> bool:
        return self._senders[self._homes.own].draining

    @property
    def _is_sleeping(self) -> bool:
        return self._must_wake_at < math.inf

    @property
    def _stopping(self) -> bool:
        return self._must_exit_at < math.inf

    @property
    def may_exit(self) -> bool:
        return self._now >= min(self._exit_at(), self._must_exit_at)

    def _exit_at(self) -> float:
        """Returns when a stopping agent may exit.

        What has not reached its home by then stays for the next start.
        """
        reachable = {home: sender for home, sender in self._senders.items() if sender.connected}
        if any(key.home in reachable for key in self.attempts):
            return self._emptied_at + LAST_UPLOADS_S
        return self._emptied_at + (
            0 if all(each.is_up_to_date for each in reachable.values()) else _FAREWELL_S
        )

    def _note(self, event: Event) -> list[Action]:
        match event:
            case events.AttemptEvent(key) if key in self.attempts:
                return self._note_attempt_event(self.attempts[key], event)
            case events.Input() | events.SensorHealth() | events.SampleOverdue():
                self._availability_tracker.note(event, self._now)
            case events.Paused() | events.Resumed() | events.Vetoed():
                self._availability_tracker.note(event, self._now)
            case events.Sampled():
                self._note_sample(event)
            case events.Reconfigured():
                self._reconfigure(event)
            case events.ChecksRun(failing):
                self.machine = replace(self.machine, failing_checks=failing)
            case events.Examined(checkup):
                self._upkeep.note_checkup(checkup)
            case events.CacheChanged(data_hints):
                self._data_hints = data_hints
            case events.Recovered(recovery_record, site):
                attempt = self.attempts[recovery_record.assignment.key] = AttemptState.recovered(
                    recovery_record
                )
                return (self._homes.introduce(site) if site else []) + attempt.upload()
            case _ if isinstance(event, events.HomeEvent) and event.home in self._senders:
                return self._note_home_event(event)
            case _ if isinstance(event, events.MachineEvent):
                self._note_machine_event(event)
        return []

    def _note_attempt_event(self, attempt: AttemptState, event: events.AttemptEvent) -> list[Action]:
        actions = attempt.note(event, self._now)
        if attempt.refusal and attempt.leave_reason is EndReason.DRAIN and not self._is_drained_of(attempt):
            attempt.ask_to_leave(None, self._now)  # Only an upgrade wanted it gone, and that can wait.
        return actions

    def _reconfigure(self, event: events.Reconfigured) -> None:
        """Takes on new settings. Guests that are here keep the room and the limits that they came with."""
        attempts = self._unended_attempts()
        for attempt in attempts:
            attempt.first_policy = attempt.first_policy or self._policy
        self._earlier_memory_bytes = max(self._earlier_memory_bytes, self.machine.memory_bytes)
        self._policy = self._guest_control.policy = event.policy
        self._availability_tracker.change_policy(event.policy, self._now, has_guests=bool(attempts))
        self.sleep.set_policy(event.policy)
        self._upkeep.note_answers(event.answers)
        self.machine = replace(
            self.machine, cpus=event.cpus, memory_bytes=event.memory_bytes, takes_gangs=event.takes_gangs
        )

    def _note_home_event(self, event: events.HomeEvent) -> list[Action]:
        sender = self._senders[event.home]
        match event:
            case events.Ordered(home, orders) if orders.boot == self._boot and sender.accept(orders):
                actions = self._obey_own(orders) if home == self._homes.own else []
                return actions + self._obey(home, orders)
            case events.Connected():
                sender.connect()
            case events.Disconnected(home):
                sender.connected = False
                for attempt in (attempt for key, attempt in self.attempts.items() if key.home == home):
                    self._ask_to_leave_unless_stopping(
                        attempt, None
                    )  # It must not stand still through an outage.
                    attempt.must_pause = False
                    if attempt.migration:
                        attempt.migration.note_destination(None)
            case events.Dismissed(home):
                return self._discard_all_of(home)
        return []

    def _discard_all_of(self, home: str) -> list[Action]:
        return [Discard(self.attempts.pop(key).key) for key in list(self.attempts) if key.home == home]

    def _ask_to_leave_unless_stopping(self, attempt: AttemptState, cause: EndReason | None) -> None:
        if not (self._stopping or self._is_sleeping):
            attempt.ask_to_leave(cause, self._now)

    def _note_machine_event(self, event: events.MachineEvent) -> None:
        leaving = list(self.attempts.values())
        cause = EndReason.SHUTDOWN
        match event:
            case events.Stopping():
                self._must_exit_at = min(self._must_exit_at, self._now + self._policy.stop_within_s)
            case events.PowerConditions():
                self.sleep.conditions = event
                leaving = []
            case events.Sleeping():
                self.sleep.note_sleeping(self._now)
                self._must_wake_at = self._now + _FALLING_ASLEEP_S_MAX
                leaving = [attempt for attempt in leaving if attempt.can_be_saved or not attempt.spec.stay]
            case events.Woke():
                self.sleep.note_woke(self._now)
                self._must_wake_at = math.inf
                leaving = []
                self._availability_tracker.note(
                    events.Input(self._now, "the machine, which has just woken"), self._now
                )
            case events.EvictAllRequested():
                cause = EndReason.OWNER
                self._availability_tracker.note(
                    events.Input(self._now, "the machine, and has cleared it"), self._now
                )
            case events.Upgrading(is_under_way):
                self._is_upgrading = is_under_way
                leaving = []  # The orders that answer the next report ask them to.
            case events.SourcesChecked(sources):
                self.machine = replace(self.machine, sources=sources)
                leaving = []
            case events.Resized(cpus, memory_bytes):
                self.machine = replace(self.machine, cpus=cpus, memory_bytes=memory_bytes)
                self._earlier_memory_bytes = 0
                leaving = self._beyond_what_is_lent()
                cause = EndReason.OWNER
        for attempt in leaving:
            attempt.ask_to_leave(cause, self._now)

    def _beyond_what_is_lent(self) -> list[AttemptState]:
        """Returns the attempts that no longer fit. The oldest stay, as far as they can."""
        cpus = self.machine.cpus
        memory_bytes = self.machine.memory_bytes
        beyond = []
        for attempt in self._attempts_with_room():
            needed_bytes = max(attempt.spec.memory_bytes, attempt.usage.memory_bytes)
            if attempt.spec.cpus > cpus or needed_bytes > memory_bytes:
                beyond.append(attempt)
            else:
                cpus -= attempt.spec.cpus
                memory_bytes -= needed_bytes
        return beyond

    def _note_sample(self, sample: events.Sampled) -> None:
        self._availability_tracker.note(sample, self._now)
        if sample.local_s is not None:
            self.forecaster.set_clock(sample.local_s, self._now)
            self.sleep.set_clock(sample.local_s, self._now)
        if sample.cache_can_free_disk:
            self._had_cached_at = self._now
        may_recover = self._now < self._had_cached_at + _FREEING_S  # The cache goes before any guest does.
        judged = replace(sample, disk_is_short=False) if may_recover else sample
        if not any(attempt.first_policy for attempt in self._unended_attempts()):
            self._earlier_memory_bytes = 0
        lent = replace(self.machine, memory_bytes=max(self.machine.memory_bytes, self._earlier_memory_bytes))
        limits.enforce(judged, self.attempts.values(), lent, self._policy)
        for attempt in self.attempts.values():
            if sample.owners_gpus.intersection(attempt.gpus):
                attempt.ask_to_leave(EndReason.OWNER, self._now)

    def _obey_own(self, orders: Orders) -> list[Action]:
        """Carries out what the machine's own coordinator says of it, and of other homes' attempts."""
        self.machine = replace(self.machine, labels=orders.labels)
        self._evicts_foreign_attempts = orders.evicts_foreign_attempts
        self.sleep.is_wakeable = orders.is_wakeable
        if orders.was_woken:
            self.sleep.note_woken_by_the_pool()
        for key, attempt in self.attempts.items():
            if key.home == self._homes.own:
                continue
            if orders.evicts_foreign_attempts:
                attempt.must_leave = True
                self._ask_to_leave_unless_stopping(attempt, EndReason.PREEMPT)
            elif self._is_drained_of(attempt) or attempt.leave_reason is EndReason.DRAIN:
                may_leave = self._is_drained_of(attempt) and self._senders[key.home].connected
                self._ask_to_leave_unless_stopping(attempt, EndReason.DRAIN if may_leave else None)
        revoked_homes = (action for home in orders.revoked_homes for action in self._discard_all_of(home))
        loans = self._homes.lend(orders.loan, self._now)
        return [*revoked_homes, *self._upkeep.obey(orders), *loans, *map(WakeNeighbour, orders.wake)]

    def _obey(self, home: str, orders: Orders) -> list[Action]:
        forgotten = [key for key in orders.forget if key.home == home and key in self.attempts]
        actions: list[Action] = [self._forget(self.attempts.pop(key)) for key in forgotten]
        for assignment in (each for each in orders.start if each.key.home == home):
            if not (attempt := self.attempts.get(assignment.key)):
                actions += self._admit(assignment)
            elif attempt.assignment.prepared and attempt.is_active and assignment != attempt.assignment:
                actions += self._update(attempt, assignment)
        recorded = dict(orders.recorded)
        moves = dict(orders.move)
        copied = dict(orders.copied)
        is_cleared = self._evicts_foreign_attempts and home != self._homes.own
        preempted = dict.fromkeys(self.attempts, True) if is_cleared else dict(orders.preempt)
        for key, attempt in self.attempts.items():
            if key.home != home:
                continue
            attempt.cancelled |= key in orders.cancel
            attempt.signals = [(number, signal) for whose, number, signal in orders.signals if whose == key]
            moving = EndReason.MIGRATE if key in moves else None
            attempt.way_asked = moves.get(key, MigrationMode.AUTO)
            attempt.must_leave = preempted.get(key, False)
            attempt.is_stalled = key in orders.freeze
            attempt.must_pause = key in orders.pause and attempt.transfer is not None
            attempt.has_room_to_restart = key in orders.restart_elsewhere
            draining = EndReason.DRAIN if self._is_drained_of(attempt) else None
            self._ask_to_leave_unless_stopping(
                attempt, EndReason.PREEMPT if key in preempted else draining or moving
            )
            if attempt.migration and attempt.migration.wants_destination and key in copied:
                attempt.migration.note_destination(copied[key])
            if attempt.snapshot and attempt.snapshot.number == recorded.get(key):
                attempt.recorded_after_s = attempt.snapshot.ran_s
                attempt.snapshot = None
            elif attempt.uploaded and key in orders.resend:
                actions += attempt.upload()
        return actions

    def _update(self, attempt: AttemptState, assignment: Assignment) -> list[Action]:
        """Passes on a prepared attempt's new assignment. One that was sent ahead may find its room taken."""
        if attempt.assignment.is_ahead and not assignment.is_ahead and not self._has_room_for(assignment):
            attempt.cancelled = True
            return []
        attempt.follow(assignment)
        return [UpdateAssignment(attempt.key, assignment)]

    def _has_room_for(self, assignment: Assignment) -> bool:
        cpus, memory_bytes = self._free(assignment.key.home)
        spec = assignment.spec
        return spec.cpus <= cpus and spec.memory_bytes <= memory_bytes and spec.gpus <= len(self._free_gpus())

    def _is_drained_of(self, attempt: AttemptState) -> bool:
        """An upgrade can wait, so it sends away only the guests that lose no work by leaving."""
        can_move = attempt.can_be_saved and not attempt.refusal
        loses_nothing = can_move or attempt.assignment.is_batch_worker or attempt.spec.copies > 0
        return self.is_drained or (self._is_upgrading and loses_nothing)

    def _forget(self, attempt: AttemptState) -> Discard:
        may_return = attempt.phase is Phase.ENDED and attempt.ending and not attempt.ending.by.has_result
        return Discard(attempt.key, bool(may_return and attempt.costs.size_bytes))

    def _admit(self, assignment: Assignment) -> list[Action]:
        """Accepts or declines an assignment.

        Of two homes that want one slot, the first to be heard gets it.
        """
        spec = assignment.spec
        gpus = self._free_gpus()[: spec.gpus]
        is_welcome = (
            self.availability().state is Availability.AVAILABLE and not self._availability_tracker.shortage
        )
        fits = self._has_room_for(assignment)
        attempt = self.attempts[assignment.key] = AttemptState.assigned(assignment)
        is_allowed = (self.machine.network or not spec.network) and (
            self.machine.takes_gangs or not spec.is_reachable
        )
        if is_welcome and fits and is_allowed:
            attempt.gpus = gpus
            return [Fetch(assignment, gpus)]
        attempt.transition(Trigger.DECLINED)
        attempt.ending = AttemptEnd(EndReason.WITHDRAWN)
        return []

    def _unended_attempts(self) -> list[AttemptState]:
        return [attempt for attempt in self.attempts.values() if attempt.phase is not Phase.ENDED]

    def _attempts_with_room(self) -> list[AttemptState]:
        return [attempt for attempt in self.attempts.values() if attempt.takes_room]

    def _free(self, home: str) -> tuple[int, int]:
        attempts = self._attempts_with_room()
        unlent = self._homes.cpus_for(home) - sum(
            attempt.spec.cpus for attempt in attempts if attempt.key.home == home
        )
        return (
            int(min(unlent, self.machine.cpus - sum(attempt.spec.cpus for attempt in attempts))),
            self.machine.memory_bytes - sum(attempt.spec.memory_bytes for attempt in attempts),
        )

    def _free_gpus(self) -> tuple[int, ...]:
        owners = self._availability_tracker.sample.owners_gpus
        return tuple(index for index in self._unassigned_gpus() if index not in owners)

    def _unassigned_gpus(self) -> tuple[int, ...]:
        taken = {index for attempt in self._unended_attempts() for index in attempt.gpus}
        return tuple(index for index in range(self.machine.gpus) if index not in taken)

    def _report(self, home: str) -> Report:
        (cpus, memory_bytes) = self._free(home)
        is_own = home == self._homes.own
        status = self.availability()
        if self._homes.is_parting_from(home):
            status = LendingStatus(Availability.LOST, "its site does not lend it now")
        # A machine that takes no guests has no need to say how hard its owner is working it.
        is_lending = status.state is Availability.AVAILABLE
        foreign_attempts = (attempt for key, attempt in self.attempts.items() if is_own and key.home != home)
        return Report(
            self._boot,
            0,
            self.machine,
            status.state,
            clip(status.public_reason, LONG_TEXT_MAX),
            free_cpus=max(0, cpus),
            free_memory_bytes=max(0, memory_bytes),
            attempts=tuple(attempt.report() for key, attempt in self.attempts.items() if key.home == home),
            free_gpus=len(self._free_gpus() if is_lending else self._unassigned_gpus()),
            shortage=self._availability_tracker.shortage if is_lending else "",
            data_hints=self._data_hints.get(home, frozenset()),
            forecast=NO_OWNER if self.machine.dedicated else self.forecaster.forecast,
            lender="" if is_own else self._homes.own,
            foreign_attempts=tuple(
                (attempt.key.home, attempt.spec.cpus * (attempt.phase is not Phase.ENDED))
                for attempt in foreign_attempts
            ),
            settings=self._upkeep.answers if is_own else (),
            checkup=self._upkeep.checkup if is_own else None,
            is_leaving=self._stopping or self._is_sleeping,
            interfaces=self.sleep.conditions.interfaces if is_own else (),
            sleep=self.sleep.notice if is_own else None,
        )
