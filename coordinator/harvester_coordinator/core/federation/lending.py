"""A site as a lender: which of its machines it can spare, for whom, and for how long."""

import math
from collections.abc import Iterator
from itertools import islice, takewhile

from msgspec.structs import replace

from harvester.model import Availability, Site
from harvester_coordinator.core import accounting
from harvester_coordinator.core.placement.filters import why_ineligible
from harvester_coordinator.core.state.records import Machine
from harvester_coordinator.core.state.remote_sites import MachineAd, SiteAd
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.core.state.transient import AgentSession, Demand, LoanGrant
from harvester_coordinator.policies import Load

LOAN_S = 30.0
_KEPT_S = 2.0
_BORROWERS_MAX = 32
_RESOURCES_MAX = 16
_OFFERED_MAX = 48
"""Offers are drawn from this many machines, so that two sites seldom get the same."""


class Lender:
    """Works out what the site can spare at one moment."""

    def __init__(self, state: SiteState, now: float) -> None:
        self._state = state
        self._now = now
        cpus = state.count_loans()

        load = state.demand.load
        everywhere = load + state.remote_sites.load + Load(waiting=state.demand.misfit_cpus)
        room = state.policies.transfer.room(load, everywhere)
        promised = sum(state.sessions[machine].unused_cpus for machine in self._just_lent())
        self.has_room = room > 0
        self._room = room - promised
        """The transfer policy lets this many more cpus' worth of work come in."""

        lendable_cpus = math.floor(state.policies.lend_share * cpus.own + 1e-9)
        self._allowance = lendable_cpus - cpus.lent - cpus.unused
        """The setting `lend` allows this many more cpus to be lent."""

    def lendable_machines(self) -> list[str]:
        """Returns machines that could be lent. In a large site they are only the latest to fall free."""
        state = self._state
        if self._room <= 0:
            return []
        candidates = state.loans.with_room if self._allowance > 0 else state.loans.grants
        lendable = (
            machine for machine in reversed(candidates) if not self._why_withheld(state.machines[machine])
        )
        return list(islice(lendable, _OFFERED_MAX))

    def machines_to_offer(self) -> list[str]:
        """Returns machines that could be lent. In a large site each call returns the next ones.

        A borrower may be waiting for any one of them, so each must have its turn.
        """
        latest = self.lendable_machines()
        if len(latest) < _OFFERED_MAX or self._allowance <= 0:
            return latest
        state = self._state
        turns = state.loans.offer_turns
        lendable = (machine for machine in turns if not self._why_withheld(state.machines[machine]))
        machines = list(islice(lendable, _OFFERED_MAX))
        for machine in machines:
            turns[machine] = turns.pop(machine)
        return machines

    def advertise(self, machine: Machine) -> MachineAd:
        session = self._state.sessions[machine.id]
        guests = len(session.tasks) + sum(1 for _, cpus in session.foreign_attempts if cpus > 0)
        busy_cpus = sum(self._state.jobs[job].spec.cpus for job, _ in session.tasks) + session.lent_cpus()
        ad = MachineAd(
            machine.info, *self._state.status_of(machine), guests, busy_cpus, self._why_withheld(machine)
        )
        if ad.state.is_away:
            ad = replace(ad, last_contact=machine.last_contact)
        if ad.withheld or session.report is None:
            return ad
        return replace(
            ad,
            free_cpus=self._spare_cpus(session),
            free_memory_bytes=session.report.free_memory_bytes,
            free_gpus=session.report.free_gpus,
            forecast=session.report.forecast,
        )

    def may_borrow(self, site: Site) -> bool:
        lend_to = self._state.policies.lend_to
        return lend_to is None or site.name in lend_to

    def grant(self, site: Site, machine_id: str, cpus: int) -> str:
        """Lends a machine, in place of any earlier loan of it. If it declines, it returns the reason."""
        state = self._state
        machine = state.machines.get(machine_id)
        if not self.may_borrow(site):
            return f"{state.site.name} does not lend to {site.name}"
        if machine is None or machine.lender:
            return f"it has left {state.site.name}"
        if reason := self._why_withheld(machine):
            return reason
        session = state.sessions[machine_id]
        cpus = min(cpus, self._spare_cpus(session))
        self._room -= cpus
        self._allowance += session.unused_cpus - cpus
        total_cpus = session.lent_cpus(site.id) + cpus
        state.set_grant(machine_id, LoanGrant(site, total_cpus, self._now + LOAN_S, self._now + _KEPT_S))
        state.notify_agent(machine_id)
        return ""

    def recall(self) -> None:
        """Ends the loans of machines that the site itself could use. Guests that have come may stay."""
        state = self._state
        grants = state.loans.grants
        for machine in list(takewhile(lambda each: self._now >= grants[each].until, grants)):
            state.set_grant(machine, None)
        expelled = state.remote_sites.peers.expelled
        if not (state.demand.runnable_here or state.scheduler.reservations.keeps_any_node or expelled):
            return
        for machine, grant in list(grants.items()):
            if grant.site.id in expelled or self._is_needed_here(state.machines[machine]):
                state.set_grant(machine, None)
                state.notify_agent(machine)

    def _just_lent(self) -> Iterator[str]:
        """Yields the machines that are still kept for their borrowers."""
        for machine, grant in reversed(self._state.loans.grants.items()):
            if self._now >= grant.until - LOAN_S + _KEPT_S:
                return
            if self._now < grant.kept_until:
                yield machine

    def _spare_cpus(self, session: AgentSession) -> int:
        assert session.report is not None
        state = self._state
        coming = (
            task for task in session.tasks.values() if task.live and not state.report_of(task, task.live)
        )
        free = session.report.free_cpus - sum(state.effective_spec(task).cpus for task in coming)
        return min(free, self._allowance + session.unused_cpus)

    def _is_needed_here(self, machine: Machine) -> bool:
        state = self._state
        if state.scheduler.reservations.why_not_lent(machine.id, machine.info.name, self._now):
            return True
        return not all(
            why_ineligible(state, state.effective_spec(task), task, machine.id, machine.info)
            for task in state.demand.runnable_here
        )

    def _why_withheld(self, machine: Machine) -> str:
        state = self._state
        session = state.sessions[machine.id]
        availability, reason = state.status_of(machine)
        if availability is not Availability.AVAILABLE or session.report is None:
            return f"{availability}: {reason}"[:200]
        if session.report.shortage or not session.report.free_cpus:
            return session.report.shortage or "it has no cpu free"
        if kept := state.scheduler.reservations.why_not_lent(machine.id, machine.info.name, self._now):
            return kept
        if self._allowance + session.unused_cpus <= 0:
            return f"{state.site.name} lends no more than {state.policies.lend_share:.0%} of its cpus"
        if session.grant and self._now < session.grant.kept_until:
            return f"it has just been lent to {session.grant.site.name}"
        if self._room <= 0 or self._spare_cpus(session) <= 0 or self._is_needed_here(machine):
            return f"{state.site.name} needs it for its own jobs"
        return ""


def advertise_site(state: SiteState, demand: Demand) -> SiteAd:
    cpus = state.count_loans()
    return SiteAd(
        load=demand.load + Load(waiting=demand.misfit_cpus),
        wanted_cpus=sum(state.effective_spec(task).cpus for task in demand.to_offload),
        lent_cpus=cpus.lent,
        borrowed_cpus=cpus.borrowed,
        machines=len(state.machine_index.own),
        lends_to=_permitted_borrowers(state),
        shares=accounting.usage_to_advertise(state),
        resources=dict(state.scheduler.consumables.in_use.most_common(_RESOURCES_MAX)),
    )


def _permitted_borrowers(state: SiteState) -> tuple[str, ...] | None:
    if not state.policies.lend_share:
        return ()
    if (names := state.policies.lend_to) is None:
        return None
    sites = sorted(key for key, site in state.remote_sites.peers.sites.items() if site.name in names)
    return tuple(sites) if len(sites) <= _BORROWERS_MAX else None
