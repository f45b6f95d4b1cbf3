"""Makes a coordinator's core with default settings."""

from random import Random

from harvester.config import settings
from harvester.config.coordinator import CoordinatorSettings
from harvester.model import Site
from harvester_coordinator.config import policy_loader
from harvester_coordinator.core.config import CoreConfig
from harvester_coordinator.core.coordinator import Coordinator
from harvester_coordinator.gossip.gossiper import GossipConfig, Gossiper
from harvester_coordinator.scheduling.config import SchedulingConfig

SITE = Site(bytes(range(32)), "home", "home")
HOME = SITE.id


def chosen(**flags):
    return CoordinatorSettings(**settings.resolve("coordinator", flags, None))


def coordinator(records=(), scheduling_config=None, site=SITE, **flags):
    rng = Random(0)
    gossiper = Gossiper(site, [], 0, GossipConfig(1), rng, lambda _: False)
    terms = CoreConfig(
        lost_after_s=100,
        keep_for_s=1000,
        restart_limit_s=1800,
        quota_bytes=1 << 30,
        scheduling=scheduling_config or SchedulingConfig(),
    )
    return Coordinator(site, records, 0, terms, policy_loader.assemble(chosen(**flags), rng), gossiper)
