"""Decides which machines a site asks other sites for. It sends a job only once a machine has called."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from harvester_coordinator.core.placement import able_machines, scoring
from harvester_coordinator.core.placement.filters import FreeCapacity
from harvester_coordinator.core.placement.known_machines import why_never_borrowed
from harvester_coordinator.core.state.poll import Poll
from harvester_coordinator.core.state.records import Machine, Task, TaskId
from harvester_coordinator.core.state.remote_sites import RemoteMachine, RemoteMachineId
from harvester_coordinator.core.state.site_state import SiteState
from harvester_coordinator.gossip import packets
from harvester_coordinator.rng import sample

PROBED_SITES = 3
"""This many are tried when nothing is known. More gains little (Eager, Lazowska and Zahorjan, 1986)."""
_POLLED_SITES_MAX = 32
_ANSWER_LASTS_S = 2.0
_ADS_READ_MAX = 256
"""One event reads at most this many ads. The next event goes on from there."""
_UNLISTED_EVERY_S = 1.0
_CALL_AWAITED_S = 3.0
"""A machine that was asked for has this long to call, before another is asked for."""


class _LoanRequest(NamedTuple):
    machine: RemoteMachineId
    at: float


def capacity_of_remote(state: SiteState, machine: str, remote: RemoteMachine) -> FreeCapacity:
    """Describes another site's machine by its ad, and by what this site remembers from earlier loans."""
    ad = remote.ad
    known = state.machines.get(machine)
    report = state.sessions[machine].report if known else None
    return FreeCapacity(
        id=machine,
        cpus=ad.free_cpus,
        memory_bytes=ad.free_memory_bytes,
        gpus=ad.free_gpus,
        machine=Machine(machine, ad.info, environments=known.environments if known else []),
        shortage=ad.withheld,
        forecast=ad.forecast,
        offered_at=remote.heard_at,
        data_hints=report.data_hints if report else frozenset(),
    )


