"""Lists the machines that a home's jobs could run on: its own, and those that other sites would lend."""

from collections.abc import Iterable, Iterator, Mapping

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.text import suggestion
from harvester.model import MachineInfo
from harvester_coordinator.core.state.records import Machine
from harvester_coordinator.core.state.remote_sites import RemoteMachine, RemoteMachineId
from harvester_coordinator.core.state.site_state import SiteState


def machine_named(state: SiteState, name: str) -> Machine:
    """Finds a machine that has reported here. The site's own is preferred to a borrowed one of that name."""
    named = [machine for machine in state.machines.values() if machine.info.name == name]
    if named:
        return min(named, key=lambda machine: machine.lender)
    names = {remote.ad.info.name for _, remote in state.remote_sites.listed()}
    if name in names:
        raise RequestError(f"{name} is at another site, which does not lend it now", ErrorCode.NO_ROOM)
    names.update(machine.info.name for machine in state.own_machines())
    hint = suggestion(name, names) if names else "no agent has joined yet"
    raise RequestError(f"there is no machine {name!r}; {hint}")


def own_machines_named(state: SiteState, names: Iterable[str]) -> list[Machine]:
    by_name = {machine.info.name: machine for machine in state.own_machines()}
    try:
        return [by_name[name] for name in names]
    except KeyError as error:
        raise RequestError(
            f"{state.site.name} has no machine {error}; only the pool's admin reaches other sites' machines"
        ) from None


def known_machines(state: SiteState) -> Mapping[str, MachineInfo]:
    cache = state.machine_index.pool
    if cache.known is None:
        borrowed = {machine: remote.ad.info for (_, machine), remote in borrowable(state)}
        cache.known = borrowed | state.machine_index.own
    return cache.known


def borrowable(state: SiteState) -> Iterator[tuple[RemoteMachineId, RemoteMachine]]:
    for (site, machine), remote in state.remote_sites.listed():
        if not why_never_borrowed(state, site):
            yield (site, machine), remote


def why_never_borrowed(state: SiteState, site: str) -> str:
    """Says why none of another site's machines is ever borrowed. It is empty if they may be."""
    if not (state.policies.sends or state.policies.receives):
        return f"{state.site.name} does not borrow"
    ad = state.remote_sites.site_ads.get(site)
    if ad and ad.lends_to is not None and state.home not in ad.lends_to:
        return f"{state.remote_sites.peers.sites[site].name} does not lend to {state.site.name}"
    return ""
