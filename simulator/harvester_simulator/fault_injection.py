"""Runs a small pool through many faults. The seed picks its sites, its policies and all that goes wrong."""

import contextlib
from collections import Counter
from typing import Any

from msgspec.structs import replace

from harvester.config import settings
from harvester.config.coordinator import SCHEDULERS, CoordinatorSettings
from harvester.errors import RequestError
from harvester.model import (
    Array,
    Calls,
    CheckpointMode,
    Condition,
    Gang,
    JobSpec,
    MigrationMode,
    Milestone,
    Service,
    Single,
    Sweep,
)
from harvester_agent.core.policy import AgentPolicy
from harvester_coordinator.core import events
from harvester_coordinator.core.views import explain
from harvester_coordinator.policies import information, location, selection, transfer
from harvester_coordinator.scheduling.config import Queue, Resource, SchedulingConfig, User
from harvester_simulator.bandwidth import Hardware
from harvester_simulator.guest import job
from harvester_simulator.world import World

RULES = AgentPolicy(
    idle_after_s=4,
    max_load=1,
    save_after_s=1,
    save_limit_s=3,
    grace_s=6,
    processes_max=10,
    disk_bytes_max=1 << 30,
    sample_every_s=10,
    sleep_after_s=15,
)
_FAULTS_S = 100.0
_GAP_S = 1.2
_SHARE_WITH_ITEMS = 0.3
_SETTLING_S_MAX = 3000.0
_CHOICES = {
    "transfer": [*transfer.BUILT_IN],
    "selection": [*selection.BUILT_IN],
    "information": [*information.BUILT_IN],
    "location": [*location.BUILT_IN],
    "initiative": ["symmetric", "sender", "receiver"],
}


