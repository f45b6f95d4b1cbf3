"""The coordinator's core: one event goes in, and its actions come out."""

from collections.abc import Iterable

from harvester.errors import ErrorCode, RequestError
from harvester.model import Site, home_id
from harvester_coordinator.core import accounting, events
from harvester_coordinator.core.actions import Action, Record, SendGossip, StoreMember, StorePastJob
from harvester_coordinator.core.config import CoreConfig
from harvester_coordinator.core.dispatch import EventDispatcher
from harvester_coordinator.core.events import Event
from harvester_coordinator.core.federation.negotiation import LoanNegotiator
from harvester_coordinator.core.state.remote_sites import RemoteSites
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.views.job_index import JobIndex
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.gossip import packets
from harvester_coordinator.gossip.gossiper import Gossiper
from harvester_coordinator.policies.policy_set import PolicySet


class Coordinator:
    """Makes all of a coordinator's decisions. The shell changes it by `handle`, and reads it by `views`."""

    def __init__(
        self,
        site: Site,
        records: Iterable[Record],
        now: float,
        config: CoreConfig,
        policies: PolicySet,
        gossiper: Gossiper,
    ) -> None:
        self.gossiper = gossiper
        self.state = SiteState(site, records, now, config, policies, RemoteSites(gossiper.peers))
        self._dispatcher = EventDispatcher(self.state)
        self._negotiator = LoanNegotiator(self.state, gossiper)
        self._silent_sites: set[str] = set()
        self._index = JobIndex(self.state)
        self.views = SiteViews(self.state, self._dispatcher.planner, self._index)

    def set_time(self, now: float) -> None:
        """Sets the time as of which `views` answers, until the next event."""
        self.state.now = now

    def handle(self, event: Event, now: float) -> list[Action]:
        """Raises `RequestError`, having changed no record, for a request that cannot be met."""
        self.state.now = now
        self.state.obstacles.clear()
        self._apply(event)
        new_members = self._learn_from_gossip()
        may_change_loans = self.state.pending.needs_placing or isinstance(event, events.Tick)
        self._dispatcher.place()
        if isinstance(event, events.GossipReceived) and isinstance(event.packet.said, packets.Sharing):
            self._negotiator.receive(event.site, event.packet.said, now)
            may_change_loans = True
        if may_change_loans and (self.gossiper.peers.sites or self.gossiper.peers.expelled):
            self._negotiator.review(now)
        if isinstance(event, events.Tick):
            self._gossip_if_due(now)
            self._note_silent_sites(now)
        gossip = [SendGossip(site, packet) for site, packet in self.gossiper.take_outgoing()]
        for job in self.state.pending.take_ended_jobs():
            self.state.pending.add_action(StorePastJob(job, self.views.past_job(job)))
        actions = self._dispatcher.take_actions()
        self._index.note_changes(actions)
        return [*actions, *new_members, *gossip]

    def _apply(self, event: Event) -> None:
        match event:
            case events.GossipReceived(site, packet):
                self.gossiper.receive(site, packet, self.state.now)
            case events.MemberAdded(fact, is_new):
                self.gossiper.pass_on(fact, as_rumour=is_new)
            case events.Revoked(member, is_a_site=True):
                self._dispatcher.apply(event)
                self._expel(home_id(bytes.fromhex(member)))
            case events.ConfigReloaded():
                self._dispatcher.apply(event)
                accounting.count_other_sites(self.state)
            case events.MoveAsked():
                self._move(event)
            case _:
                self._dispatcher.apply(event)

    def _expel(self, site: str) -> None:
        self.gossiper.peers.expel(site)
        self.state.remote_sites.forget(site)
        self.state.machine_index.forget_pool()
        self.state.machine_changes += 1
        accounting.count_other_sites(self.state)
        for machine in self.state.own_machines():
            self.state.notify_agent(machine.id)
        self.state.request_placement()

    def _move(self, event: events.MoveAsked) -> None:
        """Plans a move. If the site has no room for it, a machine is borrowed and the user asks again."""
        try:
            self._dispatcher.apply(event)
        except RequestError as error:
            task = self.state.tasks[event.job][0] if error.cause is ErrorCode.NO_ROOM else None
            if task and self._negotiator.borrower.ask_for_a_move(task, event.to, self.state.now):
                raise RequestError("waiting for another site to lend a machine", ErrorCode.BUSY) from None
            raise

    def _learn_from_gossip(self) -> list[StoreMember]:
        if not (facts := self.gossiper.take_learned()):
            return []
        remote_sites = self.state.remote_sites
        version = remote_sites.version
        for fact in facts:
            remote_sites.learn(fact, self.state.now)
        if remote_sites.version != version:
            self.state.machine_index.forget_pool()
        self.state.machine_changes += 1
        accounting.count_other_sites(self.state)
        self.state.request_placement()
        return [StoreMember(fact) for fact in facts if fact.author == packets.NO_AUTHOR]

    def _note_silent_sites(self, now: float) -> None:
        """The machines of a site that has gone silent are listed as lost, although no event says so."""
        suspected = self.gossiper.peers.suspected_at
        silent = {site for site in suspected if self.state.remote_sites.why_silent(site, now)}
        if silent != self._silent_sites:
            self._silent_sites = silent
            self.state.machine_changes += 1

    def _gossip_if_due(self, now: float) -> None:
        if now >= self.gossiper.due_at:
            if self.gossiper.peers.sites:
                self._negotiator.advertiser.begin_round(now)
            self.gossiper.tick(now)
