"""Tracks the other coordinators, and whether each seems to be alive.

A coordinator's *pulse* is the fact that says where it is. Its version is twice its incarnation, and one more
if somebody suspects it; so a suspicion beats the pulse that it doubts, and the next incarnation beats both.
Death is never spread. Each coordinator concludes it from a suspicion that has stood too long, so that the
verdicts of one side of a partition do not fall on the other side when it heals.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import msgspec

from harvester.errors import HarvesterError
from harvester.model import Health, Site
from harvester.protocol.address import Addresses
from harvester_coordinator.gossip.packets import Fact
from harvester_coordinator.rng import Rng, sample

PULSE = ""
_SUSPICION_ROUNDS_PER_DOUBLING = 3


def first_pulse(site: Site) -> Fact:
    return Fact(site.id, PULSE, 0, msgspec.msgpack.encode(site))


@lru_cache(maxsize=4096)
def site_in(body: bytes) -> Site | None:
    try:
        Addresses.parse((site := msgspec.msgpack.decode(body, type=Site)).address)
    except (ValueError, RecursionError, HarvesterError):
        return None
    return site


class Peers:
    def __init__(self, round_s: float, rng: Rng) -> None:
        self.sites: dict[str, Site] = {}
        self.heard_at: dict[str, float] = {}
        self.suspected_at: dict[str, float] = {}
        self.expelled: set[str] = set()
        self._round_s = round_s
        self._rng = rng
        self._turns: list[str] = []

    @property
    def doublings(self) -> int:
        """Returns about how many rounds news takes to reach everyone."""
        return math.ceil(math.log2(len(self.sites) + 2))

    def note(self, pulse: Fact, site: Site, now: float) -> None:
        if site.id in self.expelled:
            return
        if site.id not in self.sites:
            self._turns.insert(int(self._rng.random() * (len(self._turns) + 1)), site.id)
        self.sites[site.id] = site
        if pulse.version % 2:
            self.suspected_at[site.id] = now
        else:
            self.suspected_at.pop(site.id, None)

    def expel(self, site: str) -> None:
        self.expelled.add(site)
        self.sites.pop(site, None)
        self.suspected_at.pop(site, None)

    def health(self, site: str, now: float) -> Health:
        if site not in self.suspected_at:
            return Health.ALIVE
        patience_s = _SUSPICION_ROUNDS_PER_DOUBLING * self.doublings * self._round_s
        return Health.DEAD if now >= self.suspected_at[site] + patience_s else Health.SUSPECT

    def is_alive(self, site: str) -> bool:
        return site in self.sites and site not in self.suspected_at

    def alive(self) -> Iterator[str]:
        return (site for site in self.sites if site not in self.suspected_at)

    def next_to_probe(self) -> str | None:
        """Returns the next peer to ping.

        Each has a turn before any has two, so a failure is found in bounded time.
        """
        while self._turns:
            if self.is_alive(site := self._turns.pop()):
                return site
        self._turns = sample(self._rng, [*self.alive()], len(self.sites))
        return self._turns.pop() if self._turns else None

    def helpers(self, count: int, other_than: str) -> list[str]:
        drawn = sample(self._rng, list(self.sites), 4 * count)
        return [site for site in drawn if site != other_than and site not in self.suspected_at][:count]

    def one_in_doubt(self) -> list[str]:
        return sample(self._rng, list(self.suspected_at), 1) if self.suspected_at else []
