"""Checks a caller's role, and passes the request to its handler. The connection says who the caller is."""

from harvester.protocol import messages
from harvester.protocol.messages import Request
from harvester_coordinator.api import (
    admin,
    agents,
    chunks,
    following,
    items,
    jobs,
    listings,
    machines,
    members,
    records,
    upgrades,
)
from harvester_coordinator.api.access import ADMIN, SITES, require_audit_allowance, require_role
from harvester_coordinator.api.context import Api
from harvester_coordinator.api.replies import Answer

ROUTES = {
    **admin.routes,
    **agents.routes,
    **chunks.routes,
    **following.routes,
    **items.routes,
    **jobs.routes,
    **listings.routes,
    **machines.routes,
    **records.routes,
    **upgrades.routes,
    **members.routes,
}
_REFUSED_WHILE_SUSPENDED = (
    messages.Submit,
    messages.ReserveNumbers,
    messages.Hold,
    messages.Release,
    messages.Retry,
    messages.Migrate,
    messages.SendSignal,
    messages.AddDevice,
)


def answer(api: Api, key: str, host: str, request: Request) -> Answer:
    """Answers a request that came over a connection with this public key, from this address."""
    if isinstance(request, messages.Join):  # The key is an invitation's, and not yet a member's.
        return members.join(api, key, request)
    if isinstance(request, messages.Report):
        agents.report(api, agents.machine_of(api, key, request), request, host)
        return None
    member = api.registry.member(key)
    if isinstance(request, _REFUSED_WHILE_SUSPENDED):
        api.registry.people.check_not_suspended(member)
    roles, handler = ROUTES[type(request)]
    is_this_site = member.key == api.views.site.key.hex()
    require_role(member, ADMIN if roles == SITES and not is_this_site else roles)
    if isinstance(request, jobs.AUDITED):
        require_audit_allowance(api, member)
    return handler(api, member, request)
