"""A small class walks in: real agents share one slow link to their coordinator."""

import zlib
from random import Random

import pytest

from harness import programs
from harness.relay import SharedLink
from harness.waiting import until
from harvester.protocol import messages
from harvester_agent.core.idle_forecast import IdleHistory
from harvester_agent.owner.idle_history_file import IdleHistoryFile

pytestmark = pytest.mark.full

BALLAST = 32 << 20
SCRIPT = f"""
import random, sys, zlib
import harvester
from gate import gate

state = harvester.state(ballast=None)
if state.ballast is None:
    state.ballast = random.Random(sys.argv[1]).randbytes({BALLAST})
    print("working")
gate(harvester.safepoint)
print(zlib.crc32(state.ballast))
"""


def check_result(lab, job, seed):
    """A job that had lost its work would say twice that it is working."""
    lab.await_job(job, "done")
    assert lab.admin.do("logs", job) == f"working\n{zlib.crc32(Random(seed).randbytes(BALLAST))}\n"


def test_guests_leave_memory_without_the_network_and_the_one_with_somewhere_to_go_is_sent_first(lab):
    programs.install(lab, SCRIPT)
    link = SharedLink(4 << 20)
    desks, relays, jobs = {}, {}, {}
    for name in ("one", "two", "free"):
        agent = lab.enrol(name, "agent")
        relays[name] = agent.behind_relay(link=link)
        desks[name] = lab.run_agent(agent, "--dedicated", "--save-after", "0")
        where = () if name == "free" else ("--on", name)
        flags = (*programs.BY_FRAMES_OR_STATE, "--checkpoint-every", "0", "--env", f"HOLD_ON={name}", *where)
        jobs[name] = lab.admin.submit(*flags, "job.py", name)
        lab.await_output(jobs[name], "working")
    lab.server("spare")
    user = lab.enrol("ada")
    user.behind_relay(link=link)

    for name, desk in desks.items():
        relays[name].dam(0, upward=True)
        desk.do("pause")
    until(lambda: not lab.guests() and all(each.is_dammed_up for each in relays.values()), "the saves")
    assert all(relay.bytes_up < BALLAST / 8 for relay in relays.values())

    for relay in relays.values():
        relay.open_dam()
    until(lambda: relays["free"].bytes_up > BALLAST, "the upload of the job that has somewhere to go")
    link.bytes_per_s /= 16
    assert relays["one"].bytes_up + relays["two"].bytes_up < 1.5 * BALLAST
    # The link is still full, and a command gets through it.
    machines = user.ask(messages.ListMachines(), messages.Machines).machines
    assert relays["one"].bytes_up + relays["two"].bytes_up < 2 * BALLAST
    assert {machine.state for machine in machines} == {"paused", "available"}
    link.bytes_per_s *= 16

    for name in ("one", "two"):
        desks[name].do("resume")
    for name in ("one", "two"):
        until(lambda name=name: len(lab.route(jobs[name])) == 2, "the job to resume")
        lab.await_job(jobs[name], "running")
        lab.open_gate(desks[name])
        assert relays[name].bytes_down < BALLAST / 8
    for name, job in jobs.items():
        check_result(lab, job, name)
        assert lab.route(job) == [(name, "owner"), ("spare" if name == "free" else name, "exit")]


def test_a_desktop_that_expects_its_owner_sends_its_guest_ahead(lab):
    programs.install(lab, SCRIPT)
    desk = lab.desktop("desk")
    desk.daemon.stop()
    always = (1.0,) * len(IdleHistory().seen)
    IdleHistoryFile(desk.folder.path / "agent").note(IdleHistory(seen=always, hits=always))
    desk.start_daemon()
    job = lab.admin.submit("--checkpoint-every", "5s", "--env", "HOLD_ON=desk", "job.py", "seed")
    lab.await_output(job, "working")
    spare = lab.enrol("spare", "agent")
    relay = spare.behind_relay()
    lab.run_agent(spare, "--dedicated")

    until(lambda: relay.bytes_down > BALLAST, "the checkpoint to be sent ahead")
    assert lab.route(job) == [("desk", None)] and not spare.guests()
    desk.do("pause")
    check_result(lab, job, "seed")
    assert lab.route(job) == [("desk", "owner"), ("spare", "exit")]
    assert relay.bytes_down < 1.75 * BALLAST  # The job's Python has some memory too.
