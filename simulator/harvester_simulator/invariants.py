"""Checks the pool's promises under failure, after every step of every core."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harvester.errors import HarvesterError
from harvester.model import Availability, EndReason, ItemResult, JobSpec, Milestone, State
from harvester_agent.core import actions, events
from harvester_coordinator.core.actions import Record
from harvester_coordinator.core.jobs.retry_rules import LOSSES_MAX
from harvester_coordinator.core.kinds.service import ATTEMPTS_KEPT
from harvester_coordinator.core.state.invariants import find_inconsistencies
from harvester_coordinator.core.state.records import Checkpoint, Job, Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_simulator.event_loop import SimulatedClock
from harvester_simulator.guest import Guest, Stamp, work_ms

if TYPE_CHECKING:
    from harvester_simulator.desktop import Desktop

_SLACK_S = 0.01
_PACKETS_IN_A_ROW_MAX = 3
_BETWEEN_ROWS_S = 200.0


class InvariantViolation(HarvesterError):
    pass


@dataclass
class _TaskTruth:
    """What has really become of a task."""

    attempts_durable: int = 0
    issued: set[int] = field(default_factory=set)
    disowned: set[int] = field(default_factory=set)
    """The home has given these attempts up without hearing from their machines.

    Only these may overlap another.
    """
    guests: list[Guest] = field(default_factory=list)
    verdict: tuple[State, Checkpoint | None] | None = None


@dataclass
class _JobTruth:
    """What has really become of a job."""

    home: str
    spec: JobSpec
    is_stored: bool = False
    has_ended: bool = False
    may_be_cancelled: bool = False
    tasks: defaultdict[int, _TaskTruth] = field(default_factory=lambda: defaultdict(_TaskTruth))
    items_run: set[int] = field(default_factory=set)
    """These items have run to their end on some machine, whether or not their home has heard of it."""
    outcomes: dict[int, ItemResult] = field(default_factory=dict)


class InvariantChecker:
    """Records what has really happened to each job, and raises when a core's decisions contradict it."""

    def __init__(self, clock: SimulatedClock) -> None:
        self.jobs: dict[str, _JobTruth] = {}
        self.faulty_machine = ""
        """This is the name of the one desktop, if any, whose results are wrong."""
        self.stale_orders = 0
        """This many orders of a deposed leader have reached an agent that had heard from its successor."""
        self._epochs_heard: dict[tuple[str, str], int] = {}
        """This holds the highest epoch of each home that each start of an agent has heard of."""
        self._clock = clock
        self._just_ended: list[str] = []
        self._packets: dict[str, deque[float]] = {}
        """This holds the times of the last packets for each desktop that has not woken since."""
        self._lingering: dict[str, tuple[float, float | None]] = {}
        """This holds, for each desktop, how long guests have run beside its owner, and since when one is
        running.
        """

    def has_ended(self, job: str) -> bool:
        return self.jobs[job].has_ended

    def job_is_submitted(self, home: str, job: str, spec: JobSpec) -> None:
        self.jobs[job] = _JobTruth(home, spec)

    def job_is_acknowledged(self, job: str) -> None:
        self._require(self.jobs[job].is_stored, f"job {job} was acknowledged before it was durable")

    def site_has_started(self, state: SiteState) -> None:
        for machine in state.machines:
            self._packets.pop(machine, None)
        for job, truth in self.jobs.items():
            is_kept = truth.home != state.home or truth.has_ended or job in state.jobs
            self._require(is_kept, f"job {job} did not outlive a restart")

    def record_is_erased(self, record: Record) -> None:
        if isinstance(record, Job):
            self._require(self.has_ended(record.id), f"job {record.id} was erased before it had ended")
        elif isinstance(record, Task):
            truth = self.jobs[record.job].tasks[record.index]
            truth.disowned |= truth.issued

    def record_is_stored(self, state: SiteState, record: Record) -> None:
        if isinstance(record, Job):
            self._require(record.id in self.jobs, f"a repeated submission made a second job, {record.id}")
            job = self.jobs[record.id]
            job.is_stored = True
            if record.finished_at is not None and not job.has_ended:
                job.has_ended = True
                self._just_ended.append(record.id)
        elif isinstance(record, Task):
            truth = self.jobs[record.job].tasks[record.index]
            truth.attempts_durable = record.attempts_issued
            truth.disowned |= truth.issued - {each.number for each in record.attempts}
            truth.disowned |= {each.number for each in record.attempts if each.ended_by is EndReason.LOST}
            truth.issued |= {each.number for each in record.attempts}
            self._check_task(record, truth)
            if record.item is not None:
                self._check_replicas_are_apart(state, record)

    def item_has_run(self, job: str, item: int) -> None:
        self.jobs[job].items_run.add(item)

    def items_are_settled(self, job: str, outcomes: list[ItemResult]) -> None:
        truth = self.jobs[job]
        for outcome in outcomes:
            name = f"item {outcome.item} of job {job}"
            self._require(outcome.item not in truth.outcomes, f"{name} had a second result")
            truth.outcomes[outcome.item] = outcome
            match outcome.state:
                case State.DONE:
                    self._require(outcome.item in truth.items_run, f"{name} is done without having run")
                    is_wrong = truth.spec.replicas > 1 and outcome.machine == self.faulty_machine
                    self._require(not is_wrong, f"{name} took a wrong result in spite of its replicas")
                case State.CANCELLED:
                    self._require(truth.may_be_cancelled, f"{name} was cancelled by nobody")
                case _:
                    is_excused = "machines failed under it" in outcome.detail or "majority" in outcome.detail
                    self._require(is_excused, f"{name} was given up: {outcome.detail}")

    def site_has_stepped(self, state: SiteState) -> None:
        while self._just_ended:
            job = self._just_ended.pop()
            truth = self.jobs[job]
            if (ledger := state.ledgers.get(job)) and not truth.may_be_cancelled:
                is_whole = truth.outcomes.keys() == set(range(ledger.size)) and not ledger.halted
                self._require(is_whole, f"job {job} ended without a result for every item")

    def state_is_checked(
        self, state: SiteState, on_disk: Mapping[Any, bytes], in_memory: Mapping[Any, bytes]
    ) -> None:
        for key in {*on_disk, *in_memory} if on_disk != in_memory else ():
            stored, live = (json.loads(side.get(key, b"{}")) for side in (on_disk, in_memory))
            differing = sorted(name for name in {*stored, *live} if stored.get(name) != live.get(name))
            self._require(
                not differing, f"{state.site.name}'s memory differs from its disk: {key} {differing}"
            )
        for problem in find_inconsistencies(state):
            self._require(False, f"at {state.site.name}, {problem}")

    def attempt_starts(self, guest: Guest) -> None:
        key = guest.key
        job = self.jobs[key.job]
        truth = job.tasks[key.task]
        self._require(key.attempt <= truth.attempts_durable, f"{key} started before its number was durable")
        self._require(all(other.key != key for other in truth.guests), f"{key} started twice")
        is_alone = all(other.ended or other.key.attempt in truth.disowned for other in truth.guests)
        self._require(
            is_alone or key.attempt in truth.disowned, f"{key} started before its forerunner had ended"
        )
        self._require(all(map(self.has_ended, job.spec.after)), f"{key} started before its parents had ended")
        ends = [each.job for each in job.spec.conditions if each.milestone is not Milestone.STARTED]
        self._require(all(map(self.has_ended, ends)), f"{key} started before its conditions were met")
        ranks = job.tasks.values() if job.spec.nodes > 1 else ()
        for rank in (rank for rank in ranks if rank is not truth):
            self._require(key.attempt in rank.issued, f"{key} started without one of its ranks")
            bases = {
                other.base and other.base.attempt for other in rank.guests if other.key.attempt == key.attempt
            }
            self._require(
                bases <= {guest.base and guest.base.attempt}, f"{key} is out of step with another rank"
            )
        truth.guests.append(guest)

    def owner_has_come(self, desktop: "Desktop") -> None:
        is_still = not any(guest.may_run for guest in desktop.guests.values())
        self._require(
            is_still or not desktop.rules.save_after_s, f"a guest ran on for {desktop.name}'s owner"
        )

    def wake_is_sent(self, state: SiteState, desktop: "Desktop") -> None:
        name = desktop.name
        self._require(state.queue, f"{name} was woken with no task waiting")
        self._require(not state.machines[desktop.key].draining, f"{name} was woken although it is drained")
        self._require(desktop.power.conditions.may_keep_awake, f"{name} was woken against its owner's rule")
        if not desktop.power.is_asleep:
            return
        sent = self._packets.setdefault(desktop.key, deque(maxlen=_PACKETS_IN_A_ROW_MAX))
        has_paused = len(sent) < _PACKETS_IN_A_ROW_MAX or self._clock.now > sent[0] + _BETWEEN_ROWS_S
        self._require(has_paused, f"{name} was sent packet after packet")
        sent.append(self._clock.now)

    def _check_sleep(self, desktop: "Desktop", decided: list[actions.Action]) -> None:
        name = desktop.name
        quiet_s = self._clock.now - desktop.owner_leaves_at
        self._packets.pop(desktop.key, None)
        if actions.Suspend() in decided:
            self._require(not desktop.guests, f"{name} was put to sleep under a guest")
            self._require(quiet_s >= desktop.rules.sleep_after_s, f"{name} was put to sleep under its owner")
        guests = [each for each in desktop.guests.values() if not each.ended]
        is_allowed = desktop.power.conditions.may_keep_awake
        if desktop.core.sleep.keeps_awake:
            self._require(is_allowed, f"{name} was kept awake against its owner's rule")
            is_needed = not guests or not all(each.frozen for each in guests)
            self._require(is_needed, f"{name} was kept awake for frozen guests")
        elif is_allowed and quiet_s >= desktop.rules.idle_after_s and not desktop.core.sleep.notice:
            is_working = desktop.core.availability().state is Availability.AVAILABLE and any(
                each.may_run for each in guests
            )
            self._require(not is_working, f"{name} was free to sleep under a running guest")

    def desktop_has_stepped(
        self, desktop: "Desktop", event: events.Event, decided: list[actions.Action]
    ) -> None:
        guests = [each for each in desktop.guests.values() if not each.ended]
        name = desktop.name
        now = self._clock.now
        self._require(sum(each.cpus for each in guests) <= desktop.info.cpus, f"{name} has too many guests")
        if isinstance(event, events.Ordered):
            self._check_epoch(name, event, decided)
        self._check_sleep(desktop, decided)
        if isinstance(event, events.Disconnected):
            stops = (action for action in decided if isinstance(action, actions.Discard))
            self._require(not any(stops), f"an outage of its home made {name} drop an attempt")
        if now >= desktop.owner_leaves_at + desktop.rules.idle_after_s:
            self._lingering.pop(name, None)
        else:
            running = sum(each.may_run for each in guests)
            total_s, since = self._lingering.get(name, (0.0, None))
            total_s += 0 if since is None else now - since
            self._lingering[name] = total_s, now if running else None
            is_brief = total_s <= desktop.rules.save_limit_s + _SLACK_S
            self._require(
                running <= 1 and is_brief, f"guests ran beside {name}'s owner beyond what saving allows"
            )

    def all_is_settled(self, pools: Iterable[SiteState], desktops: Iterable["Desktop"]) -> None:
        """Checks that every job has ended and nothing is left over, long after the last fault."""
        for job in self.jobs:
            self._require(self.has_ended(job), f"job {job} never ended")
        for state in pools:
            held = (
                session.tasks or session.prepared or session.awaited or session.grant
                for session in state.sessions.values()
            )
            scheduler = state.scheduler
            left = (
                state.queue,
                state.committed,
                state.running_gangs,
                state.services,
                state.migrating,
                state.to_send_ahead,
                state.uploads.flows,
                state.downloads.flows,
                state.dispatches,
                state.unmerged,
                scheduler.allocations,
                scheduler.preemptions,
                scheduler.waiting.bins,
            )
            charges = (
                leaf.held[0] for leaves in scheduler.shares.leaves.values() for leaf in leaves.values()
            )
            self._require(
                not any(
                    (
                        *left,
                        *held,
                        *charges,
                        *scheduler.consumables.in_use.values(),
                        *scheduler.consumables.claimed.values(),
                    )
                ),
                f"{state.site.name} still holds room",
            )
        for desktop in desktops:
            things = (
                desktop.core.attempts,
                desktop.attempt_stores,
                desktop.guests,
                len(desktop.links) > 1,
            )
            self._require(not any(things), f"{desktop.name} still holds something of a job's")

    def _check_epoch(self, machine: str, event: events.Ordered, decided: list[actions.Action]) -> None:
        orders = event.orders
        heard = self._epochs_heard.get((orders.boot, event.home), 0)
        self._epochs_heard[orders.boot, event.home] = max(heard, orders.epoch)
        if orders.epoch < heard:
            self.stale_orders += 1
            for action in decided:
                is_dropped = isinstance(action, actions.Discard) and action.key in orders.forget
                is_obeyed = is_dropped or isinstance(action, actions.Fetch)
                self._require(not is_obeyed, f"{machine} took an order from a deposed leader")

    def _check_task(self, task: Task, truth: _TaskTruth) -> None:
        job = f"job {task.job}"
        job_truth = self.jobs[task.job]
        for kept in filter(None, (*task.checkpoints, task.result)):
            stamp = Stamp.of(kept.snapshot)
            self._require(stamp.attempt == kept.attempt, f"{job} took a snapshot from a fenced-off attempt")
            if job_truth.spec.copies:  # A service forgets the output of its older attempts.
                continue
            printed = sum(part.output_bytes["stdout"] for part in task.output_up_to(kept))
            self._require(printed == stamp.done_ms, f"{job} has output that is missing or repeated")
        self._require(not task.retries_used, f"{job} used up a retry without failing")
        if job_truth.spec.copies:
            self._require(
                task.outcome in (None, State.CANCELLED), f"{job} is a service, and is {task.outcome}"
            )
            self._require(len(task.attempts) <= ATTEMPTS_KEPT + 1, f"{job} keeps too many attempts")
        verdict = (task.outcome, task.result) if task.outcome else None
        self._require(truth.verdict in (None, verdict), f"{job} had a second result")
        truth.verdict = verdict
        match task.outcome:
            case State.DONE:
                is_whole = task.result and Stamp.of(task.result.snapshot).done_ms == work_ms(job_truth.spec)
                self._require(is_whole, f"{job} is done with a wrong result")
            case State.CANCELLED:
                self._require(job_truth.may_be_cancelled, f"{job} was cancelled by nobody")
            case State.FAILED:
                losses = max(len(rank.disowned) for rank in job_truth.tasks.values())
                self._require(losses >= LOSSES_MAX, f"{job} was given up: {task.reason}")

    def _check_replicas_are_apart(self, state: SiteState, task: Task) -> None:
        for rival in state.other_replicas(task):
            shared = task.machines_trusted & rival.machines_trusted
            self._require(not shared, f"one machine has a part in two replicas of job {task.job}")

    def _require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise InvariantViolation(f"at {self._clock.now:.3f} s, {otherwise}")
