"""One coordinator's core with many machines and many other sites, all of them scripted.

Each situation prepares the site, and returns a step that can be repeated.
"""

import itertools

import msgspec
from msgspec.structs import replace

from cores.factories import coordinator
from harvester.model import AttemptEnd, Availability, EndReason, MachineInfo, Site, State
from harvester.protocol.messages import AttemptReport, Report
from harvester_coordinator.core import actions, events
from harvester_coordinator.core.state.remote_sites import MACHINE_TOPIC, SITE_TOPIC, MachineAd, SiteAd
from harvester_coordinator.gossip import packets
from harvester_coordinator.gossip.peers import first_pulse
from harvester_coordinator.policies import Load
from harvester_simulator.guest import job

CPUS = 4
MEMORY_BYTES = 16 << 30
LISTED_EACH = 100


def info_of(name):
    return MachineInfo(name, CPUS, MEMORY_BYTES, "linux", "x86_64", "3.11")


class LargeSite:
    def __init__(self, machines, sites):
        self.core = coordinator()
        self.core.state.config = self.core.state.config._replace(lost_after_s=1e9)
        self.now = 0.0
        self.events = 0
        self.names = [f"desk{number}" for number in range(machines)]
        self.started = []
        self.said = []
        self._numbers = itertools.count(2, 2)
        others = [Site(number.to_bytes(4) * 8, f"site{number}", "there") for number in range(sites)]
        self.sites = [site.id for site in others]
        for site in others:
            ads = [self.machine_ad(site.id, number) for number in range(LISTED_EACH)]
            self.hear(site.id, packets.SyncFacts(), first_pulse(site), self.site_ad(site.id), *ads)
        for name in self.names:
            self.report(name)
        self.tick()

    def handle(self, event):
        self.events += 1
        for action in self.core.handle(event, self.now):
            if isinstance(action, actions.Send):
                self.started += [(action.machine, each.key) for each in action.orders.start]
            elif isinstance(action, actions.SendGossip):
                self.said.append((action.site.id, action.packet.said))

    def tick(self):
        """Lets a round of gossip pass, and answers its ping."""
        self.now += 1
        self.handle(events.Tick())
        for site, ping in self.take_said(packets.Ping):
            self.hear(site, packets.Ack(ping.number, self.core.gossiper.facts.checksum))

    def take_said(self, kind):
        taken = [(site, said) for site, said in self.said if isinstance(said, kind)]
        self.said = [(site, said) for site, said in self.said if not isinstance(said, kind)]
        return taken

    def hear(self, site, said, *facts):
        self.handle(events.GossipReceived(site, packets.Packet(said, list(facts))))

    def site_ad(self, site, wanted_cpus=0):
        ad = SiteAd(Load(LISTED_EACH * CPUS), wanted_cpus, machines=LISTED_EACH)
        return packets.Fact(site, SITE_TOPIC, next(self._numbers), msgspec.msgpack.encode(ad))

    def machine_ad(self, site, number):
        name = f"{site}-{number}"
        ad = MachineAd(info_of(name), Availability.AVAILABLE, "", 0, 0, "", CPUS, MEMORY_BYTES)
        return packets.Fact(site, MACHINE_TOPIC + name, next(self._numbers), msgspec.msgpack.encode(ad))

    def report(self, name, *attempts, free_cpus=CPUS):
        report = Report(
            "b007", 1, info_of(name), Availability.AVAILABLE, "", free_cpus, MEMORY_BYTES, attempts
        )
        self.handle(events.Reported(name, report))

    def submit(self, **options):
        key = f"{next(self._numbers):08x}"
        self.handle(events.Submitted("ada", "ada", key, replace(job(1, can_be_saved=True), **options), 0))
        return key

    def run_a_job(self, **options):
        key = self.submit(**options)
        self.core.views.package_sources()
        name, attempt = self.started.pop()
        self.report(name, AttemptReport(attempt, State.RUNNING, True), free_cpus=CPUS - 1)
        self.report(name, AttemptReport(attempt, State.RUNNING, True, ending=AttemptEnd(EndReason.EXIT, 0)))
        assert key in self.core.state.finished


def jobs_come_and_go(site):
    return site.run_a_job


def jobs_name_their_machines(site):
    names = reversed(site.names)
    return lambda: site.run_a_job(on=next(names))


def a_job_waits_that_fits_nowhere(site):
    site.submit(gpus=1)
    return site.run_a_job


def jobs_leave_a_full_site(site):
    for name in site.names:
        site.report(name, free_cpus=0)

    def step():
        key = site.submit()
        assert site.take_said(packets.Borrow)
        site.handle(events.Cancelled(key))

    return step


def other_sites_poll_and_borrow(site):
    def step():
        site.hear(site.sites[0], packets.Poll(), site.site_ad(site.sites[0], wanted_cpus=1))
        _, offer = site.take_said(packets.FreeMachines)[-1]
        site.hear(site.sites[0], packets.Borrow(((offer.machines[0], 1),)))
        assert offer.machines[0] in site.core.state.loans.grants

    return step


def time_passes_with_heartbeats_and_news(site):
    def step():
        site.tick()
        site.report(site.names[0])
        site.hear(
            site.sites[0], packets.Ping(1), site.site_ad(site.sites[0]), site.machine_ad(site.sites[0], 0)
        )

    return step


SITUATIONS = (
    jobs_come_and_go,
    jobs_name_their_machines,
    a_job_waits_that_fits_nowhere,
    jobs_leave_a_full_site,
    other_sites_poll_and_borrow,
    time_passes_with_heartbeats_and_news,
)
