"""`harvester agent`, and the owner's commands."""

import os
import platform
import socket
import sys

import click

from harvester import local, service, settings
from harvester.cli.options import DURATION, daemon_options, json_option
from harvester.errors import HarvesterError
from harvester.member import MemberFolder
from harvester.model import MachineInfo, Role
from harvester.terminal import print_json, print_line, print_table
from harvester.text import NAME_LENGTH_MAX
from harvester.views import StatusView

_DESKTOPS_SHARE, _SERVERS_SHARE = 0.75, 0.9
"""Of the memory. The rest is the owner's reserve."""


@click.command()
@daemon_options("agent")
def agent(**flags: str | bool | None) -> None:
    """Lend this machine to the pool while it is idle."""
    import psutil

    from harvester_agent.core.events import Stopping
    from harvester_agent.daemon import Daemon
    from harvester_agent.environments import pythons
    from harvester_agent.guests.premises import Premises

    folder = MemberFolder.locate()
    chosen = settings.AgentSettings(**settings.resolve("agent", flags, folder.path / "config.toml"))
    membership = folder.membership()
    if membership.role is Role.USER:
        raise HarvesterError(
            f"{membership.name} joined as a user; an agent needs its own HARVESTER_HOME and an agent's token"
        )
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        raise HarvesterError(
            "the agent needs Linux with CONFIG_PROC_CHILDREN, to find all of a guest's processes"
        )
    known_as = membership.name if membership.role is Role.AGENT else socket.gethostname()[:NAME_LENGTH_MAX]
    memory = psutil.virtual_memory().total
    lent = chosen.memory or memory * (_SERVERS_SHARE if chosen.dedicated else _DESKTOPS_SHARE)
    service.prepare_process()
    with folder.exclusively("agent") as data:
        premises = Premises.set_up(data, chosen)
        machine = MachineInfo(
            name=chosen.name or known_as,
            cpus=chosen.cpus or len(os.sched_getaffinity(0)),
            memory_bytes=int(min(lent, memory * _SERVERS_SHARE)),
            os=sys.platform,
            arch=platform.machine(),
            python=pythons.OWN.version,
            dedicated=chosen.dedicated,
            isolation=premises.isolation.level,
            network=chosen.allow_network,
            gpus=len(premises.gpus.all),
            shares=tuple(str(share.path) for share in premises.shares),
        )
        daemon = Daemon(data, membership, machine, premises, chosen)
        service.on_stop(lambda: daemon.post(Stopping()))
        daemon.run()


@click.command()
@click.argument("duration", type=DURATION, required=False)
def pause(duration: float | None) -> None:
    """Take this desktop back, for a while or until resumed."""
    _print_state(local.ask_agent(MemberFolder.locate(), local.Pause(duration)))


@click.command()
def resume() -> None:
    """End a pause."""
    _print_state(local.ask_agent(MemberFolder.locate(), local.Resume()))


@click.command()
@json_option
def status(as_json: bool) -> None:
    """Show what this desktop's agent is doing."""
    view = local.ask_agent(MemberFolder.locate(), local.GetStatus())
    if as_json:
        print_json(view)
        return
    _print_state(view)
    print_line(view.connection)
    if view.guests:
        rows = [(guest.job, guest.user, guest.state, guest.name) for guest in view.guests]
        print_table(("job", "user", "state", "name"), rows)


def _print_state(view: StatusView) -> None:
    print_line(f"{view.name}: {view.state} ({view.reason})")
