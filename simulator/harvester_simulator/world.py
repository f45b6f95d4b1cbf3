"""Holds the sites, the desktops and their jobs, on one clock and one network."""

from dataclasses import dataclass, field
from random import Random

from harvester.config.coordinator import CoordinatorSettings
from harvester.model import JobSpec, MachineInfo, State
from harvester.model.power import WiredInterface
from harvester_agent.core.policy import AgentPolicy
from harvester_coordinator.core.actions import Record
from harvester_coordinator.core.events import CallsSubmitted, Revoked, Submitted
from harvester_coordinator.core.state.records import Task
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_simulator.bandwidth import Hardware
from harvester_simulator.desktop import Desktop
from harvester_simulator.event_loop import SimulatedClock
from harvester_simulator.guest import work_ms
from harvester_simulator.invariants import InvariantChecker
from harvester_simulator.network import Network
from harvester_simulator.site import SimulatedSite


@dataclass
class Counters:
    evictions: int = 0
    """This many guests were at work when an owner came."""
    worked_s: float = 0.0
    done: list[tuple[float, float]] = field(default_factory=list)
    """This holds each finished job's work, and the time from its submission to its result."""


class World:
    """Everything in one simulation. All randomness comes from its seed."""

    def __init__(self, seed: int, hardware: Hardware | None = None) -> None:
        """Without `hardware`, no transfer or save takes longer than `transfer_s_max`."""
        self.hardware = hardware
        self.rng = Random(seed)
        self.clock = SimulatedClock()
        self.network = Network(self.clock, self.rng)
        self.checker = InvariantChecker(self.clock)
        self.counters = Counters()
        self.sites: dict[str, SimulatedSite] = {}
        self.desktops: dict[str, Desktop] = {}
        self.revoked: list[str] = []
        self.transfer_s_max = 1.0
        self.failing_saves = 0.0
        self.checks_every_step = False
        """If this is true, each site's memory is compared with its disk after every event, which is slow."""

    def add_site(self, settings: CoordinatorSettings, scheduling_config: SchedulingConfig) -> SimulatedSite:
        """Adds a site, which knows only of the one that was added before it."""
        sponsor = next((each.site for each in reversed(self.sites.values())), None)
        site = SimulatedSite(self, f"site{len(self.sites) + 1}", settings, scheduling_config, sponsor)
        self.sites[site.site.id] = site
        return site

    def add_desktop(self, site: SimulatedSite, cpus: int, rules: AgentPolicy, *, dedicated: bool) -> Desktop:
        info = MachineInfo(
            f"desk{len(self.desktops) + 1}", cpus, 8 << 30, "linux", "x86_64", "3.11", dedicated, network=True
        )
        desktop = Desktop(self, site.site.id, info, rules)
        self.desktops[desktop.key] = desktop
        return desktop

    def open(self) -> None:
        """Starts the coordinators, and connects the agents, which have run alone until now."""
        for site in self.sites.values():
            site.start()
        for desktop in self.desktops.values():
            desktop.connect(desktop.home)

    def revoke(self, desktop: Desktop) -> None:
        """Revokes a desktop. Its agent stops at once, and every site hears of it as soon as it runs."""
        self.revoked.append(desktop.key)
        desktop.attempt_stores.clear()
        desktop.reboot()
        for site in self.sites.values():
            site.handle(Revoked(desktop.key))

    def broadcast(self, sleeper: WiredInterface, senders: tuple[WiredInterface, ...]) -> None:
        """Sends a Wake-on-LAN packet, which does not leave its sender's subnet."""
        if any(map(sleeper.is_on_the_subnet_of, senders)):
            for desktop in self.desktops.values():
                if sleeper in desktop.power.conditions.interfaces:
                    desktop.power.hear_packet()

    def transfer_s(self) -> float:
        """Returns a random duration for a fetch, a save or an upload."""
        return self.transfer_s_max * self.rng.uniform(0.05, 1)

    def submit(self, site: SimulatedSite, spec: JobSpec, times: int = 1, user: str = "ada") -> str | None:
        """Submits a job, and returns its id if it was acknowledged."""
        if site.core is None:
            return None
        key = f"{self.rng.getrandbits(32):08x}{len(self.checker.jobs):08x}"
        while key[:8] in self.checker.jobs:
            key = f"{self.rng.getrandbits(32):08x}{key[8:]}"
        self.checker.job_is_submitted(site.site.id, key[:8], spec)
        for _ in range(times):
            site.handle(Submitted(user, user, key, spec, self.clock.now))
        self.checker.job_is_acknowledged(key[:8])
        return key[:8]

    def run_executor(self, site: SimulatedSite, job: str, calls: int) -> None:
        """Plays the program behind an executor, which sends a few calls each second and then shuts down."""
        if site.core:
            if job not in site.core.state.dispatches:
                return
            unsent = calls - site.core.state.ledgers[job].size
            count = min(unsent, self.rng.randint(0, 3))
            site.handle(CallsSubmitted(job, calls, count, is_last=count == unsent))
        self.clock.after(1, lambda: self.run_executor(site, job, calls))

    def note_stored(self, state: SiteState, record: Record) -> None:
        if (
            isinstance(record, Task)
            and (record.outcome, record.index) == (State.DONE, 0)
            and not self.checker.has_ended(record.job)
            and record.job not in state.ledgers
        ):
            job = state.jobs[record.job]
            self.counters.done.append((work_ms(job.spec) / 1000, self.clock.now - job.submitted_at))
        self.checker.record_is_stored(state, record)
