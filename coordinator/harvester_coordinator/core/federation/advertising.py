"""Publishes the ads in which a site describes itself and its machines to the others."""

from collections.abc import Hashable
from itertools import islice

import msgspec
from msgspec.structs import replace

from harvester.model import MachineInfo
from harvester_coordinator.core.federation.lending import Lender, advertise_site
from harvester_coordinator.core.state.remote_sites import MACHINE_TOPIC, SITE_TOPIC
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.gossip import packets
from harvester_coordinator.gossip.gossiper import Gossiper
from harvester_coordinator.gossip.packets import Fact

LISTED_IN_POOL_MAX = 10_000
"""Every coordinator holds every ad. So in a larger pool, each site lists only its share of this number."""
_LISTED_MIN = 16
_RENEWED_PER_ROUND = 64
"""An ad can change with no news of its machine, as when the queue fills. So all are renewed in turn."""


class Advertiser:
    def __init__(self, state: SiteState, gossiper: Gossiper) -> None:
        self._state = state
        self._gossiper = gossiper
        self._information = state.policies.information
        self._listed: dict[str, Fact | None] = {}
        """This holds the ads of the machines that the gossip carries, the least recently renewed first."""
        self._listed_for: tuple[int, int] | None = None
        self._essentials: object = None
        self._edition = 0
        self._published_at = 0.0

    def begin_round(self, now: float) -> None:
        """Publishes ads if they are due. A change of machines or counted resources always makes them due."""
        state = self._state
        essentials = state.machine_index.version, +state.scheduler.consumables.in_use
        is_due = (
            self._information.tells_changes or now >= self._published_at + self._information.tells_every_s
        )
        if is_due or essentials != self._essentials:
            rounds = max(1, round((now - self._published_at) / self._gossiper.round_s))
            self._published_at = now
            self._essentials = essentials
            self.publish_changes(Lender(state, now), as_rumour=True, rounds=rounds)

    def publish_changes(self, lender: Lender, *, as_rumour: bool, rounds: int = 1) -> list[Fact]:
        """Returns the ads of machines that have changed."""
        loans = self._state.loans
        due = [*self._review_list(), *loans.unadvertised, *islice(self._listed, rounds * _RENEWED_PER_ROUND)]
        loans.unadvertised = {}
        changed = []
        for machine in filter(self.is_listed, dict.fromkeys(due)):
            before = self._listed[machine]
            if (fact := self.describe(machine, lender, as_rumour=as_rumour)) is not before:
                changed.append(fact)
        if not self._information.tells_changes:
            self._edition += 1
        self.publish_site(as_rumour=as_rumour)
        return changed

    def publish_site(self, *, as_rumour: bool) -> Fact:
        ad = advertise_site(self._state, self._state.demand)
        ad = replace(ad, edition=self._edition, unlisted=max(0, ad.machines - len(self._listed)))
        body = msgspec.msgpack.encode(ad)
        if len(body) > packets.BODY_BYTES_MAX:
            body = msgspec.msgpack.encode(replace(ad, shares=(), resources={}))
        return self._gossiper.publish(SITE_TOPIC, body, as_rumour=as_rumour)

    def is_listed(self, machine: str) -> bool:
        return machine in self._listed

    def describe(self, machine: str, lender: Lender, *, as_rumour: bool) -> Fact:
        """Returns a fresh ad of a machine, and publishes it if the machine is listed."""
        ad = lender.advertise(self._state.machines[machine])
        body = msgspec.msgpack.encode(ad)
        if len(body) > packets.BODY_BYTES_MAX:
            body = msgspec.msgpack.encode(
                replace(ad, info=replace(ad.info, shares=()), reason=ad.reason[:100])
            )
        if not self.is_listed(machine):
            return Fact(self._state.home, MACHINE_TOPIC + machine, 0, body)
        fact = self._gossiper.publish(MACHINE_TOPIC + machine, body, as_rumour=as_rumour)
        del self._listed[machine]
        self._listed[machine] = fact
        return fact

    def _review_list(self) -> list[str]:
        """Withdraws the ads of machines that have left, and returns the machines that are newly listed.

        A machine stays listed when the pool grows, because the gossip would carry its withdrawal instead.
        """
        index = self._state.machine_index
        share = self._share_of_ads()
        if self._listed_for == (index.version, share):
            return []
        self._listed_for = index.version, share
        for machine in [each for each in self._listed if each not in index.own]:
            del self._listed[machine]
            self._gossiper.publish(MACHINE_TOPIC + machine, b"", as_rumour=True)
        unlisted = [each for each in index.own if each not in self._listed]
        if share < len(index.own):
            unlisted = self._choose(sorted(unlisted), share)  # After a restart it chooses the same again.
        self._listed |= dict.fromkeys(unlisted)
        return unlisted

    def _choose(self, unlisted: list[str], share: int) -> list[str]:
        """Lists the largest of each kind first, so that other sites know which jobs could run here."""
        own = self._state.machine_index.own
        # Of machines with equal memory the last one counts, so one that is listed already goes last.
        by_memory = sorted([*unlisted, *self._listed], key=lambda each: own[each].memory_bytes)
        largest = {_kind_of(own[each]): each for each in by_memory}
        examples = [each for each in largest.values() if each not in self._listed]
        first = examples[: max(0, 2 * share - len(self._listed))]
        return list(dict.fromkeys([*first, *unlisted]))[: max(len(first), share - len(self._listed))]

    def _share_of_ads(self) -> int:
        """A site that has not told of any machines yet is taken to be as large as this one."""
        own = len(self._state.machine_index.own)
        if own <= _LISTED_MIN:
            return own
        remote_sites = self._state.remote_sites
        ads = (remote_sites.site_ads.get(site) for site in remote_sites.peers.sites)
        in_pool = own + sum(ad.machines if ad and ad.machines else own for ad in ads)
        return min(own, max(_LISTED_MIN, own * LISTED_IN_POOL_MAX // in_pool))


def _kind_of(info: MachineInfo) -> Hashable:
    """Returns all that a job can ask of a machine, except its name and its exact memory."""
    size = info.cpus, info.gpus, info.memory_bytes >> 30
    software = info.platform, info.python, info.isolation, info.capabilities
    settings = info.network, info.dedicated, info.takes_gangs, info.shares, info.labels
    return size, software, settings
