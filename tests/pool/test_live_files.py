"""`harvester ls`, `tail` and `fetch --live`, with real daemons."""

import os
import re
import signal
from pathlib import Path

import pytest

from harness import programs
from harness.waiting import until

COUNTING = """
import harvester
from gate import gate

state = harvester.state(step=0)
while state.step < 30:
    if state.step in (10, 20):
        gate(harvester.safepoint)
    with open("log.txt", "a") as log:
        print(state.step, file=log)
    state.step += 1
    harvester.safepoint()
"""
WAIT = 'echo ready; until [ -e "$TMPDIR/go" ]; do sleep 0.05; done; rm "$TMPDIR/go"'


def lines(start, stop):
    return "".join(f"{step}\n" for step in range(start, stop))


def names(member, *args):
    return [each["name"] for each in member.json("ls", *args)]


def test_a_running_jobs_files_are_read_now_and_its_result_still_arrives(pool):
    lab, admin = pool, pool.admin
    lab.write({"data.txt": "given", "doomed.txt": "given", "notes.txt": "given"})
    before = (
        "echo 1 > log; echo half > data.txt; rm doomed.txt; touch part; ln -s /etc/hosts out; ln -s log in"
    )
    job = admin.submit("sh", "-c", f"{before}; {WAIT}; echo 2 >> log; echo whole > data.txt; rm part out")
    lab.await_output(job, "ready")
    assert names(admin, job) == ["data.txt", "in", "log", "notes.txt", "out", "part"]
    assert "leads out of the job's folder" in admin.harvester("tail", job, "out").refusal()

    lab.write({"notes.txt": "newer"})
    told = admin.harvester("fetch", job, "--live").finish().err
    assert "as they are now on a" in told and "lead out of the job's folder: out" in told
    fetched = {"data.txt": b"half\n", "log": b"1\n", "in": b"1\n", "part": b""}
    assert programs.files_in(lab.project) == fetched | {"doomed.txt": b"given", "notes.txt": b"newer"}
    assert (Path(re.search(r"kept for 7 days in (.*)", told)[1]) / "data.txt").read_text() == "given"

    following = admin.harvester("tail", "-f", job, "in")
    until(lambda: following.out == "1\n", "the first line")
    lab.open_gate(lab.agents["a"])
    admin.do("wait", job)
    final = {"data.txt": b"whole\n", "log": b"1\n2\n", "in": b"1\n2\n", "notes.txt": b"newer"}
    assert programs.files_in(lab.project) == final
    assert following.finish().out == "1\n2\n"


@pytest.mark.full
def test_a_frozen_job_is_read_only_by_its_user_and_the_admin(lab):
    agent = lab.server("a", "--save-after", "1h")
    ada, bob = lab.enrol("ada"), lab.enrol("bob")
    lab.write({"input": (given := os.urandom(3 << 19))})
    making = "mkdir sub; cat input input > sub/big; printf x > 'a\x1b[2J'; mkfifo pipe; echo h > ~/h"
    job = ada.submit("--stay", "sh", "-c", f"{making}; echo ready; exec sleep 600")
    lab.await_output(job, "ready")
    agent.do("pause")
    until(lambda: programs.are_frozen(agent.guests()), "the job to freeze")

    listing = ada.do("ls", job)
    assert "a\\x1b[2J" in listing and "\x1b" not in listing
    assert names(lab.admin, job, "sub") == names(ada, job, "sub/big") == ["big"]
    assert "not a regular file" in ada.harvester("tail", "-f", job, "pipe").refusal()
    assert "has no nothing" in ada.harvester("ls", job, "nothing").refusal()
    ada.do("fetch", job, "--live", "--to", lab.root / "copy")
    copied = {"input": given, "sub/big": 2 * given, "a\x1b[2J": b"x", f"home.harvester-{job}/h": b"h\n"}
    assert programs.files_in(lab.root / "copy") == copied

    (lab.root / "copy" / "a\x1b[2J").write_text("my edit")
    assert "conflict" in ada.harvester("fetch", job, "--live", "--to", lab.root / "copy").finish().err
    assert (lab.root / "copy" / "a\x1b[2J").read_text() == "my edit"
    assert programs.are_frozen(agent.guests())
    for command in (("ls", job), ("tail", "-f", job, "input"), ("fetch", job, "--live")):
        assert "you have no job" in bob.harvester(*command).refusal()