class FaultScenario:
    """One seed's run. `run` raises `InvariantViolation` if the pool breaks a promise."""

    def __init__(
        self, seed: int, *, checks_every_step: bool = True, hardware: Hardware | None = None
    ) -> None:
        self.happened: Counter[str] = Counter()
        self.world = world = World(seed, hardware)
        self._rng = rng = world.rng
        flags: dict[str, object] = {"lost_after": "8s", "inform_every": "5s", "gossip_every": "2s"}
        flags["keep_for"] = rng.choice(["20s", "1d"])
        if rng.random() < 0.6:
            flags |= {name: rng.choice(names) for name, names in _CHOICES.items()}
        chosen = CoordinatorSettings(**settings.resolve("coordinator", flags, None))
        self._sites = [world.add_site(chosen, self._scheduling_config()) for _ in range(rng.randint(1, 3))]
        self._desktops = [
            world.add_desktop(site, rng.randint(1, 2), RULES, dedicated=False)
            for site in self._sites + rng.choices(self._sites, k=2)
        ]
        self._spare = self._desktops[-1]
        """No job depends on this desktop, so it may be revoked."""
        self._has_faults = rng.random() < 0.8
        """Without network and machine faults no lease is ever lost, so no two attempts may ever overlap."""
        self._has_standbys = seed % 3 == 2
        self._submit_weight = rng.choice([2, 3, 6])
        """This is the weight of submitting.

        It varies, since moves need a free machine, and borrowing a full site.
        """
        self._spare.gives_wrong_results = True
        world.checker.faulty_machine = self._spare.name
        world.checks_every_step = checks_every_step
        world.failing_saves = 0.1
        world.transfer_s_max = rng.choice([0.1, 0.3, 1.5])

    def run(self) -> None:
        world = self.world
        network = world.network
        if self._has_faults:
            network.loss = self._rng.choice([0, 0.05, 0.2])
            network.delay_s_max = self._rng.choice([0.01, 0.6])
        world.open()
        while world.clock.now < _FAULTS_S:
            world.clock.run(self._rng.expovariate(1 / _GAP_S))
            self._disturb()
            if core := self._rng.choice(self._sites).core:
                core.views.machine_views()
                core.views.user_views(())
        self._settle()

    def _disturb(self) -> None:
        kinds = {
            self._submit: self._submit_weight,
            self._visit: 5,
            self._move: 5,
            self._cancel: 0.5,
            self._drain: 1,
        }
        kinds |= {self._hold: 0.5, self._release: 1, self._reserve: 0.3, self._reload: 0.3}
        if self._has_faults:
            kinds |= {
                self._reboot: 1,
                self._crash: 1,
                self._restart: 3,
                self._cut: 1.5,
                self._heal: 1,
                self._revoke: 0.3,
            }
        if self._has_faults and self._has_standbys:
            kinds[self._take_over] = 2
        (kind,) = self._rng.choices(list(kinds), list(kinds.values()))
        self.happened[kind.__name__.strip("_")] += 1
        with contextlib.suppress(RequestError):
            kind()

    def _scheduling_config(self) -> SchedulingConfig:
        rng = self._rng
        return SchedulingConfig(
            scheduler=rng.choice(SCHEDULERS),
            fair_share=rng.choice(["drf", "drf", "max-min", "fifo"]),
            preempt_after_s=5,
            users={"bob": User(max_cpus=rng.choice([2, 9]))},
            queues={
                "urgent": Queue(priority=1, preempts=True),
                "default": Queue(starve_after=rng.choice([20, 1e6])),
            },
            resources={"licence": Resource(count=1)},
        )

    def _submit(self) -> None:
        rng = self._rng
        user = self._rng.choice(["ada", "ada", "bob"])
        site = self._sites[0] if rng.random() < 0.5 else rng.choice(self._sites)
        fitting = rng.choice(self._desktops[:-1])
        spec = replace(job(rng.uniform(0.2, 30), can_be_saved=rng.random() < 0.7), os="linux")
        jobs = site.core.state.jobs.values() if site.core else ()
        parents = tuple(each.id for each in jobs if each.user == user)[-2:]
        has_two = sum(each.home == site.site.id for each in self._desktops[:-1]) > 1
        oddities: list[dict[str, Any]] = [
            {"on": fitting.name},
            {"cpus": fitting.info.cpus},
            {"queue": "urgent"},
            {"saving": CheckpointMode.FOLDER},
            {"resources": {"licence": 1}},
            {"kind": Service(rng.randint(1, 3))},
            {"after": parents},
            {"conditions": tuple(Condition(parent, rng.choice(list(Milestone))) for parent in parents)},
            {
                "kind": Gang(2) if has_two else Single(),
                "saving": rng.choice([CheckpointMode.OFF, CheckpointMode.FILES]),
            },
        ]
        spec = replace(spec, **rng.choice(oddities)) if rng.random() < 0.6 else spec
        spec = replace(spec, checkpoint_every_s=5.0, migrate=rng.choice(list(MigrationMode)))
        if spec.kind == Single() and rng.random() < _SHARE_WITH_ITEMS:
            spec = self._with_items(spec, may_be_replicated=has_two and not spec.on and spec.cpus == 1)
        name = self.world.submit(site, spec, 2, user)
        if name and isinstance(spec.kind, Calls):
            self.world.run_executor(site, name, rng.randint(0, 12))

    def _with_items(self, spec: JobSpec, *, may_be_replicated: bool) -> JobSpec:
        rng = self._rng
        quick = replace(spec, command=job(rng.uniform(0.05, 1), can_be_saved=False).command)
        quick = replace(quick, checkpoint_every_s=0.0)
        at_once = rng.choice([0, 0, 1, 2])
        two = Sweep(((1, 2, 1),))
        kinds = [
            replace(quick, kind=Array(Sweep(((1, rng.randint(1, 20), 1),)), at_once=at_once)),
            replace(quick, kind=Calls(at_once)),
            replace(spec, kind=Array(two)),
        ]
        if may_be_replicated:
            kinds.append(replace(spec, kind=Array(rng.choice([None, two]), replicas=2)))
        return rng.choice(kinds)

    def _hold(self) -> None:
        if name := self._a_live_job():
            self._ask(name, events.Held(name, "ada", self._rng.random() < 0.3))

    def _release(self) -> None:
        for state in (site.core.state for site in self._sites if site.core):
            for name in [
                name for name in state.jobs if any(each.hold for each in state.holdable_records(name))
            ]:
                with contextlib.suppress(RequestError):
                    self._ask(name, events.Released(name, restart=False))

    def _reserve(self) -> None:
        now = self.world.clock.now
        name = self._rng.randbytes(4).hex()
        self._rng.choice(self._sites).handle(events.Reserved(name, "bob", now + 5, now + 20, now, count=1))

    def _reload(self) -> None:
        self._rng.choice(self._sites).handle(events.ConfigReloaded(self._scheduling_config()))

    def _visit(self) -> None:
        self._rng.choice(self._desktops).visit(self._rng.choice([0, 0, 2, 10]))

    def _move(self) -> None:
        if name := self._a_live_job():
            self._ask(name, events.MoveAsked(name, None))

    def _cancel(self) -> None:
        if name := self._a_live_job():
            self._cancel_job(name)
            if self._rng.random() < 0.5:
                self._ask(name, events.Forgotten(name))

    def _cancel_job(self, name: str) -> None:
        self.world.checker.jobs[name].may_be_cancelled = True
        self._ask(name, events.Cancelled(name))

    def _revoke(self) -> None:
        if not self.world.revoked:
            self.world.revoke(self._spare)

    def _drain(self) -> None:
        desktop = self._rng.choice(self._desktops)
        self.world.sites[desktop.home].handle(events.Drained(desktop.name, self._rng.random() < 0.4))

    def _reboot(self) -> None:
        self._rng.choice(self._desktops).reboot()

    def _crash(self) -> None:
        self._rng.choice(self._sites).crash()

    def _take_over(self) -> None:
        rng = self._rng
        takeover_s = rng.choice([0, 0.5, 8])
        rng.choice(self._sites).pause_leader(rng.uniform(0, 2), takeover_s, wakes_s=rng.uniform(0, 4))

    def _restart(self) -> None:
        for site in self._sites:
            if site.core is None:
                site.start()

    def _cut(self) -> None:
        nodes = (node.name for group in (self._sites, self._desktops) for node in group)
        self.world.network.sides = {node: self._rng.random() < 0.35 for node in nodes}

    def _heal(self) -> None:
        self.world.network.sides = {}

    def _a_live_job(self) -> str | None:
        checker = self.world.checker
        return self._rng.choice([name for name in checker.jobs if not checker.has_ended(name)] or [None])

    def _ask(self, name: str, event: events.Event) -> None:
        site = self.world.sites[self.world.checker.jobs[name].home]
        if site.core:
            explain.why(site.core.state, site.core.state.jobs[name])
        site.handle(event)

    def _settle(self) -> None:
        world = self.world
        world.network.loss = 0
        self._heal()
        self._restart()
        world.clock.run(15)
        for desktop in (each for each in self._desktops if each.key not in world.revoked):
            world.sites[desktop.home].handle(events.Drained(desktop.name, False))
        for name, truth in world.checker.jobs.items():
            if truth.spec.copies and not truth.has_ended:
                self._cancel_job(name)
        while self._a_live_job() and world.clock.now < _SETTLING_S_MAX:
            self._release()
            world.clock.run(10)
        self._wind_down()

    def _wind_down(self) -> None:
        world = self.world
        world.clock.run(45)
        world.checker.all_is_settled((site.core.state for site in self._sites if site.core), self._desktops)
