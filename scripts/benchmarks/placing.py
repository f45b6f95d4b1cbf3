"""The coordinator's core with a long queue and many machines, whose agents are scripted."""

import time
from collections import deque
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from cores.factories import coordinator
from cores.large_site import SITUATIONS, LargeSite
from harvester.model import AttemptEnd, AttemptKey, Availability, EndReason, MachineInfo, State
from harvester.protocol.messages import AttemptReport, Report
from harvester_coordinator.core import actions, events
from harvester_coordinator.daemon import disable_full_collections
from harvester_simulator.guest import job

MACHINES = 1000
CPUS = 4
QUEUED = 100_000
USERS = 20
PLACEMENTS = 20_000
SITUATION_STEPS = 50


class Timing(NamedTuple):
    placement_ms: float
    """All that the core does but take submissions, for each task that it places."""
    longest_ms: float


class Bench:
    def __init__(self) -> None:
        self.core = coordinator()
        self.dice = Random(0)
        self.now = 0.0
        self.core.state.config = self.core.state.config._replace(lost_after_s=1e9)
        self.attempts: dict[str, dict[AttemptKey, int]] = {f"desk{number}": {} for number in range(MACHINES)}
        self.infos = {
            name: MachineInfo(name, CPUS, 16 << 30, "linux", "x86_64", "3.11") for name in self.attempts
        }
        self.unreported: deque[str] = deque(self.attempts)
        self.preempted: dict[str, list[AttemptKey]] = {}
        self.submitted = self.placed = 0
        self.longest_s = 0.0

    def handle(self, event: events.Event) -> float:
        began = time.perf_counter()
        decided = self.core.handle(event, self.now)
        self.longest_s = max(self.longest_s, took_s := time.perf_counter() - began)
        for send in (action for action in decided if isinstance(action, actions.Send)):
            runs = self.attempts[send.machine]
            if new := {each.key: each.spec.cpus for each in send.orders.start if each.key not in runs}:
                runs |= new
                self.placed += len(new)
                self.unreported.append(send.machine)
            for key in (key for key, _ in send.orders.preempt if runs.pop(key, None)):
                self.preempted.setdefault(send.machine, []).append(key)
                self.unreported.append(send.machine)
        return took_s

    def submit(self) -> None:
        self.submitted += 1
        user = f"user{self.dice.randrange(USERS)}"
        cpus = self.dice.choice([1, 1, 1, 2, 4])
        spec = replace(job(1, can_be_saved=True), cpus=cpus, time_s=self.dice.choice([None, 600, 3600]))
        self.handle(events.Submitted(user, user, f"{self.submitted:08x}", spec, 0))

    def report(self, name: str, *ended: AttemptKey) -> float:
        runs = [AttemptReport(key, State.RUNNING, True, savable=True) for key in self.attempts[name]]
        runs += (
            AttemptReport(key, State.RUNNING, True, ending=AttemptEnd(EndReason.EXIT, 0)) for key in ended
        )
        saved = AttemptEnd(EndReason.PREEMPT)
        runs += (
            AttemptReport(key, State.MOVING, True, saved_and_frozen=True, ending=saved)
            for key in self.preempted.pop(name, ())
        )
        free = CPUS - sum(self.attempts[name].values())
        report = Report(
            "b007b007", 1, self.infos[name], Availability.AVAILABLE, "", free, 16 << 30, tuple(runs)
        )
        return self.handle(events.Reported(name, report))

    def settle(self) -> float:
        took_s = 0.0
        while self.unreported:
            took_s += self.report(self.unreported.popleft())
        return took_s


def measure() -> Timing:
    disable_full_collections()
    bench = Bench()
    for _ in range(QUEUED):
        bench.submit()
    bench.settle()
    bench.placed = 0
    took_s = 0.0
    ticked_at = 0.0
    while bench.placed < PLACEMENTS:
        bench.now += 0.05
        if runs := bench.attempts[name := bench.dice.choice(list(bench.attempts))]:
            del runs[key := next(iter(runs))]
            took_s += bench.report(name, key) + bench.settle()
            bench.submit()
        if bench.now > ticked_at + 1:
            ticked_at = bench.now
            took_s += bench.handle(events.Tick()) + bench.settle()
    return Timing(1000 * took_s / bench.placed, 1000 * bench.longest_s)


def event_ms(machines: int, sites: int) -> float:
    """Returns the mean cost of an event in the costliest of the situations that a site of that size meets."""
    disable_full_collections()
    costs_ms = []
    for situation in SITUATIONS:
        site = LargeSite(machines, sites)
        step = situation(site)
        step()
        events_before = site.events
        began = time.process_time()
        for _ in range(SITUATION_STEPS):
            step()
        costs_ms.append(1000 * (time.process_time() - began) / (site.events - events_before))
    return max(costs_ms)
