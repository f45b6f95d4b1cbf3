"""The promises under failure. Each test checks the answer, and that the fault really happened."""

import os
import signal
import sqlite3
import sys
import textwrap
from pathlib import Path

import pytest

from harness import programs
from harness.lab import with_own_disk
from harness.waiting import until
from harvester.membership.connect import connect
from harvester.model import JobSpec, Role
from harvester.protocol import messages
from harvester.protocol.transfer import Transfer, lengths
from harvester_agent.runner import workspace
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.chunks import ChunkStore


@pytest.fixture
def hasty(bare_lab):
    """A pool that soon counts a silent machine lost."""
    bare_lab.coordinator("--lost-after", "4s")
    return bare_lab


def held_job(lab, agent, script=programs.UNSAVABLE, *flags):
    programs.install(lab, script)
    job = lab.admin.submit(*flags, "--env", f"HOLD_ON={agent.name}", "job.py")
    lab.await_output(job, "step 9")
    return job


def behind_relay(lab, name, *flags, bytes_per_s=None, **options):
    agent = lab.enrol(name, Role.AGENT)
    relay = agent.behind_relay(bytes_per_s)
    return lab.run_agent(agent, "--dedicated", "--save-after", "0", *flags, **options), relay


def empty_folder(lab, channel):
    store = ChunkStore(lab.root / "store")
    blob = manifest.dump(manifest.Manifest(), store.put)
    Transfer(channel).upload(lengths(blob), store.get)
    return blob


def test_an_acknowledged_job_survives_a_killed_coordinator(lab):
    lab.write({"data": "precious"})
    job = lab.admin.submit("cat", "data")
    lab.admin.daemon.stop(signal.SIGKILL)
    lab.restart_coordinator()
    lab.server("a")
    assert programs.outcome(lab, job)[:2] == (0, "precious")


def test_a_submission_whose_answer_is_lost_makes_one_job(lab):
    user = lab.enrol("ada")
    user.submit("true")  # The folder is there now, so the next submission's only large message is itself.
    relay = user.behind_relay()
    relay.deaf_after_bytes_up = 20_000
    run = user.remote_run("-d", "echo", "x" * 30_000)
    until(lambda: len(lab.admin.json("jobs")) == 2)
    assert not run.out
    relay.cut()
    relay.mend()
    submitted = run.finish().out.strip()
    assert [job["id"] for job in lab.admin.json("jobs")][1:] == [submitted]


def test_a_dropped_connection_loses_and_doubles_no_line(pool):
    user = pool.enrol("ada")
    relay = user.behind_relay()
    script = "from gate import gate\nfor n in range(3000):\n    n % 1000 == 999 and gate()\n    print(n)"
    programs.install(pool, script)
    run = user.remote_run("--env", "HOLD_ON=a", "job.py")
    for outage, line in enumerate((998, 1998, 2998), 1):
        until(lambda line=line: f"\n{line}\n" in run.out)
        relay.cut()
        pool.open_gate(pool.agents["a"])
        until(lambda outage=outage: run.err.count("trying again") >= outage)
        relay.mend()
    assert run.finish().out == "".join(f"{n}\n" for n in range(3000))


@pytest.mark.full
def test_an_outage_stops_nothing_and_the_result_waits_on_the_agents_disk(hasty):
    agent = hasty.server("a")
    programs.install(hasty, programs.SAVABLE)
    run = hasty.admin.remote_run("--env", "HOLD_ON=a", "job.py")
    until(lambda: "step 9" in run.out)

    hasty.admin.daemon.stop(signal.SIGKILL)
    hasty.open_gate(agent)
    until(lambda: "has ended: exit" in agent.daemon.err)
    agent.daemon.stop(signal.SIGKILL)
    agent.start_daemon()
    until(lambda: "cannot reach" in agent.daemon.err)
    hasty.restart_coordinator()

    assert (run.code, run.out, programs.files_in(hasty.project)) == programs.undisturbed(
        hasty, programs.SAVABLE
    )
    assert hasty.route() == [("a", "exit")]


@pytest.mark.full
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_a_coordinator_that_was_away_past_the_lease_adopts_what_runs(hasty, fault):
    agent = hasty.server("a")
    job = held_job(hasty, agent)
    hasty.server("spare")
    hasty.admin.daemon.send(fault)
    for _ in range(1 if fault == signal.SIGSTOP else 3):  # Each takes 2 s or more to give up.
        assert "cannot reach" in hasty.admin.harvester("jobs").refusal()
    if fault == signal.SIGSTOP:
        hasty.admin.daemon.send(signal.SIGCONT)
    else:
        hasty.restart_coordinator()
    hasty.open_gate(agent)
    assert programs.outcome(hasty, job)[:2] == (0, programs.STEPS)
    assert hasty.route(job) == [("a", "exit")]


