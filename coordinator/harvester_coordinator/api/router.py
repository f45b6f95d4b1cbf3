"""Checks a caller's role, and passes the request to its handler. The connection says who the caller is."""

import time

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
    records,
    upgrades,
)
from harvester_coordinator.api.access import ADMIN, AGENTS, SITES, require_audit_allowance, require_role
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
}


def answer(api: Api, key: str, host: str, request: Request) -> Answer:
    """Answers a request that came over a connection with this public key, from this address."""
    if isinstance(request, messages.Join):  # The key is an invitation's, and not yet a member's.
        joined = api.registry.join(key, request.claim, request.former_key, time.time())
        return messages.Joined(joined.name, joined.certificate.invitation)
    member = api.registry.member(key)
    if isinstance(request, messages.Report):
        require_role(member, AGENTS)
        agents.report(api, member, request, host)
        return None
    roles, handler = ROUTES[type(request)]
    is_this_site = member.key == api.views.site.key.hex()
    require_role(member, ADMIN if roles == SITES and not is_this_site else roles)
    if isinstance(request, jobs.AUDITED):
        require_audit_allowance(api, member)
    return handler(api, member, request)
