"""Thousands of agents in one process, each with a real key and connection."""

import os
import resource
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import zmq
from msgspec.structs import replace

from harness.lab import Lab
from harvester.membership import enrolment
from harvester.membership.member import Membership
from harvester.model import Availability, MachineInfo, Role
from harvester.model.central_settings import SettingAnswer, SettingStatus
from harvester.protocol import codec, messages, transport
from harvester_agent.core.heartbeat import ReportSender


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
