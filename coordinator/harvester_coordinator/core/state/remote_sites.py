"""What a coordinator has heard of the other sites and their machines. All of it is a hint, and may be old."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from msgspec import Struct

from harvester.model import Amount, Availability, Health, LongText, MachineInfo, ShortText
from harvester.model.fields import Seconds
from harvester.model.forecast import UNKNOWN, Forecast
from harvester_coordinator.gossip.packets import Fact
from harvester_coordinator.gossip.peers import Peers
from harvester_coordinator.policies import Load

SITE_TOPIC = "summary"
MACHINE_TOPIC = "machine "
"""A machine's id follows this in the topic of its ad."""

RemoteMachineId = tuple[str, str]
"""This is a site's id and a machine's."""


class UserUsage(Struct, frozen=True, array_like=True):
    """What a user holds in one queue of a site, with their recent past weighed in."""

    user: ShortText
    queue: ShortText
    cpus: Amount
    memory_gib: Amount
    gpus: Amount


class SiteAd(Struct, frozen=True, array_like=True):
    """What a site tells the others about itself."""

    load: Load = Load()
    wanted_cpus: Amount = 0
    """The site would like to borrow this many."""
    lent_cpus: Amount = 0
    borrowed_cpus: Amount = 0
    edition: Amount = 0
    """A site that tells every change sends 0. Any other numbers its ads, so that their age shows."""
    lends_to: tuple[ShortText, ...] | None = None
    """None stands for every site, or for more than are worth listing."""
    shares: tuple[UserUsage, ...] = ()
    resources: dict[ShortText, Amount] = {}
    """This many of each counted resource are in use at the site."""


class MachineAd(Struct, frozen=True, array_like=True):
    """What a site tells the others about one of its machines."""

    info: MachineInfo
    state: Availability
    reason: LongText
    guests: Amount
    busy_cpus: Amount
    withheld: LongText
    """This says why the site would not lend it now. If it is empty, the rest is the site's offer."""
    free_cpus: Amount = 0
    free_memory_bytes: Amount = 0
    free_gpus: Amount = 0
    forecast: Forecast = UNKNOWN
    last_contact: Seconds | None = None
    """This is given only for a lost machine, since it would make news of every heartbeat."""


@dataclass
class RemoteMachine:
    ad: MachineAd
    heard_at: float
    asked_at: float | None = None
    """This site last asked to borrow the machine at this time, going by this ad."""
    declined: str = ""


class RemoteSites:
    """Keeps what other sites have last advertised, by gossip, about their load and their machines."""

    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self.site_ads: dict[str, SiteAd] = {}
        self.machines: dict[RemoteMachineId, RemoteMachine] = {}
        self.lendable: dict[RemoteMachineId, RemoteMachine] = {}
        self.load = Load()
        """This is the sum over the other sites that answer."""
        self._advertised_at: dict[str, float] = {}

    def learn(self, fact: Fact, now: float) -> None:
        site = fact.author
        if site in self.peers.expelled or not site:
            return
        if fact.topic == SITE_TOPIC:
            old = self.site_ads.get(site)
            new = _site_ad_in(fact)
            self.site_ads[site] = new
            if not (old and old.edition == new.edition > 0):
                self._advertised_at[site] = now
        elif fact.topic.startswith(MACHINE_TOPIC):
            machine = site, fact.topic.removeprefix(MACHINE_TOPIC)
            self._drop(machine)
            if ad := _machine_ad_in(fact):
                self.machines[machine] = RemoteMachine(ad, now)
                if not ad.withheld:
                    self.lendable[machine] = self.machines[machine]

    def add_up_load(self) -> None:
        self.load = sum((ad.load for site, ad in self.site_ads.items() if self.peers.is_alive(site)), Load())

    def forget(self, site: str) -> None:
        self.site_ads.pop(site, None)
        for machine in [machine for machine in self.machines if machine[0] == site]:
            self._drop(machine)

    def listed(self) -> Iterator[tuple[RemoteMachineId, RemoteMachine]]:
        """Yields the machines of the sites whose address is known."""
        return ((key, remote) for key, remote in self.machines.items() if key[0] in self.peers.sites)

    def why_silent(self, site: str, now: float) -> str:
        is_dead = self.peers.health(site, now) is Health.DEAD
        return f"its coordinator, {self.peers.sites[site].name}, does not answer" if is_dead else ""

    def age_s(self, site: str, now: float) -> float | None:
        """Returns the age of what is known of a site. One that announces every change is always current."""
        if site not in self.site_ads:
            return None
        if self.site_ads[site].edition:
            return round(now - self._advertised_at[site], 1)
        return round(now - max(self._advertised_at[site], self.peers.heard_at.get(site, 0)), 1)

    def _drop(self, machine: RemoteMachineId) -> None:
        self.machines.pop(machine, None)
        self.lendable.pop(machine, None)


def _site_ad_in(fact: Fact) -> SiteAd:
    try:
        return msgspec.msgpack.decode(fact.body, type=SiteAd)
    except (ValueError, RecursionError):
        return SiteAd()


def _machine_ad_in(fact: Fact) -> MachineAd | None:
    try:
        return msgspec.msgpack.decode(fact.body, type=MachineAd)
    except (ValueError, RecursionError):
        return None