class Borrower:
    def __init__(self, state: SiteState, send: Callable[[str, packets.Sharing], None]) -> None:
        self._state = state
        self._send = send
        self._poll = Poll(state.policies.information)
        self._to_offload: set[TaskId] = set()
        self._requests: dict[TaskId, _LoanRequest] = {}
        self._offered_at: dict[RemoteMachineId, float] = {}
        self._asked_for_unlisted_at = -math.inf

    def note_free_machines(self, site: str, offer: packets.FreeMachines, now: float) -> None:
        self._poll.unanswered.discard(site)
        for ad in offer.unlisted:
            self._state.remote_sites.note_offer(site, ad, now)
        for machine in offer.machines:
            if remote := self._state.remote_sites.lendable.get((site, machine)):
                remote.heard_at = now
                remote.asked_at = None
                self._offered_at[site, machine] = now

    def note_declined(self, site: str, declined: packets.Declined) -> None:
        for machine, reason in declined.machines:
            self._requests = {
                task: each for task, each in self._requests.items() if each.machine != (site, machine)
            }
            if remote := self._state.remote_sites.machines.get((site, machine)):
                remote.declined = reason

    def seek_machines(self, now: float, *, needs_pool_load: bool) -> None:
        """Asks for machines for the tasks that should leave. It may also poll just to learn the load."""
        policies = self._state.policies
        trusts_only_answers = policies.information.trusts_only_answers
        self._requests = {
            task: each for task, each in self._requests.items() if now < each.at + _CALL_AWAITED_S
        }
        self._offered_at = {key: at for key, at in self._offered_at.items() if now < at + _ANSWER_LASTS_S}
        to_offload = {task.id: task for task in self._state.demand.to_offload}
        if not self._to_offload.issuperset(to_offload):
            self._poll.need_is_new = True
        self._to_offload = set(to_offload)
        unserved = [task for task in to_offload.values() if task.id not in self._requests]
        is_polling = self._poll.advance(
            now,
            lambda: self._poll_sites(unserved if trusts_only_answers else []),
            in_need=needs_pool_load or (policies.sends and bool(unserved)),
        )
        if unserved and (policies.location.is_hasty or not is_polling):
            goes_by_ads = policies.sends and not trusts_only_answers
            self._request(unserved, self._advertised_for(unserved) if goes_by_ads else self._offered_at, now)
            if goes_by_ads and any(task.id not in self._requests for task in unserved):
                self._ask_for_unlisted(now)

    def ask_for_a_move(self, task: Task, to: str | None, now: float) -> bool:
        """Returns whether a machine may be on its way."""
        remote_sites = self._state.remote_sites
        if task.id not in self._requests:
            self._request([task], remote_sites.by_name.get(to, ()) if to else remote_sites.lendable, now)
        return task.id in self._requests

    def _advertised_for(self, tasks: list[Task]) -> list[RemoteMachineId]:
        """Returns the machines that were just offered, those that the tasks name, and some of the rest."""
        state = self._state
        names = (name for task in tasks if (name := state.jobs[task.job].spec.on))
        named = (machine for name in names for machine in state.remote_sites.by_name.get(name, ()))
        offered = islice(reversed(self._offered_at), _ADS_READ_MAX)
        return list(dict.fromkeys([*offered, *named, *state.remote_sites.next_lendable(_ADS_READ_MAX)]))

    def _ask_for_unlisted(self, now: float) -> None:
        """Polls a few of the sites that have idle cpus, and do not list all of their machines."""
        if now < self._asked_for_unlisted_at + _UNLISTED_EVERY_S:
            return
        self._asked_for_unlisted_at = now
        state = self._state
        ads = state.remote_sites.site_ads.items()
        idle = (site for site, ad in ads if ad.unlisted and ad.load.demand < ad.load.cpus)
        sites = [site for site in idle if self._may_ask(site)]
        for site in sample(state.policies.tuning.dice, sites, PROBED_SITES):
            self._send(site, packets.Poll())

    def _poll_sites(self, tasks: list[Task]) -> list[str]:
        """Polls a few sites that have a machine for one of the tasks. With no tasks, it polls many."""
        state = self._state
        rng = state.policies.tuning.dice
        sites = list(state.remote_sites.peers.alive())
        for task in sample(rng, tasks, 1):
            able = able_machines.sites_for(state, task)
            sites = [site for site in sites if site in able]
        polled = sample(rng, sites, PROBED_SITES if tasks else _POLLED_SITES_MAX)
        for site in polled:
            self._send(site, packets.Poll())
        return polled

    def _request(self, tasks: list[Task], candidates: Iterable[RemoteMachineId], now: float) -> None:
        state = self._state
        lendable = state.remote_sites.lendable
        rooms = {
            capacity_of_remote(state, key[1], lendable[key]): key
            for key in candidates
            if self._is_worth_asking(key, now)
        }
        wanted_cpus: dict[str, Counter[str]] = {}
        for task in tasks if rooms else ():
            here = task.live.machine if task.live else None
            for room in scoring.choose(state, task, (room for room in rooms if room.id != here)):
                site, machine = rooms[room]
                wanted_cpus.setdefault(site, Counter())[machine] += state.effective_spec(task).cpus
                self._requests[task.id] = _LoanRequest((site, machine), now)
                lendable[site, machine].asked_at = now
                lendable[site, machine].declined = ""
        for site, cpus in wanted_cpus.items():
            machines = iter(cpus.items())
            while some := tuple(islice(machines, packets.MACHINES_MAX)):
                self._send(site, packets.Borrow(some))

    def _is_worth_asking(self, key: RemoteMachineId, now: float) -> bool:
        state = self._state
        site, _ = key
        remote = state.remote_sites.lendable.get(key)
        if remote is None or not self._may_ask(site):
            return False
        was_just_asked = (
            remote.asked_at is not None and now < remote.asked_at + state.policies.tuning.inform_every_s
        )
        return not was_just_asked

    def _may_ask(self, site: str) -> bool:
        return self._state.remote_sites.peers.is_alive(site) and not why_never_borrowed(self._state, site)
