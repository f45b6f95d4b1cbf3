"""Large pools and long queues, with real coordinators."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.measuring import seconds_to_run
from harness.lab import BIN, Lab, Member
from harness.scripted_agents import enrol_agents, reporting
from harness.waiting import until
from harvester.model import Availability
from harvester.protocol import messages

SITES = 5
AGENTS = 200
TASKS = 5000
SCRIPTED = 5000
WATCH_S = 180
QUEUED = 1_000_000


class Spread(NamedTuple):
    took_s: float
    machines: int
    """That had a task."""


class Quiet(NamedTuple):
    core_percent: float
    lost: int
    memory_mb: float


class Queued(NamedTuple):
    accepted_s: float
    memory_mb: float
    listed_s: float


def spread(lab: Lab) -> Spread:
    """Real agents in equal shares at each site, and an array for each site."""
    lab.coordinator()
    sites = [lab.admin, *(lab.site(f"site{number}") for number in range(1, SITES))]
    for number in range(AGENTS):
        lab.server(f"desk{number}", via=sites[number % SITES].name)
    until(lambda: all(_available(site) == AGENTS for site in sites), "the gossip")
    began = time.perf_counter()
    each = TASKS // SITES
    for run in [site.remote_run("--array", f"1-{each}", "true") for site in sites]:
        assert run.process.wait() == 0, run.err
    took_s = time.perf_counter() - began
    machines = set()
    for site in sites:
        accepted = _outcomes(site)
        assert [(outcome.item, outcome.exit_code) for outcome in accepted] == [(n, 0) for n in range(each)]
        assert sum(tried["ended_by"] == "exit" for tried in site.json("show", "last")["attempts"]) == each
        machines.update(outcome.machine for outcome in accepted)
    return Spread(took_s, len(machines))


def _outcomes(site: Member) -> list:
    found = []
    while page := site.ask(messages.ListItemResults("last", len(found)), messages.ItemResults).outcomes:
        found += page
    return found


def _machines(site: Member) -> list:
    return site.ask(messages.ListMachines(), messages.Machines).machines


def _available(site: Member) -> int:
    return sum(machine.state is Availability.AVAILABLE for machine in _machines(site))


@contextmanager
def scripted_agents(lab: Lab, count: int) -> Iterator[None]:
    """Enters the block once the coordinator lists that many new agents as available."""
    with reporting(enrol_agents(lab, count)):
        until(lambda: time.sleep(2) or _available(lab.admin) == count, "them all")
        yield


def quiet(lab: Lab) -> Quiet:
    """The watch is longer than a lease."""
    lab.coordinator()
    process = psutil.Process(lab.admin.daemon.process.pid)
    with scripted_agents(lab, SCRIPTED):
        process.cpu_percent()
        lost = set()
        for _ in range(WATCH_S // 10):
            time.sleep(10)
            lost.update(each.name for each in _machines(lab.admin) if each.state is Availability.LOST)
        return Quiet(process.cpu_percent(), len(lost), _peak_mb(process.pid))


def queued(lab: Lab, option: str) -> Queued:
    lab.coordinator()
    lines = "".join(f"data/sample-{number:07}.fastq\n" for number in range(QUEUED))
    (listed := lab.root / "inputs.txt").write_text(lines)
    began = time.perf_counter()
    lab.admin.submit(option, f"1-{QUEUED}" if option == "--array" else listed, "echo", "{}")
    accepted_s = time.perf_counter() - began
    assert lab.job().tasks == {"queued": QUEUED}
    listed_s = seconds_to_run([BIN / "harvester", "jobs"], 5, env=os.environ | lab.admin.env)
    return Queued(accepted_s, _peak_mb(lab.admin.daemon.process.pid), listed_s)


def _peak_mb(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6
