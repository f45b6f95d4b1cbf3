"""Large pools and long queues, with real coordinators."""

import os
import re
import resource
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import zmq
from msgspec.structs import replace

from benchmarks.measuring import seconds_to_run
from harness.lab import BIN, Lab, Member
from harness.waiting import until
from harvester.membership import enrolment
from harvester.membership.member import Membership
from harvester.model import Availability, MachineInfo, Role
from harvester.model.central_settings import SettingAnswer, SettingStatus
from harvester.protocol import codec, messages, transport
from harvester_agent.core.heartbeat import ReportSender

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


class ScriptedAgent:
    """It has a key and a connection of its own, and reports when a real one would. It takes no guests."""

    def __init__(self, context: zmq.Context, member: Membership) -> None:
        self._socket = transport._dealer(context, member.endpoint, ipv6=False)
        self._contact = ReportSender(0)
        self._socket.connect(f"tcp://{member.endpoint.address}")
        self._contact.connect()
        info = MachineInfo(member.name, 4, 16 << 30, "linux", "x86_64", "3.11")
        self._report = messages.Report(os.urandom(4).hex(), 0, info, Availability.AVAILABLE, "", 4, 16 << 30)
        self.is_answered = False
        self.take_turn()

    def take_turn(self) -> None:
        while self._socket.get(zmq.EVENTS) & zmq.POLLIN:
            self.is_answered = True
            self._contact.accept(orders := codec.decode(self._socket.recv(), messages.Reply))
            answers = tuple(SettingAnswer(*each, SettingStatus.APPLIED) for each in orders.settings)
            self._report = replace(self._report, settings=answers)
        is_waiting = self._contact.sequence and not self.is_answered  # Its first report is still queued.
        if not is_waiting and (report := self._contact.to_send(self._report, time.monotonic())):
            self._socket.send(codec.encode(codec.UNASKED, report))


def enrol_agents(lab: Lab, count: int) -> list[Membership]:
    token = enrolment.invite(lab.admin.folder.membership(), Role.AGENT, None, 3600)
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(lambda number: enrolment.enrol(token, f"desk{number}"), range(count)))


@contextmanager
def reporting(members: list[Membership]) -> Iterator[list[ScriptedAgent]]:
    """Has an agent for each member connect at once, and report until the block ends."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    (context := zmq.Context()).set(zmq.MAX_SOCKETS, 2 * len(members))
    agents = [ScriptedAgent(context, member) for member in members]
    is_over = threading.Event()

    def keep_reporting() -> None:
        while not is_over.wait(0.5):
            for agent in agents:
                agent.take_turn()
        context.destroy(linger=0)

    with ThreadPoolExecutor(1) as thread:
        turns = thread.submit(keep_reporting)
        try:
            yield agents
        finally:
            is_over.set()
            turns.result()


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
