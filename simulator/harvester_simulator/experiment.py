"""Runs a synthetic lab under one configuration.

One seed gives every configuration the same owners and jobs.
"""

from dataclasses import dataclass
from random import Random
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from harvester.config.agent import AgentSettings
from harvester.config.coordinator import CoordinatorSettings
from harvester_agent.owner.rules import policy_of
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_simulator import owners, power
from harvester_simulator.bandwidth import Hardware
from harvester_simulator.desktop import Desktop
from harvester_simulator.guest import job
from harvester_simulator.power import PowerMode
from harvester_simulator.replay import SHORT_JOB_S
from harvester_simulator.site import SimulatedSite
from harvester_simulator.world import Counters, World

_SAMPLE_EVERY_S = 900.0
_LOST_AFTER_S = 10 * owners.HOUR_S
"""Nothing fails here, so heartbeats may be rare."""
_SETTLING_ROUNDS = 20


@dataclass(frozen=True, kw_only=True)
class Workload:
    machines: dict[str, int]
    """This says how many there are of each kind. Each has one cpu, and they are spread over the sites."""
    sites: int = 1
    skew: float = 0.0
    """The n-th site submits in proportion to 1 / n ** skew."""
    load: float
    """This is the work that is submitted, as a share of all the cpus."""
    job_s: float
    jobs_vary: bool = False
    """If this is true, the jobs' lengths are drawn from an exponential distribution."""
    unsavable: float = 0.0
    learning_s: float = 0.0
    """The desktops watch their owners for this long before any job comes."""
    length_s: float
    power: PowerMode = PowerMode.ALWAYS_ON
    hardware: Hardware | None = None


class Configuration(NamedTuple):
    coordinator: CoordinatorSettings
    agent: AgentSettings
    scheduling_config: SchedulingConfig


class Metrics(Struct, frozen=True):
    jobs: int
    """This many jobs finished.

    The waits are theirs, and count all time in which a job did no lasting work.
    """
    mean_bounded_slowdown: float
    mean_wait_s: float
    max_wait_s: float
    utilization: float
    """This is the work of the finished jobs, as a share of all the cpus."""
    unfinished: int
    evictions: int
    messages: int
    asleep: float
    """The machines slept for this share of the time."""
    wake_ups: int
    energy_kwh: float
    """This leaves out what the owners' own work adds."""


def run(lab: Workload, choice: Configuration, seed: int) -> Metrics:
    world = World(seed, lab.hardware)
    every_s = choice.coordinator.checkpoint_every
    if every_s is None and lab.hardware is None:
        every_s = 0  # Nothing crashes here and moves are free, so adaptive checkpoints would only cost time.
    settings = replace(
        choice.coordinator, lost_after=_LOST_AFTER_S, keep_for=lab.job_s, checkpoint_every=every_s
    )
    sites = [world.add_site(settings, choice.scheduling_config) for _ in range(lab.sites)]
    rules = replace(policy_of(choice.agent), sample_every_s=_SAMPLE_EVERY_S)
    kinds = [kind for kind, count in lab.machines.items() for _ in range(count)]
    for number, kind in enumerate(kinds):
        desktop = world.add_desktop(sites[number % lab.sites], 1, rules, dedicated=kind == "server")
        _plan_visit(world, desktop, owners.KINDS[kind](Random(f"{seed} owner {number}")))
    settling_s = _SETTLING_ROUNDS * settings.gossip_every if lab.sites > 1 else 1
    world.clock.run(max(0, lab.learning_s - settling_s))
    for site in sites:
        site.wakes = ("*",) if lab.power is PowerMode.WAKE else ()
    world.open()
    world.clock.run(settling_s)
    if lab.power is not PowerMode.ALWAYS_ON:
        _let_desktops_sleep(world, may_keep_awake=lab.power is not PowerMode.SLEEP)
    world.counters = Counters()
    world.network.messages = 0
    _plan_job(world, lab, sites, Random(f"{seed} jobs"))
    world.clock.run(lab.length_s)
    done = world.counters.done or [(0.0, 0.0)]
    machine_s = len(kinds) * lab.length_s
    asleep_s = sum(desktop.power.slept_s for desktop in world.desktops.values())
    worked_s = world.counters.worked_s + sum(
        guest.catch_up(world.clock.now) for each in world.desktops.values() for guest in each.guests.values()
    )
    return Metrics(
        jobs=len(world.counters.done),
        mean_bounded_slowdown=round(fmean(max(1, took / max(work, SHORT_JOB_S)) for work, took in done), 3),
        mean_wait_s=round(fmean(took - work for work, took in done), 1),
        max_wait_s=round(max(took - work for work, took in done), 1),
        utilization=round(sum(work for work, _ in done) / machine_s, 4),
        unfinished=len(world.checker.jobs) - len(world.counters.done),
        evictions=world.counters.evictions,
        messages=world.network.messages,
        asleep=round(asleep_s / machine_s, 4),
        wake_ups=sum(desktop.power.happened["woken"] for desktop in world.desktops.values()),
        energy_kwh=round(power.kilowatt_hours(machine_s, asleep_s, worked_s), 2),
    )


def _let_desktops_sleep(world: World, *, may_keep_awake: bool) -> None:
    for number, desktop in enumerate(world.desktops.values(), 1):
        if not desktop.info.dedicated:
            interfaces = (power.interface_of(number, subnet=0),)
            desktop.set_power_conditions(
                replace(desktop.power.conditions, may_keep_awake=may_keep_awake, interfaces=interfaces)
            )
            desktop.power.sleep_when_idle_for(power.OWN_IDLE_S)


def _plan_visit(world: World, desktop: Desktop, visits: owners.Visits) -> None:
    def come(seconds: float) -> None:
        desktop.visit(seconds)
        _plan_visit(world, desktop, visits)

    if visit := next(visits, None):
        world.clock.at(visit[0], lambda: come(visit[1]))


def _plan_job(world: World, lab: Workload, sites: list[SimulatedSite], rng: Random) -> None:
    def submit() -> None:
        work_s = rng.expovariate(1 / lab.job_s) if lab.jobs_vary else lab.job_s
        spec = job(work_s, can_be_saved=rng.random() >= lab.unsavable)
        (site,) = rng.choices(sites, [(number + 1) ** -lab.skew for number in range(len(sites))])
        world.submit(site, spec)
        _plan_job(world, lab, sites, rng)

    world.clock.after(rng.expovariate(lab.load * len(world.desktops) / lab.job_s), submit)
