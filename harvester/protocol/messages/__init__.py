"""Every message on the wire.

A message's class name is its tag, so a new name needs a new protocol version.

A member sends a request and its coordinator answers with the reply that the request names, or a `Failure`.
Any message can be lost, so every request is safe to repeat.
"""

# ruff: noqa: F403

from harvester.protocol.messages.agents import *
from harvester.protocol.messages.base import *
from harvester.protocol.messages.chunks import *
from harvester.protocol.messages.items import *
from harvester.protocol.messages.jobs import *
from harvester.protocol.messages.machines import *
from harvester.protocol.messages.members import *
from harvester.protocol.messages.records import *
from harvester.protocol.messages.site import *
from harvester.protocol.messages.streams import *
from harvester.protocol.messages.upgrades import *
