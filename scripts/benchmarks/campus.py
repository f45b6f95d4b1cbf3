"""A very large pool in the simulator, with the real cores of every agent and coordinator.

Every site gets jobs, and a few get more than they can run. Meanwhile owners return, and one coordinator
crashes. The simulator checks the pool's promises at every step, and at the end that nothing is left over.
"""

import gc
import resource
import time
from collections import Counter
from functools import partial
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from cores.factories import chosen
from harvester_coordinator.core.events import Event
from harvester_coordinator.core.state.invariants import find_inconsistencies
from harvester_coordinator.scheduling.config import SchedulingConfig
from harvester_simulator.fault_injection import RULES
from harvester_simulator.guest import job
from harvester_simulator.site import SimulatedSite
from harvester_simulator.world import World

SITES = 100
MACHINES_EACH = 1000
_OVERLOADED_SITES = 2
_USUAL_LOAD = 0.05
_OVERLOAD = 1.5
_RETURNING_OWNERS = 0.02
_JOB_S = 60.0
_ARRIVALS_S = 20.0
_MEETING_S = 30.0
_SETTLING_S = 20.0
_RUN_S = 150.0
_RARELY_S = 3600.0
"""Heartbeats and samples of load are rare, since an idle agent's would take most of the run."""


class Outcome(NamedTuple):
    took_s: float
    memory_gb: float
    jobs: int
    borrowed: int
    """This many jobs ran at another site than their home."""
    median_wait_s: float
    max_wait_s: float
    busiest_percent: float


def run(sites: int = SITES, machines_each: int = MACHINES_EACH) -> Outcome:
    gc.disable()  # Each collection would walk through gigabytes of live objects.
    try:
        return _run(sites, machines_each)
    finally:
        gc.enable()


def _run(sites: int, machines_each: int) -> Outcome:
    began = time.perf_counter()
    world = _open_pool(sites, machines_each)
    cpu_s = Counter[str]()
    for site in world.sites.values():
        _count_cpu(site, cpu_s)
    _plan_work_and_trouble(world, machines_each)
    world.clock.run(_RUN_S)
    states = [site.core.state for site in world.sites.values()]
    world.checker.all_is_settled(states, world.desktops.values())
    assert not [problem for state in states for problem in find_inconsistencies(state)]
    assert world.counters.evictions, "no owner came back to a guest"
    borrowed = sum(
        any(state.machines[attempt.machine].lender for attempt in tasks[0].attempts if attempt.started)
        for state in states
        for tasks in state.tasks.values()
    )
    waits_s = [took_s - work_s for work_s, took_s in world.counters.done]
    return Outcome(
        took_s=time.perf_counter() - began,
        memory_gb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
        jobs=len(waits_s),
        borrowed=borrowed,
        median_wait_s=median(waits_s),
        max_wait_s=max(waits_s),
        busiest_percent=100 * max(cpu_s.values()) / _RUN_S,
    )


def _open_pool(site_count: int, machines_each: int) -> World:
    """Lets the sites meet, and then has all agents connect at once."""
    world = World(0)
    settings = replace(chosen(), lost_after=20 * _RARELY_S, checkpoint_every=0)
    sites = [world.add_site(settings, SchedulingConfig()) for _ in range(site_count)]
    world.open()
    world.clock.run(_MEETING_S)
    rules = replace(RULES, sample_every_s=_RARELY_S)
    for site in sites:
        for _ in range(machines_each):
            world.add_desktop(site, 1, rules, dedicated=False)
    world.clock.run(_SETTLING_S)
    assert all(len(site.core.state.machines) == machines_each for site in sites)
    return world


def _count_cpu(site: SimulatedSite, cpu_s: Counter[str]) -> None:
    handle = site.handle

    def handle_and_count(event: Event) -> None:
        began = time.process_time()
        handle(event)
        cpu_s[site.name] += time.process_time() - began

    site.handle = handle_and_count


def _plan_work_and_trouble(world: World, machines_each: int) -> None:
    rng = world.rng
    sites = list(world.sites.values())
    spec = job(_JOB_S, can_be_saved=True)
    for number, site in enumerate(sites):
        load = _OVERLOAD if number < _OVERLOADED_SITES else _USUAL_LOAD
        for _ in range(round(load * machines_each)):
            world.clock.after(rng.uniform(0, _ARRIVALS_S), partial(world.submit, site, spec))
    desktops = list(world.desktops.values())
    for desktop in rng.sample(desktops, round(_RETURNING_OWNERS * len(desktops))):
        world.clock.after(rng.uniform(_ARRIVALS_S, _JOB_S), partial(desktop.visit, _RUN_S))
    world.clock.after(_JOB_S / 2, sites[-1].crash)
    world.clock.after(_JOB_S / 2 + 10, partial(_restart, world, sites[-1]))


def _restart(world: World, site: SimulatedSite) -> None:
    site.start()
    for desktop in world.desktops.values():
        desktop.notice_hang_up(site.site.id)
