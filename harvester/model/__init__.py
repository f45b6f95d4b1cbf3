"""The types that clients, coordinators and agents share.

They travel on the wire and are stored in the coordinator's database. A new field needs a default. Any other
change needs a new protocol version, and a migration in `harvester.model.migrations`.
"""

# ruff: noqa: F403

from harvester.model.conda import *
from harvester.model.environment import *
from harvester.model.fields import *
from harvester.model.identity import *
from harvester.model.image import *
from harvester.model.job import *
from harvester.model.lifecycle import *
from harvester.model.machine import *
from harvester.model.programs import *
from harvester.model.results import *
from harvester.model.usage import *
