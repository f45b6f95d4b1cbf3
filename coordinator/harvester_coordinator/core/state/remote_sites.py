"""What a coordinator has heard of the other sites and their machines. All of it is a hint, and may be old."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

import msgspec
from msgspec import Struct

from harvester.model import Amount, Availability, Health, LongText, MachineInfo, ShortText
from harvester.model.fields import Seconds
from harvester.model.forecast import UNKNOWN, Forecast
from harvester_coordinator.gossip.packets import Fact
from harvester_coordinator.gossip.peers import PULSE, Peers
from harvester_coordinator.policies import Load
from harvester_coordinator.scheduling.fair_share import NOTHING, plus
from harvester_coordinator.scheduling.model import Amounts

SITE_TOPIC = "summary"
MACHINE_TOPIC = "machine "
"""A machine's id follows this in the topic of its ad."""

_OFFER_LASTS_S = 10.0
_GIB = 1 << 30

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
    machines: Amount = 0
    unlisted: Amount = 0
    """The gossip has no ads of this many of its machines. They are offered to a site that polls."""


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
        """These machines are advertised as free, or have been offered lately although they are not listed."""
        self.by_name: dict[str, dict[RemoteMachineId, None]] = {}
        self.in_need: dict[str, None] = {}
        """These sites would like to borrow."""
        self.version = 0
        """This grows whenever a machine's description changes, or whether its site would ever lend it."""
        self.load = Load()
        self.usage: dict[tuple[str, str], Amounts] = {}
        """This and `load` are sums over the sites that answer. It has what each user holds in each queue."""
        self.resources = Counter[str]()
        """The other sites use this many of each counted resource, even those that have gone silent."""
        self._counted: dict[str, tuple[SiteAd, bool]] = {}
        """The sums include these ads, each with whether its site was alive."""
        self._advertised_at: dict[str, float] = {}
        self._offered_at: dict[RemoteMachineId, float] = {}

    def learn(self, fact: Fact, now: float) -> None:
        site = fact.author
        if site in self.peers.expelled or not site:
            return
        if fact.topic == PULSE:
            self.version += 1
            self._add_up(site)
        elif fact.topic == SITE_TOPIC:
            old = self.site_ads.get(site)
            new = _site_ad_in(fact)
            self.site_ads[site] = new
            if not (old and old.edition == new.edition > 0):
                self._advertised_at[site] = now
            if (old or SiteAd()).lends_to != new.lends_to:
                self.version += 1
            self._add_up(site)
        elif fact.topic.startswith(MACHINE_TOPIC):
            self._describe((site, fact.topic.removeprefix(MACHINE_TOPIC)), _machine_ad_in(fact), now)

    def note_offer(self, site: str, fact: Fact, now: float) -> None:
        """Keeps the ad of a machine that is not listed, for as long as it may be of use."""
        machine = site, fact.topic.removeprefix(MACHINE_TOPIC)
        if machine not in self.machines and (ad := _machine_ad_in(fact)):
            self.lendable[machine] = RemoteMachine(ad, now)
            self._offered_at.pop(machine, None)
            self._offered_at[machine] = now

    def drop_old_offers(self, now: float) -> None:
        for machine in list(
            takewhile(lambda each: now > self._offered_at[each] + _OFFER_LASTS_S, self._offered_at)
        ):
            del self._offered_at[machine]
            self.lendable.pop(machine, None)

    def next_lendable(self, count: int) -> list[RemoteMachineId]:
        """Returns that many lendable machines. If there are more, each call returns the next ones."""
        machines = list(islice(self.lendable, count))
        if len(machines) < len(self.lendable):
            for machine in machines:
                self.lendable[machine] = self.lendable.pop(machine)
        return machines

    def forget(self, site: str) -> None:
        self.site_ads.pop(site, None)
        self._add_up(site)
        for machine in [machine for machine in self.machines if machine[0] == site]:
            self._describe(machine, None, 0.0)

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

    def _describe(self, machine: RemoteMachineId, ad: MachineAd | None, now: float) -> None:
        old = self.machines.pop(machine, None)
        self.lendable.pop(machine, None)
        self._offered_at.pop(machine, None)
        if ad:
            self.machines[machine] = RemoteMachine(ad, now)
            if not ad.withheld:
                self.lendable[machine] = self.machines[machine]
        if (old and old.ad.info) == (ad and ad.info):
            return
        self.version += 1
        if old:
            del self.by_name[old.ad.info.name][machine]
        if ad:
            self.by_name.setdefault(ad.info.name, {})[machine] = None

    def _add_up(self, site: str) -> None:
        """Replaces one site's part of the sums."""
        if site in self._counted:
            self._add(*self._counted.pop(site), sign=-1)
        if ad := self.site_ads.get(site):
            self._counted[site] = ad, self.peers.is_alive(site)
            self._add(*self._counted[site], sign=1)
        if ad and ad.wanted_cpus:
            self.in_need[site] = None
        else:
            self.in_need.pop(site, None)

    def _add(self, ad: SiteAd, is_alive: bool, *, sign: int) -> None:
        for resource, count in ad.resources.items():
            self.resources[resource] += sign * count
            if not self.resources[resource]:
                del self.resources[resource]
        if not is_alive:
            return
        self.load += Load(sign * ad.load.cpus, sign * ad.load.busy, sign * ad.load.waiting)
        for each in ad.shares:
            account = each.user, each.queue
            amounts = each.cpus, each.memory_gib * _GIB, each.gpus
            self.usage[account] = plus(self.usage.get(account, NOTHING), amounts, sign)
            if self.usage[account] == NOTHING:
                del self.usage[account]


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