@pytest.mark.full
@pytest.mark.parametrize("method", ["process", "state"])
def test_tail_follows_a_job_from_the_queue_through_a_restart_and_a_move(lab, method):
    admin = lab.admin
    programs.install(lab, COUNTING)
    job = admin.submit(*programs.flags_for(method), "--env", "HOLD_ON=a", "job.py")
    following = admin.harvester("tail", "-f", "-n", "1", job, "log.txt")
    until(lambda: "is queued; waiting for log.txt" in following.err, "tail to wait")
    assert "as they were submitted" in admin.harvester("ls", job).finish().err
    assert "no checkpoint or result" in admin.harvester("fetch", job, "--live").refusal()

    first = lab.server("a")
    until(lambda: following.out == lines(0, 10), "the first lines")
    admin.daemon.stop(signal.SIGKILL)
    lab.open_gate(first)
    lab.restart_coordinator()
    until(lambda: following.out == lines(0, 20), "the lines from during the restart")

    admin.do("hold", job)
    held = admin.harvester("tail", "-n", "2", job, "log.txt").finish()
    assert held.out == lines(18, 20) and "its last checkpoint" in held.err
    assert "its last checkpoint" in admin.harvester("fetch", job, "--live").finish().err
    assert lab.read("log.txt") == lines(0, 20)
    first.do("pause")
    lab.server("b")
    admin.do("release", job)
    assert following.finish().out == lines(0, 30)
    assert "shrunk" not in following.err and "changed" not in following.err
    assert [machine for machine, _ in lab.route(job)] == ["a", "b"]

    ended = admin.harvester("tail", "-f", job, "log.txt").finish()
    assert ended.out == lines(20, 30) and "its result" in ended.err
    assert "has no never.txt" in admin.harvester("tail", "-f", job, "never.txt").finish(1).err


@pytest.mark.full
def test_tail_misses_nothing_of_a_file_that_grows_through_several_moves(lab):
    agents = {name: lab.server(name) for name in "ab"}
    counting = 'n=0; until [ -e "$TMPDIR/go" ]; do echo $n >> log; n=$((n + 1)); sleep 0.02; done'
    job = lab.admin.submit("sh", "-c", counting)
    following = lab.admin.harvester("tail", "-f", "-n", "1000000", job, "log")

    def await_more_lines():
        printed = len(following.out)
        until(lambda: len(following.out) > printed + 50, "more lines")

    for way in ("disk", "precopy", "disk"):
        await_more_lines()
        lab.admin.do("migrate", job, "--migrate", way, "--wait")
    await_more_lines()
    lab.open_gate(agents[lab.route(job)[-1][0]])
    lab.admin.do("wait", job)
    assert following.finish().out == lab.read("log")
    assert len(lab.route(job)) == 4 and "shrunk" not in following.err


@pytest.mark.full
def test_tail_says_when_a_job_has_gone_back_to_its_checkpoint(bare_lab):
    lab = bare_lab
    lab.coordinator("--lost-after", "3s")
    first = lab.server("a")
    programs.install(lab, COUNTING)
    job = lab.admin.submit(*programs.BY_FRAMES_OR_STATE, "--env", "HOLD_ON=a,b", "job.py")
    following = lab.admin.harvester("tail", "-f", job, "log.txt")
    until(lambda: following.out == lines(0, 10), "the first lines")
    lab.admin.do("hold", job)
    lab.admin.do("release", job)
    until(lambda: not lab.admin.harvester("ls", job).finish().err, "the job to resume")
    lab.open_gate(first)
    until(lambda: following.out == lines(0, 20), "the lines after the checkpoint")

    first.daemon.stop(signal.SIGKILL)
    second = lab.server("b")
    until(lambda: "went back to a checkpoint" in following.err, "the notice")
    lab.open_gate(second)
    until(lambda: lab.admin.do("tail", "-n", "1", job, "log.txt") == "19\n", "the second gate")
    lab.open_gate(second)
    assert following.finish().out == lines(0, 30)


@pytest.mark.full
def test_a_task_or_a_rank_is_chosen(lab):
    admin = lab.admin
    agents = [lab.server(name, "--allow-network") for name in "ab"]
    lab.write({"input": "given"})
    array = admin.submit("--array", "4-5", "sh", "-c", f"echo {{}} > out-{{}}; {WAIT}")
    until(lambda: names(admin, array, "--task", "5") == ["input", "out-5"], "the task's file")
    until(lambda: names(admin, array, "--task", "4") == ["input", "out-4"], "the other task's file")
    assert "--task" in admin.harvester("ls", array).refusal()
    assert "has no task 6" in admin.harvester("ls", array, "--task", "6").refusal()
    following = admin.harvester("tail", "-f", array, "--task", "4", "out-4")
    for task in "45":
        admin.do("fetch", array, "--live", "--task", task)
    assert sorted(os.listdir(lab.project)) == ["input", "out-4", "out-5"]
    for agent in agents:
        lab.open_gate(agent)
    admin.do("wait", array)
    assert following.finish().out == "4\n"
    assert names(admin, array) == sorted(os.listdir(lab.project)) == ["input", "out-4", "out-5"]
    assert names(admin, array, "--task", "4") == ["input", "out-4"]

    gang = admin.submit("--nodes", "2", "sh", "-c", f"echo $HARVESTER_RANK > rank; {WAIT}")
    following = admin.harvester("tail", "-f", gang, "--rank", "1", "rank")
    until(lambda: following.out == "1\n", "the rank's file")
    assert "has no rank 2" in admin.harvester("ls", gang, "--rank", "2").refusal()
