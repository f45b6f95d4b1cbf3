"""Several coordinators that gossip, with real processes on loopback."""

import signal

import pytest

from harness import programs
from harness.lab import Member
from harness.waiting import until
from harvester.errors import RequestError
from harvester.membership import address_book
from harvester.membership.connect import connect
from harvester.model import Availability, MachineInfo
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient
from harvester_coordinator.gossip.packets import Packet, Ping

QUICK = ("--gossip-every", "500ms")


@pytest.fixture
def founded(bare_lab):
    bare_lab.coordinator(*QUICK)
    return bare_lab


def machines(site):
    return {view.name: view for view in site.ask(messages.ListMachines(), messages.Machines).machines}


def states(site):
    return {view.name: view.state for view in site.ask(messages.ListSites(), messages.Sites).sites}


def raise_at_once(error, _):
    raise error


def is_revoked(site, name):
    members = site.ask(messages.ListMembers(), messages.Members).members
    return any(member.revoked for member in members if member.name == name)


@pytest.mark.full
def test_a_job_uses_its_own_site_first_and_can_go_anywhere(founded):
    lab, admin = founded, founded.admin
    physics = lab.site("physics", *QUICK)
    lab.server("far", via="physics")
    assert admin.remote_run("sh", "-c", "echo $HARVESTER_MACHINE").finish().out == "far\n"
    (listed,) = admin.json("machines")
    assert (listed["name"], listed["site"], listed["state"]) == ("far", "physics", "available")
    assert "the largest has 1" in admin.remote_run("-d", "--cpus", "2", "true").finish().err
    assert admin.json("why", "last")["machines"] == {"far": "needs 2 cpus, has 1"}

    lab.server("near")
    programs.install(lab, programs.SAVABLE)
    job = admin.submit("--env", "HOLD_ON=near,far", "job.py")
    lab.await_output(job, "step 9")
    until(lambda: machines(admin)["far"].guests == 0)
    admin.do("migrate", job, "--to", "far")
    until(lambda: lab.route(job) == [("near", "migrate"), ("far", None)] and lab.job(job).state == "running")
    until(
        lambda: [view.lent_cpus for view in admin.ask(messages.ListSites(), messages.Sites).sites] == [0, 1]
    )
    assert "SITE" in physics.do("machines") and "BORROWED" in physics.do("sites")

    admin.do("drain", "far")
    until(
        lambda: lab.route(job)[1:] == [("far", "drain"), ("near", None)] and lab.job(job).state == "running"
    )
    lab.open_gate(lab.agents["near"])
    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert "the pool's admin" in physics.harvester("invite", "--role", "user").refusal()


@pytest.mark.full
def test_with_the_founder_dead_the_rest_go_on(founded):
    lab, admin = founded, founded.admin
    one = lab.site("one", *QUICK)
    two = lab.site("two", *QUICK, via="one")
    lab.server("founders")
    lab.server("ones", via="one")
    eve = lab.enrol("eve", via="two")
    until(lambda: len(machines(two)) == 2 and "eve" in one.do("members"))
    admin.daemon.stop(signal.SIGKILL)

    token = admin.do("invite", "--role", "user", "--via", "two", "--name", "ada")
    (ada := Member(lab, "ada")).do("join", token)
    assert ada.remote_run("sh", "-c", "echo $HARVESTER_MACHINE").finish().out == "ones\n"
    until(lambda: "ada" in one.do("members"))
    elsewhere = ada.folder.membership().endpoint_at(address_book.read(admin.folder.path)[0])
    with connect(elsewhere) as channel, pytest.raises(RequestError, match="belongs to another site"):
        channel.call(messages.FindMissing(None, []), messages.Missing)
    admin.do("revoke", "eve")
    until(lambda: is_revoked(one, "eve") and is_revoked(two, "eve"))
    assert "was revoked" in eve.harvester("jobs").refusal()
    until(lambda: states(two) == {"admin": "dead", "one": "alive", "two": "alive"})
    lost = machines(two)["founders"]
    assert lost.state == "lost" and "admin, does not answer" in lost.reason and lost.age_s > 2

    two.daemon.stop(signal.SIGKILL)
    two.start_daemon()
    lab.await_coordinator(two)
    assert two.remote_run("true").finish().code == 0

    lab.restart_coordinator()
    until(lambda: is_revoked(admin, "eve") and machines(two)["founders"].state == "available")
    assert "did you mean one?" in admin.harvester("invite", "--role", "user", "--via", "once").refusal()


@pytest.mark.full
def test_a_borrowed_machine_keeps_a_result_for_its_home_and_shuns_a_revoked_one(founded):
    lab, admin = founded, founded.admin
    guest_site, desk = lab.site("guests", *QUICK), lab.server("desk")
    programs.install(lab, programs.UNSAVABLE)
    job = guest_site.submit("--checkpoint", "off", "--env", "HOLD_ON=desk", "job.py")
    lab.await_job(job, "running", at=guest_site)
    guest_site.daemon.stop(signal.SIGKILL)
    lab.open_gate(desk)
    until(lambda: "has ended" in desk.daemon.err)
    desk.daemon.stop()
    desk.start_daemon()
    guest_site.start_daemon()
    lab.await_coordinator(guest_site)
    lab.await_job(job, "done", at=guest_site)
    assert (
        lab.route(job, at=guest_site) == [("desk", "exit")] and guest_site.do("logs", job) == programs.STEPS
    )

    lab.await_job(guest_site.submit("sleep", "600"), "running", at=guest_site)
    admin.do("revoke", "guests")
    until(lambda: not desk.guests() and "was revoked" in guest_site.daemon.err)
    assert list(states(admin)) == ["admin"]
    impostor = MachineInfo("another", 1, 0, "linux", "x86_64", "3.11")
    with RpcClient(lab.enrol("liar", "agent").folder.membership().endpoint, raise_at_once) as channel:
        report = messages.Report("b007b007", 1, impostor, Availability.AVAILABLE, "", 1, 0, lender="nobody")
        with pytest.raises(RequestError, match="knows the machine as liar"):
            channel.call(report, messages.Orders)
    with pytest.raises(RequestError, match="only coordinators gossip"):
        desk.ask(Packet(Ping(1), []), messages.Done)
