"""Answers the requests by which the admin looks after the site's machines."""

from harvester.membership.selectors import check_label
from harvester.protocol import messages
from harvester.protocol.messages import Done
from harvester_coordinator.api.access import SITES
from harvester_coordinator.api.context import Api, Routes
from harvester_coordinator.api.replies import Answer
from harvester_coordinator.core import events
from harvester_coordinator.membership.member_record import Member

routes = Routes()


@routes.add(messages.Label, SITES)
def label(api: Api, member: Member, request: messages.Label) -> Answer:
    api.apply(events.Labelled(request.machines, check_label(request.label), request.remove))
    return Done()
