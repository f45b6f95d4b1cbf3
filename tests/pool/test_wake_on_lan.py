"""Wake-on-LAN between network namespaces, with real daemons and a stand-in for logind."""

import os
import sys

import pytest

from harness import namespaces
from harness.fake_logind import FakeLogind
from harness.lab import BIN
from harness.namespaces import run
from harness.waiting import until
from harvester.host import wake_on_lan
from harvester.ipc import messages as local
from harvester.model import Role
from harvester.model.power import WiredInterface

CARD = """
import socket
card = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
card.bind(("", 9))
print("listening", flush=True)
while True:
    packet, (sender, _) = card.recvfrom(1000)
    print(sender, packet.hex(), flush=True)
"""


class Sleeper:
    """An agent in a namespace, and a listener there that stands in for its network card."""

    def __init__(self, lab, inside, link, mac):
        run(*inside, "ip", "link", "set", link, "address", mac)
        self.magic_packet = "ff" * 6 + mac.replace(":", "") * 16
        self.logind = FakeLogind(lab)
        self._card = lab.start("card", *inside, sys.executable, "-c", CARD)
        until(lambda: self._card.out)
        self.agent = lab.enrol("desk", Role.AGENT)
        self.agent.env |= self.logind.env
        flags = ("--dedicated", "--idle-after", "0", "--sleep-after", "1s", "--max-load", "1000")
        lab.run_agent(self.agent, *flags, program=(*inside, BIN / "harvester"))

    def packets(self):
        return [tuple(line.split()) for line in self._card.out.splitlines()[1:]]

    def _knows_that_it_may_be_woken(self):
        findings = self.agent.ask_agent(local.RunChecks(), local.Findings).findings
        return any(finding.check == "waking" for finding in findings)

    def fall_asleep(self, lab):
        until(self._knows_that_it_may_be_woken, "the leave to be woken")
        self.logind.sleep(self.agent)
        lab.await_machine("desk", "asleep")

    def be_woken_for_a_job(self, lab, sender):
        job = lab.admin.submit("--on", "desk", "echo", "awake")
        assert until(self.packets, "the magic packet") == [(sender, self.magic_packet)]
        assert lab.machine("desk").reason == "it is being woken"
        self.logind.wake(self.agent)
        lab.await_job(job, "done")
        assert lab.admin.do("logs", job) == "awake\n"


def start_coordinator(lab, *flags):
    lab.admin.start_daemon(BIN / "harvester", "coordinator", "--listen", "10.0.1.1:0", *flags)
    lab.await_coordinator()


def from_the_coordinator(lab):
    inside = namespaces.far_namespace(lab, 1)
    start_coordinator(lab, "--wake", "room-1")
    desk = Sleeper(lab, inside, "link1", "02:00:00:00:00:01")
    lab.admin.do("label", "desk", "room-1")
    desk.fall_asleep(lab)
    lab.admin.daemon.stop()
    lab.restart_coordinator()
    assert lab.machine("desk").state == "asleep"

    desk.logind.properties["BlockInhibited"] = ("s", "sleep")
    desk.be_woken_for_a_job(lab, sender="10.0.1.1")
    until(lambda: "another program is holding off sleep" in desk.agent.daemon.err)
    assert not desk.logind.suspend_requests
    desk.logind.properties["BlockInhibited"] = ("s", "")
    assert until(lambda: desk.logind.suspend_requests, "the agent to ask for sleep")[0] is False
    desk.logind.sleep(desk.agent)
    lab.await_machine("desk", "asleep")
    desk.logind.wake(desk.agent)


def through_a_neighbour(lab):
    """The neighbour is also the router of 10.0.2.0/24, on which the coordinator has no interface."""
    router = namespaces.far_namespace(lab, 1)
    holder = lab.start("holder", "unshare", "--net", "sh", "-c", "echo up; exec cat")
    until(lambda: holder.out)
    inside = ("nsenter", "--net", "--target", holder.process.pid)
    run(*router, *f"ip link add name link2 type veth peer name link2 netns {holder.process.pid}".split())
    for side, host in ((router, 1), (inside, 2)):
        run(*side, "ip", "address", "add", f"10.0.2.{host}/24", "dev", "link2")
        run(*side, "ip", "link", "set", "link2", "up")
    run(*inside, "ip", "route", "add", "default", "via", "10.0.2.1")
    run(*router, "sysctl", "-w", "net.ipv4.ip_forward=1")
    run(*router, *["ip", "route", "replace", "10.0.1.0/24", "dev", "link1", "src", "10.0.2.1"])
    run("ip", "route", "add", "10.0.2.0/24", "via", "10.0.1.2")
    start_coordinator(lab, "--wake", "*")
    lab.server("neighbour", program=(*router, BIN / "harvester"))
    desk = Sleeper(lab, inside, "link2", "02:00:00:00:00:02")
    desk.fall_asleep(lab)

    # There is a route to this address, but it is on none of our subnets, so the card must hear nothing of it.
    wake_on_lan.wake(WiredInterface("02:00:00:00:00:99", "10.0.2.2", 8))
    desk.be_woken_for_a_job(lab, sender="10.0.2.1")


@pytest.mark.full
@pytest.mark.parametrize("scene", ["from_the_coordinator", "through_a_neighbour"])
def test_a_waiting_job_wakes_a_machine(tmp_path, monkeypatch, scene):
    monkeypatch.setenv("SCENE", scene)
    namespaces.in_own_network(__file__, tmp_path)


if __name__ == "__main__":
    namespaces.play(globals()[os.environ["SCENE"]])