@pytest.mark.full
def test_a_silent_machine_is_adopted_if_nothing_else_has_started(hasty):
    agent, relay = behind_relay(hasty, "a")
    job = held_job(hasty, agent)
    relay.cut()
    hasty.await_job(job, "queued")
    relay.mend()
    hasty.await_job(job, "running")
    hasty.open_gate(agent)
    assert programs.outcome(hasty, job)[:2] == (0, programs.STEPS)
    assert hasty.route(job) == [("a", "exit")]


@pytest.mark.parametrize("finishes_unheard", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_superseded_attempt_is_killed_and_its_result_refused(hasty, finishes_unheard):
    script = programs.UNSAVABLE + "import os\nopen('by', 'w').write(os.environ['HARVESTER_MACHINE'])"
    programs.install(hasty, script)
    cut_off, relay = behind_relay(hasty, "a", program=with_own_disk(workspace.ROOT))
    job = hasty.admin.submit("--env", "HOLD_ON=a,b", "job.py")
    hasty.await_output(job, "step 9")
    other = hasty.server("b")
    relay.cut()
    until(lambda: hasty.route(job) == [("a", "lost"), ("b", None)] and cut_off.guests())
    if finishes_unheard:
        hasty.open_gate(cut_off)
        until(lambda: not cut_off.guests())

    relay.mend()
    until(lambda: not cut_off.guests() and not os.listdir(cut_off.folder.path / "agent/runs"))
    assert hasty.job(job).state == "running"
    hasty.open_gate(other)

    assert programs.outcome(hasty, job)[:2] == (0, programs.STEPS) and hasty.read("by") == "b"


@pytest.mark.full
def test_a_desktop_that_sleeps_past_its_lease_rejoins_and_takes_work(hasty):
    sleeper = hasty.server("a")
    job = held_job(hasty, sleeper)
    hasty.server("b")
    sleeper.daemon.send(signal.SIGSTOP)
    assert programs.outcome(hasty, job)[:2] == (0, programs.STEPS)
    assert not sleeper.guests()  # The two agents share a host, and so the job's folder.
    sleeper.daemon.send(signal.SIGCONT)
    hasty.admin.remote_run("--on", "a", "true").finish()
    assert hasty.route(job) == [("a", "lost"), ("b", "exit")]


@pytest.mark.full
@pytest.mark.parametrize("frozen", [pytest.param(False, marks=pytest.mark.full), True])
def test_no_guest_outlives_a_killed_agent_and_the_job_is_queued_once(pool, frozen):
    agent = pool.agents["a"]
    escaping = "import os\nos.system('setsid sleep 600 & (setsid sleep 600 &)')\n" + programs.UNSAVABLE
    job = held_job(pool, agent, escaping)
    assert len(agent.guests()) == 3
    if frozen:
        agent.do("pause")

    agent.daemon.stop(signal.SIGKILL)
    until(lambda: not pool.guests())
    pool.server("b")
    pool.admin.do("drain", "a")
    agent.start_daemon()

    assert programs.outcome(pool, job)[:2] == (0, programs.STEPS)
    assert pool.route(job) == [("a", "lost"), ("b", "exit")] and not pool.guests()


@pytest.mark.full
def test_a_job_that_keeps_killing_its_agent_is_given_up(pool):
    agent = pool.agents["a"]
    job = pool.admin.submit("sleep", "600")
    for attempts in range(1, 6):
        until(lambda attempts=attempts: len(pool.route(job)) == attempts and agent.guests())
        agent.daemon.stop(signal.SIGKILL)
        agent.start_daemon()
    waited = pool.admin.harvester("wait", job).finish(125)
    assert "machines failed under it 5 times" in waited.err and pool.route(job) == [("a", "lost")] * 5


@pytest.mark.full
def test_an_agent_that_restarts_between_placement_and_start_leaks_nothing(lab):
    agent, relay = behind_relay(lab, "a", bytes_per_s=1 << 20)
    lab.write({"data": os.urandom(40 << 20)})
    job = lab.admin.submit("wc", "-c", "data")
    lockers = agent.folder.path / "agent/runs"
    for attempt in range(1, 21):
        until(lambda attempt=attempt: list(lockers.glob(f"*.{job}.0.{attempt}")), f"placement {attempt}")
        agent.daemon.stop(signal.SIGKILL)
        agent.start_daemon()
    relay.bytes_per_s = None
    assert programs.outcome(lab, job)[:2] == (0, f"{40 << 20} data\n")
    assert lab.route(job) == [("a", "exit")] and lab.machine("a").guests == 0
    until(lambda: not os.listdir(lockers))


@pytest.mark.full
def test_a_checkpoint_that_takes_longer_than_the_lease_starts_no_second_attempt(hasty):
    agent, _ = behind_relay(hasty, "a", bytes_per_s=1 << 20)
    script = programs.SAVABLE.replace("total=0.0", "total=0.0, ballast=random.Random().randbytes(7 << 20)")
    job = held_job(hasty, agent, script, "--checkpoint-every", "200ms")
    hasty.server("spare")
    hasty.await_checkpoints(job)
    hasty.open_gate(agent)
    assert programs.outcome(hasty, job) == programs.undisturbed(hasty, script)
    assert hasty.route(job) == [("a", "exit")] and "lost" not in hasty.admin.do("why", job)


@pytest.mark.full
@pytest.mark.parametrize("days", [30, pytest.param(-30, marks=pytest.mark.full)])
def test_a_jump_of_the_wall_clock_changes_nothing(bare_lab, days):
    lab, jumped = bare_lab, bare_lab.root / "jumped"
    program = f"""
        import os, time
        real = time.time
        time.time = lambda: real() + {days * 86400} * os.path.exists({str(jumped)!r})
        import harvester.__main__
    """
    shifted = {"program": (sys.executable, "-c", textwrap.dedent(program))}
    lab.coordinator("--lost-after", "4s", **shifted)
    agent = lab.server("a", **shifted)
    finished = lab.admin.submit("true")
    job = held_job(lab, agent, programs.SAVABLE, "--time", "1h", "--checkpoint-every", "500ms")
    jumped.touch()
    lab.await_checkpoints(job, lab.job(job).attempts[0].checkpoints + 4)
    lab.open_gate(agent)
    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert lab.route(job) == lab.route(finished) == [("a", "exit")]
    assert abs(lab.job(lab.admin.submit("true")).submitted_at - lab.job(job).submitted_at) > 29 * 86400


@pytest.mark.full
def test_large_inputs_to_slow_agents_neither_swell_the_coordinator_nor_delay_an_eviction(lab):
    busy, _ = behind_relay(lab, "busy")
    moving = held_job(lab, busy, programs.SAVABLE)
    slow = [behind_relay(lab, f"slow{number}", bytes_per_s=1 << 20) for number in range(5)]
    lab.write({"data": os.urandom(200 << 20)})
    jobs = [lab.admin.submit("--on", agent.name, "wc", "-c", "data") for agent, _ in slow]
    until(lambda: all(relay.bytes_down > 1 << 20 for _, relay in slow))
    lab.server("spare")

    busy.do("pause")
    lab.await_job(moving, "failed")

    assert lab.route(moving) == [("busy", "owner"), ("spare", "exit")]
    assert all(relay.bytes_down < 200 << 20 for _, relay in slow)
    for _, relay in slow:
        relay.bytes_per_s = None
    assert all(lab.await_job(job, "done") for job in jobs)
    status = Path(f"/proc/{lab.admin.daemon.process.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) < 160 << 10


@pytest.mark.full
@pytest.mark.parametrize("count", [30, pytest.param(10_000, marks=pytest.mark.timeout(1800))])
def test_many_tiny_jobs_with_a_slow_reader_each_start_once(bare_lab, count):
    lab = bare_lab
    lab.coordinator("--lost-after", "20s")
    starts = lab.shared_folder() / "starts"
    flags = ("--cpus", "2", "--share", f"{starts.parent}:rw")
    behind_relay(lab, "slow", *flags, bytes_per_s=100_000)
    lab.server("quick", *flags)
    with connect(lab.admin.folder.membership().endpoint) as channel:
        spec = JobSpec(("sh", "-c", f"echo $HARVESTER_JOB >> {starts}"), empty_folder(lab, channel))
        requests = (messages.Submit(os.urandom(16).hex(), spec) for _ in range(count))
        jobs = [reply.job for reply in channel.call_all(requests, messages.Submitted)]
    for job in jobs:
        assert len(lab.await_job(job, "done").attempts) == 1
    assert sorted(starts.read_text().split()) == sorted(jobs) and len(lab.admin.json("jobs")) == count


def scribble(path):
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(b"\xff" * 30_000)


def drop_tasks(path):
    with sqlite3.connect(path) as database:
        database.execute("DELETE FROM tasks")
    database.close()


@pytest.mark.parametrize("damage", [scribble, drop_tasks, Path.unlink, lambda path: os.truncate(path, 0)])
def test_a_damaged_database_stops_the_coordinator_with_the_way_out(lab, damage):
    lab.admin.submit("true")
    assert lab.admin.daemon.stop() == 0
    damage(lab.admin.folder.path / "coordinator/pool.db")
    for _ in range(2):
        assert "restore" in lab.admin.harvester("coordinator").refusal()


def set_format(lab, version):
    assert lab.admin.daemon.stop() == 0
    with sqlite3.connect(lab.admin.folder.path / "coordinator/pool.db") as database:
        database.execute(f"PRAGMA user_version = {version}")
    database.close()


def test_a_database_of_a_later_format_is_refused(lab):
    set_format(lab, 1000)
    assert "from a newer Harvester (format 1000)" in lab.admin.harvester("coordinator").refusal()


def test_a_second_daemon_in_one_folder_is_refused(pool):
    assert "already running" in pool.admin.harvester("coordinator").refusal()
    assert "already running" in pool.agents["a"].harvester("agent").refusal()
    taken = pool.admin.harvester(
        "coordinator", "--listen", f"127.0.0.1:{pool.port}", env={"HARVESTER_HOME": "other"}
    )
    assert "Address already in use" in taken.refusal()
