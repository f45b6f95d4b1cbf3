"""Sets the agent up from its flags, its settings and its machine, and runs it."""

import os
import platform
import socket
import sys
from collections.abc import Mapping

# With these topics loaded first, the agent's messages are found without loading those of the commands.
import harvester.protocol.messages.agents
import harvester.protocol.messages.streams  # noqa: F401
from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.config.config_file import ConfigFile
from harvester.errors import HarvesterError
from harvester.formatting.text import NAME_LENGTH_MAX
from harvester.host import lmod, service
from harvester.membership.member import MemberFolder
from harvester.model import HAS_LMOD, RUNS_IMAGES, MachineInfo, Role
from harvester.version import __version__
from harvester_agent import allocator, identity
from harvester_agent.checkpointing import methods
from harvester_agent.core.events import Stopping
from harvester_agent.daemon import Daemon
from harvester_agent.environments import pythons
from harvester_agent.owner.central_settings import CentralSettings
from harvester_agent.owner.rules import OwnerRules
from harvester_agent.runner.host_config import HostConfig
from harvester_agent.upgrade.folder import UpgradeFolder


def run(flags: Mapping[str, object]) -> int:
    """Returns the exit code, once the agent has been stopped."""
    folder = MemberFolder.locate()
    file = ConfigFile(folder.path / "config.toml")
    own = AgentSettings(**settings.resolve_in("agent", flags, file))
    if (membership := folder.membership()).role is Role.USER:
        raise HarvesterError(
            f"{membership.name} joined as a user; an agent needs its own HARVESTER_HOME and an agent's token"
        )
    if sys.platform == "linux" and not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        raise HarvesterError(
            "the agent needs Linux with CONFIG_PROC_CHILDREN, to find all of a guest's processes"
        )
    service.prepare_process()
    with folder.exclusively("agent") as data:
        membership = identity.own_membership(folder)
        known_as = (
            membership.name if membership.role is Role.AGENT else socket.gethostname()[:NAME_LENGTH_MAX]
        )
        central = CentralSettings(data, membership.pool_key, own, settings.given_names("agent", flags, file))
        chosen = central.in_force
        host_config = HostConfig.set_up(data, chosen)
        owner_rules = OwnerRules(data, chosen)
        machine = MachineInfo(
            name=chosen.name or known_as,
            cpus=owner_rules.view.cpus,
            memory_bytes=owner_rules.view.memory_bytes,
            os=sys.platform,
            arch=platform.machine(),
            python=pythons.OWN.version,
            dedicated=chosen.dedicated,
            isolation=host_config.isolation.level,
            network=host_config.offers_network,
            gpus=len(host_config.gpus.all),
            shares=tuple(str(share.path) for share in host_config.shares),
            version=__version__,
            capabilities=(
                *methods.capabilities(pythons.OWN.version, saves_processes=host_config.saves_processes),
                *([RUNS_IMAGES] if host_config.runs_images else []),
                *([HAS_LMOD] if lmod.has_lmod() else []),
            ),
            takes_gangs=not chosen.no_gangs,
            allows_upgrades=UpgradeFolder.of_this_program().allows_upgrades_of(folder.path),
        )
        daemon = Daemon(folder, data, machine, host_config, owner_rules, central)
        service.on_stop(lambda: daemon.post(Stopping()))
        allocator.settle()
        daemon.run()
    return 0
