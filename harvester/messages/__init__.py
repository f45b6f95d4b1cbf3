"""Everything that is said on the wire. A message's class name is its tag, so names never change.

A member sends a request and its coordinator answers with the reply that the request names, or a `Failure`.
Any message can be lost, so every request is safe to repeat.
"""

# ruff: noqa: F403

from harvester.messages.agents import *
from harvester.messages.base import *
from harvester.messages.bulk import *
from harvester.messages.items import *
from harvester.messages.jobs import *
from harvester.messages.members import *
from harvester.messages.site import *
