"""The messages by which the admin looks after the machines."""

from typing import Annotated

from msgspec import Meta

from harvester.model import ShortText
from harvester.protocol.messages.base import Request

MachineNames = Annotated[tuple[ShortText, ...], Meta(max_length=10_000)]


class Label(Request, frozen=True):
    """Gives a label to some of the site's machines, or takes it from them. The reply is `Done`."""

    machines: MachineNames
    label: ShortText
    remove: bool = False
