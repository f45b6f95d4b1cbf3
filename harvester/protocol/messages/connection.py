"""The messages with which every connection opens."""

from harvester.protocol.messages.base import Reply, Request


class Hello(Request, frozen=True):
    """Opens each connection, and asks a silent leader whether it is there. The reply is `Greeting`."""


class Greeting(Reply, frozen=True):
    addresses: str
    """This is the coordinator's `advertise` setting, or empty if it has none."""
    epoch: int
    """Each takeover raises this. It is 0 at a site that can have no standby."""
