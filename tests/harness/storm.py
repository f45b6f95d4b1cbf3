"""Commands that are run while thousands of agents connect at the same instant."""

import os
import signal
import subprocess
import time
from typing import NamedTuple

from harness.lab import BIN, Lab
from harness.scripted_agents import enrol_agents, reporting
from harvester.membership.member import Membership
from harvester.model import Availability
from harvester.protocol import messages

AGENTS = 5000
_PATIENCE_S = 300


class Storm(NamedTuple):
    slowest_command_s: float
    failed_commands: int
    all_in_s: float
    """Every agent had orders after this long."""
    lost: int


def first_and_after_a_restart(lab: Lab, count: int = AGENTS) -> tuple[Storm, Storm]:
    lab.coordinator()
    members = enrol_agents(lab, count)
    first = _measure(lab, members)
    lab.admin.daemon.stop(signal.SIGKILL)
    lab.restart_coordinator()
    return first, _measure(lab, members)


def _measure(lab: Lab, members: list[Membership]) -> Storm:
    """The coordinator is paused while the agents dial, so that the first command is behind all of them."""
    lab.admin.daemon.send(signal.SIGSTOP)
    with reporting(members) as agents:
        lab.admin.daemon.send(signal.SIGCONT)
        began = time.monotonic()
        commands = [_run_a_command(lab)]
        while not all(agent.is_answered for agent in agents):
            assert time.monotonic() < began + _PATIENCE_S, "some agents never got in"
            commands.append(_run_a_command(lab))
        all_in_s = time.monotonic() - began
        machines = lab.admin.ask(messages.ListMachines(), messages.Machines).machines
    available = sum(machine.state is Availability.AVAILABLE for machine in machines)
    failed = sum(has_failed for _, has_failed in commands)
    return Storm(max(took_s for took_s, _ in commands), failed, all_in_s, len(members) - available)


def _run_a_command(lab: Lab) -> tuple[float, bool]:
    """Returns how long it took, and whether it failed or complained."""
    began = time.monotonic()
    done = subprocess.run([BIN / "harvester", "jobs"], env=os.environ | lab.admin.env, capture_output=True)
    return time.monotonic() - began, bool(done.returncode or b"cannot reach" in done.stderr)
