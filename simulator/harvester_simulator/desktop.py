"""Runs an agent's core in a shell that has fake guests, a fake disk and fake connections."""

import math
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from harvester.jobs import data_hints
from harvester.model import DATA_HINTS_MAX, AttemptEnd, AttemptKey, EndReason, MachineInfo
from harvester.protocol.messages import Assignment, Report
from harvester_agent.core import actions, events
from harvester_agent.core.actions import Action
from harvester_agent.core.agent import Agent
from harvester_agent.core.events import Event, RecoveryRecord
from harvester_agent.core.idle_forecast import IdleHistory
from harvester_agent.core.policy import AgentPolicy
from harvester_coordinator.core.events import Reported, SnapshotCommitted
from harvester_simulator.batch_worker import SimulatedBatchWorker
from harvester_simulator.data_path import DataPath, SizedDataPath
from harvester_simulator.event_loop import Call, Timer
from harvester_simulator.guest import Guest
from harvester_simulator.power import SimulatedPower

if TYPE_CHECKING:
    from harvester_simulator.world import World

_RETRY_S = 2.0
_TRAPPING_SHARE = 0.5
"""This share of the guests that get SIGTERM take no notice of it."""


class Desktop:
    """One simulated machine.

    It feeds events to the agent's core, and carries out the actions that come back.
    """

    def __init__(self, world: "World", home: str, info: MachineInfo, rules: AgentPolicy) -> None:
        self.info = info
        self.name = info.name
        self.rules = rules
        self.home = home
        self.key = world.rng.randbytes(32).hex()
        self.owner_leaves_at = -math.inf
        self.guests: dict[AttemptKey, Guest] = {}
        self.gives_wrong_results = False
        self._workers: dict[AttemptKey, SimulatedBatchWorker] = {}
        self.attempt_stores: dict[AttemptKey, RecoveryRecord] = {}
        self._cached: deque[AttemptKey] = deque(maxlen=DATA_HINTS_MAX)
        self.links: dict[str, bool] = {}
        """This says, for each coordinator that is being called, whether it is connected."""
        self._world = world
        self._clock = world.clock
        self._rng = world.rng
        self._alarm = Timer(world.clock, lambda: self.handle(events.Tick()))
        self.power = SimulatedPower(world, self)
        hardware = world.hardware
        self.data_path = SizedDataPath(world, self, hardware) if hardware else DataPath(world, self)
        self.core = self._new_core(IdleHistory())
        self._start_agent()
        self._keep_sampling()

    def reboot(self) -> None:
        """Restarts the machine as after a power cut: guests die, and what is on disk stays."""
        self.power.wake()
        for guest in self.guests.values():
            self._change(guest, ended=True)
        self.data_path.reboot()
        self.guests = {}
        self.links = {}
        self._workers = {}
        self.core = self._new_core(self.core.forecaster.record)
        self._start_agent()

    def visit(self, seconds: float) -> None:
        """Has the owner come, and type for this long."""
        self.power.wake()
        self._world.counters.evictions += sum(guest.may_run for guest in self.guests.values())
        is_a_return = self._clock.now >= self.power.last_input_at + self.rules.idle_after_s
        self.owner_leaves_at = max(self.owner_leaves_at, self._clock.now + seconds)
        self.handle(events.Input(self.owner_leaves_at, "the keyboard"))
        self.power.start_timer()
        if is_a_return:
            self._world.checker.owner_has_come(self)

    def set_power_conditions(self, conditions: events.PowerConditions) -> None:
        self.power.conditions = conditions
        self.handle(conditions)

    def handle(self, event: Event) -> None:
        if self.power.is_asleep:  # It hears nothing, and its own threads go on only once it has woken.
            if not isinstance(event, events.Tick | events.Sampled | events.Ordered):
                self.power.postpone(partial(self.handle, event))
            return
        decided = self.core.handle(event, self._clock.now)
        for action in decided:
            self._carry_out(action)
        self._alarm.set(self.core.next_deadline())
        self._world.checker.desktop_has_stepped(self, event, decided)
        self.power.sleep_if_ready()

    def connect(self, home: str) -> None:
        """Tries to connect until the coordinator answers, or the core hangs up."""
        if self.links.get(home, True):
            return
        if self.reaches(home):
            self.links[home] = True
            self.handle(events.Connected(home))
        elif self._world.sites[home].has_ever_run:
            self.soon(_RETRY_S, partial(self.connect, home))

    def notice_hang_up(self, home: str) -> None:
        """Has the agent find that its connection has closed, and call again."""
        if self.links.get(home):
            self._dial(home)
            self.handle(events.Disconnected(home))

    def _new_core(self, history: IdleHistory) -> Agent:
        return Agent(self.info, self.rules, self.home, self._rng.randbytes(8).hex(), self._clock.now, history)

    def _start_agent(self) -> None:
        self.handle(self.power.conditions)
        self.handle(events.Input(self.owner_leaves_at, "the keyboard"))
        self.handle(events.Sampled(local_s=self._clock.now))
        for key, recovery_record in list(self.attempt_stores.items()):
            self.handle(events.Recovered(recovery_record, self._world.sites[key.home].site))
        if self._cached:
            self._announce_cache()
        self._dial(self.home)

    def _keep_sampling(self) -> None:
        self.handle(events.Sampled(local_s=self._clock.now))
        self._clock.after(self.rules.sample_every_s, self._keep_sampling)

    def soon(self, delay_s: float, call: Call) -> None:
        """Plans a call, which is dropped if the agent has restarted by then."""
        core = self.core
        self._clock.after(delay_s, lambda: call() if self.core is core else None)

    def post(self, event: Event, delay_s: float = 0.01) -> None:
        self.soon(delay_s, partial(self.handle, event))

    def reaches(self, home: str) -> bool:
        site = self._world.sites[home]
        if self.power.is_asleep:
            return False
        return site.core is not None and self._world.network.connects(self.name, site.name)

    def _dial(self, home: str) -> None:
        self.links[home] = False
        self.soon(0.005, partial(self.connect, home))

    def _send(self, home: str, report: Report) -> None:
        site = self._world.sites[home]

        def deliver(arrived: Report) -> None:
            site.handle(Reported(self.key, arrived, self.power.address))

        self._world.network.carry(self.name, site.name, report, deliver, site.link_in.queue_s)
        if not self.reaches(home):
            self.soon(self._rng.uniform(0, 10), partial(self.notice_silence, home))

    def notice_silence(self, home: str) -> None:
        if not self.reaches(home):
            self.notice_hang_up(home)

    def _carry_out(self, action: Action) -> None:
        match action:
            case actions.Send(home, report):
                self._send(home, report)
            case actions.Connect(site):
                self._dial(site.id)
            case actions.Disconnect(home):
                del self.links[home]
            case actions.Suspend():
                self.power.happened["put to sleep"] += 1
                self.soon(0.01, self.power.begin_to_sleep)
            case actions.WakeNeighbour(interface):
                self.power.happened["relayed"] += 1
                self._world.broadcast(interface, self.power.conditions.interfaces)
            case actions.Fetch(assignment):
                self._fetch(assignment)
            case actions.AttemptAction():
                self.data_path.note(action)
                self._carry_out_for_attempt(action)

    def _carry_out_for_attempt(self, action: actions.AttemptAction) -> None:
        match action:
            case actions.UpdateAssignment(_, assignment):
                self._fetch(assignment)
            case actions.Persist(key, recovery_record):
                self.attempt_stores[key] = recovery_record
            case actions.Upload():
                self.data_path.upload(action, partial(self._deliver, action))
            case actions.Discard(key, but_its_chunks):
                if but_its_chunks:
                    self._cached.append(key)
                    self._announce_cache()
                self.attempt_stores.pop(key, None)
                self._workers.pop(key, None)
                if guest := self.guests.pop(key, None):
                    self._change(guest, ended=True)
            case actions.PauseTransfer():
                pass  # Only the data path is concerned. An attempt that was recovered has no guest.
            case actions.AttemptAction(key):
                self._steer(self.guests[key], action)

    def _announce_cache(self) -> None:
        hints = {
            home: frozenset(
                data_hints.for_checkpoint(each.job, each.task) for each in self._cached if each.home == home
            )
            for home in dict.fromkeys(each.home for each in self._cached)
        }
        self.post(events.CacheChanged(hints))

    def _steer(self, guest: Guest, action: actions.AttemptAction) -> None:
        match action:
            case actions.Proceed(key):
                if not guest.started:
                    self._world.checker.attempt_starts(guest)
                    guest.started_at = self._clock.now
                    if guest.has_runtime:
                        self.post(events.RuntimeReady(key))
                self._change(guest, started=True, waiting=False)
                if guest.is_batch_worker and key not in self._workers:
                    self._start_worker(guest)
            case actions.Freeze() | actions.Thaw():
                self._change(guest, frozen=isinstance(action, actions.Freeze))
            case actions.AskToSave(_, runs_on):
                self._world.counters.worked_s += guest.catch_up(self._clock.now)
                guest.asked_at_ms = guest.done_ms
                self._change(guest, asked_to_run_on=runs_on)
            case actions.Terminate() if self._rng.random() < _TRAPPING_SHARE:
                self._change(guest, waiting=False)  # It runs on until it is killed.
            case actions.Kill(key, ending) | actions.Terminate(key, ending) if not guest.ended:
                self._change(guest, ended=True)
                if worker := self._workers.get(key):
                    worker.send_last_results()
                elif ending.by.has_result:
                    ending = replace(ending, result=guest.pack())
                self.post(events.Ended(key, ending))

    def _start_worker(self, guest: Guest) -> None:
        def end() -> None:
            self._change(guest, ended=True)
            self.handle(events.Ended(guest.key, AttemptEnd(EndReason.EXIT, 0)))

        self._workers[guest.key] = SimulatedBatchWorker(self._world, self, guest, end)
        self._workers[guest.key].start()

    def _fetch(self, assignment: Assignment) -> None:
        key = assignment.key
        old = self.guests.get(assignment.key)
        guest = self.guests[key] = Guest(assignment)
        guest.frozen = bool(old and old.frozen)
        event = events.CaughtUp(key, assignment.checkpoint) if assignment.prepared else events.Fetched(key)
        self.data_path.fetch(
            guest, lambda: None if guest.ended else self.handle(event), is_prepared=assignment.prepared
        )

    def _change(self, guest: Guest, **changes: bool | None) -> None:
        """Changes a guest's state, and plans what it does next if nothing stops it first."""
        vars(guest).update(changes)
        self._world.counters.worked_s += guest.catch_up(self._clock.now)
        if guest.may_run and not guest.is_batch_worker:
            spell = guest.spell
            left_s = (guest.due_ms - guest.done_ms) / 1000
            saving_s = math.inf if guest.asked_to_run_on is None else self.data_path.saving_left_s(guest)
            then = self._finish if left_s <= saving_s else self._save
            self.soon(min(left_s, saving_s), lambda: then(guest) if guest.spell == spell else None)

    def _finish(self, guest: Guest) -> None:
        self._change(guest, ended=True)
        guest.done_ms = guest.due_ms
        if guest.item is not None:
            self._world.checker.item_has_run(guest.key.job, guest.item)
        self.handle(events.Ended(guest.key, AttemptEnd(EndReason.EXIT, 0, result=guest.pack())))

    def _save(self, guest: Guest) -> None:
        runs_on = bool(guest.asked_to_run_on)
        fails = self._rng.random() < self._world.failing_saves
        self._change(guest, asked_to_run_on=None, waiting=not (runs_on or fails))
        stats = self.data_path.finish_saving(guest)
        self.handle(
            events.SaveFailed(guest.key, "bad luck")
            if fails
            else events.Saved(guest.key, guest.pack(), stats, runs_on)
        )

    def _deliver(self, order: actions.Upload) -> None:
        site = self._world.sites[order.key.home]
        if order.key not in self.core.attempts:
            return
        if site.core and self.reaches(order.key.home) and site.core.state.live_task(order.key, self.key):
            site.handle(
                SnapshotCommitted(order.key, order.snapshot, "wrong" if self.gives_wrong_results else "right")
            )
            self.post(events.Uploaded(order.key, order.snapshot.number))
        else:
            self.soon(_RETRY_S, partial(self._deliver, order))
