"""Describes the whole pool's machines and sites, as this coordinator knows them."""

from collections import Counter

from msgspec.structs import replace

from harvester.model import Availability, Health, PackageSources, Site, State
from harvester.model.views import MachineView, PoolSample, QueueView, ReservationView, SiteView
from harvester_coordinator.core.federation.lending import Lender, advertise_site
from harvester_coordinator.core.placement.known_machines import known_machines
from harvester_coordinator.core.state.records import Machine
from harvester_coordinator.core.state.remote_sites import MachineAd, SiteAd
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import Demand
from harvester_coordinator.scheduling.config import DEFAULT_QUEUE


def queue_views(state: SiteState) -> list[QueueView]:
    config = state.scheduler.config
    queues = {name: config.queue(name) for name in (DEFAULT_QUEUE, *config.queues)}
    return [QueueView(name, queue.max_time, queue.machines) for name, queue in queues.items()]


def machine_views(state: SiteState) -> list[MachineView]:
    remote_sites = state.remote_sites
    now = state.now
    lender = Lender(state, now)
    views = []
    for machine in state.own_machines():
        view = _machine_view(lender.advertise(machine), state.site, now - state.sessions[machine.id].heard_at)
        contact = state.last_contact(machine)
        views.append(replace(view, votes=machine.votes, outvoted=machine.outvoted, last_contact=contact))
    for (site, _), remote in remote_sites.listed():
        age_s = min(now - remote.heard_at, remote_sites.age_s(site, now) or 0)
        view = _machine_view(remote.ad, remote_sites.peers.sites[site], age_s)
        if not view.state.is_away:
            view = replace(view, last_contact=state.wall_time - age_s)
        if silence := remote_sites.why_silent(site, now):
            view = replace(view, state=Availability.LOST, reason=silence)
        views.append(view)
    return sorted(views, key=lambda view: (view.name, view.site))


def use_of_site(state: SiteState, jobs: dict[State, int]) -> PoolSample:
    """Sums up the site's own machines as they are now, given how many jobs are in each state."""
    machines = Counter[Availability]()
    cpus = 0
    busy_cpus = 0
    for machine in state.own_machines():
        availability = state.status_of(machine).availability
        machines[availability] += 1
        session = state.sessions[machine.id]
        if availability is Availability.AVAILABLE and session.report:
            cpus += machine.info.cpus
            busy_cpus += sum(state.jobs[job].spec.cpus for job, _ in session.tasks)
            busy_cpus += sum(lent for _, lent in session.report.foreign_attempts)
    running_jobs = jobs.get(State.RUNNING, 0)
    return PoolSample(state.wall_time, {**machines}, cpus, busy_cpus, running_jobs, jobs.get(State.QUEUED, 0))


def package_sources(state: SiteState) -> tuple[PackageSources, ...]:
    """Returns what the machines say of their sources. Silent ones count only if there are no others."""
    cache = state.machine_index.pool
    if cache.sources is None:
        cache.sources = {}
        for machine, info in known_machines(state).items():
            cache.sources.setdefault(info.sources, []).append(machine)

    def is_silent(machine: str) -> bool:
        return machine in state.machine_index.own and state.sessions[machine].expired

    heard = tuple(sources for sources, machines in cache.sources.items() if not all(map(is_silent, machines)))
    return heard or tuple(cache.sources)


def site_views(state: SiteState, demand: Demand) -> list[SiteView]:
    remote_sites = state.remote_sites
    now = state.now
    own = advertise_site(state, demand)
    views = [_site_view(state.site, Health.ALIVE, own, 0.0)]
    for name, site in remote_sites.peers.sites.items():
        ad = remote_sites.site_ads.get(name, SiteAd())
        views.append(
            _site_view(site, remote_sites.peers.health(name, now), ad, remote_sites.age_s(name, now))
        )
    return sorted(views, key=lambda view: view.name)


def drain_status(state: SiteState, machine: Machine) -> str:
    """Says whether a machine is drained and, if it is not, what else keeps guests away from it."""
    name = machine.info.name
    if machine.draining:
        return f"{name} is draining; `harvester drain {name} --undo` ends that"
    match state.status_of(machine):
        case Availability.AVAILABLE, _:
            return f"{name} is not drained now, and takes guests"
        case Availability.DRAINING, _:  # Its last report still shows the drain.
            return f"{name} is not drained now"
        case availability, reason:
            return f"{name} is not drained now, but it still takes no guests ({availability}: {reason})"


def reservation_views(state: SiteState) -> list[ReservationView]:
    views = []
    for each in sorted(state.reservations.values(), key=lambda each: each.start):
        names = sorted(state.machines[key].info.name for key in each.machines if key in state.machines)
        views.append(ReservationView(each.id, each.holder, names, each.start, each.end))
    return views


def _machine_view(ad: MachineAd, site: Site, age_s: float) -> MachineView:
    info = ad.info
    return MachineView(
        name=info.name,
        state=ad.state,
        reason=_reason(ad),
        guests=ad.guests,
        cpus=info.cpus,
        memory_bytes=info.memory_bytes,
        os=info.os,
        arch=info.arch,
        python=info.python,
        dedicated=info.dedicated,
        isolation=info.isolation,
        network=info.network,
        gpus=info.gpus,
        shares=info.shares,
        version=info.version,
        site=site.name,
        age_s=round(age_s, 1),
        busy_cpus=ad.busy_cpus,
        labels=info.labels,
        failing_checks=info.failing_checks,
        last_contact=ad.last_contact,
    )


def _reason(ad: MachineAd) -> str:
    """An agent calls its machine idle when the owner is away, which would mislead once it has guests."""
    if ad.state is not Availability.AVAILABLE or not ad.busy_cpus:
        return ad.reason
    if ad.busy_cpus >= ad.info.cpus:
        return "full: guests have every cpu"
    return f"guests have {ad.busy_cpus} of {ad.info.cpus} cpus"


def _site_view(site: Site, health: Health, ad: SiteAd, age_s: float | None) -> SiteView:
    return SiteView(
        name=site.name,
        state=health,
        address=site.address,
        cpus=ad.load.cpus,
        busy_cpus=ad.load.busy,
        waiting_cpus=ad.load.waiting,
        lent_cpus=ad.lent_cpus,
        borrowed_cpus=ad.borrowed_cpus,
        age_s=age_s,
        key=site.key.hex(),
    )
