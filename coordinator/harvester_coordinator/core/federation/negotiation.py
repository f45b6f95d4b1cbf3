"""A site's talk with the others about machines: its offers, and its answers to their requests."""

import math
from collections.abc import Iterable

from harvester_coordinator.core.federation.advertising import Advertiser
from harvester_coordinator.core.federation.borrowing import PROBED_SITES, Borrower
from harvester_coordinator.core.federation.lending import Lender
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.gossip import packets
from harvester_coordinator.gossip.gossiper import Gossiper
from harvester_coordinator.gossip.packets import Fact
from harvester_coordinator.rng import sample


class LoanNegotiator:
    def __init__(self, state: SiteState, gossiper: Gossiper) -> None:
        self.advertiser = Advertiser(state, gossiper)
        self.borrower = Borrower(state, self._send)
        self._state = state
        self._gossiper = gossiper
        self._information = state.policies.information
        self._offered_at = -math.inf
        self._lendable: set[str] = set()
        self._sites_in_need: set[str] = set()

    def receive(self, site: str, message: packets.Sharing, now: float) -> None:
        if site not in self._gossiper.peers.sites:
            return
        match message:
            case packets.FreeMachines():
                self.borrower.note_free_machines(site, message, now)
            case packets.Declined():
                self.borrower.note_declined(site, message)
            case packets.Poll():
                lender = Lender(self._state, now)
                changed = self.advertiser.publish_changes(lender, as_rumour=self._information.tells_changes)
                self._send_free_machines(site, lender, changed[: packets.MACHINES_MAX])
            case packets.Borrow(machines):
                lender = Lender(self._state, now)
                borrower = self._gossiper.peers.sites[site]
                reasons = ((machine, lender.grant(borrower, machine, cpus)) for machine, cpus in machines)
                if declined := tuple((machine, reason) for machine, reason in reasons if reason):
                    self._send(site, packets.Declined(declined))

    def review(self, now: float) -> None:
        """Recalls loans, asks for machines and offers its own, after any change of load."""
        lender = Lender(self._state, now)
        lender.recall()
        receives = self._state.policies.receives
        load = self._state.demand.load
        is_idle_without_lending = load.demand < load.cpus and not lender.has_room
        self.borrower.seek_machines(now, needs_pool_load=receives and is_idle_without_lending)
        if receives:
            self._offer(lender, now)

    def _offer(self, lender: Lender, now: float) -> None:
        """Offers machines when one falls free or a site falls short, and then again from time to time."""
        tuning = self._state.policies.tuning
        peers = self._gossiper.peers
        asking = peers.sites if self._information.trusts_only_answers else self._state.remote_sites.in_need
        lendable = set(lender.lendable_machines()) if asking else set()
        sites = [
            site
            for site in (asking if lendable else ())
            if peers.is_alive(site) and lender.may_borrow(peers.sites[site])
        ]
        is_due_to_all = lendable - self._lendable or now >= self._offered_at + tuning.inform_every_s
        recipients = sites if is_due_to_all else [site for site in sites if site not in self._sites_in_need]
        self._lendable = lendable
        self._sites_in_need = set(sites)
        for site in sample(tuning.dice, recipients, PROBED_SITES):
            self._offered_at = now
            self._send_free_machines(site, lender, ())

    def _send_free_machines(self, site: str, lender: Lender, other_ads: Iterable[Fact]) -> None:
        advertiser = self.advertiser
        machines = lender.machines_to_offer() if lender.may_borrow(self._gossiper.peers.sites[site]) else []
        machines = sample(self._state.policies.tuning.dice, machines, packets.MACHINES_MAX)
        listed: list[Fact] = []
        unlisted: list[Fact] = []
        for machine in machines:
            ad = advertiser.describe(machine, lender, as_rumour=self._information.tells_changes)
            (listed if advertiser.is_listed(machine) else unlisted).append(ad)
        self._send(site, packets.FreeMachines(tuple(machines), tuple(unlisted)), [*listed, *other_ads])

    def _send(self, site: str, message: packets.Sharing, facts: Iterable[Fact] = ()) -> None:
        own_ad = self.advertiser.publish_site(as_rumour=self._information.tells_changes)
        self._gossiper.send(site, message, [own_ad, *facts])
