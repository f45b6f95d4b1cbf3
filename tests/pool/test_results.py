"""Results that are easy to lose or to damage: databases, long output, and files outside the job's folder."""

import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from harness import programs
from harness.lab import BIN, Member
from harness.small_disk import SmallDisk
from harness.waiting import until

LEAVES_A_JOURNAL = """
import os, sqlite3
database = sqlite3.connect("runs.db", isolation_level=None)
database.execute("pragma journal_mode=wal")
database.execute("create table runs (value)")
database.execute("insert into runs values (-1)")
os._exit(0)
"""
ADDS_ROWS = """
import sqlite3
with sqlite3.connect("runs.db") as database:
    database.executemany("insert into runs values (?)", ([str(n) * 50] for n in range(1999)))
database.close()
"""
UNSEEDED = """
import random
from gate import gate

for step in range(300):
    if step == 144:
        gate()
    print(step, random.random(), flush=True)
"""


def count_rows(path):
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("pragma integrity_check").fetchone() == ("ok",)
        return database.execute("select count(*) from runs").fetchone()[0]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def make_database(lab):
    subprocess.run([sys.executable, "-c", LEAVES_A_JOURNAL], cwd=lab.project, check=True)
    assert (lab.project / "runs.db-wal").stat().st_size
    lab.write({"job.py": ADDS_ROWS})


def test_a_database_comes_back_without_its_old_journal_which_stays_recoverable(pool):
    make_database(pool)
    journal = (pool.project / "runs.db-wal").read_bytes()

    run = pool.admin.remote_run("job.py").finish()

    assert count_rows(pool.project / "runs.db") == 2000
    trash = Path(run.err.partition(" days in ")[2].splitlines()[0])
    assert (trash / "runs.db-wal").read_bytes() == journal


def test_a_database_that_both_sides_wrote_to_is_whole_twice(pool):
    make_database(pool)
    job = pool.admin.submit("job.py")
    local_edit = LEAVES_A_JOURNAL.replace("create table", "create table if not exists")
    subprocess.run([sys.executable, "-c", local_edit], cwd=pool.project, check=True)

    assert "none of job" in pool.admin.harvester("wait", job).finish().err

    assert count_rows(pool.project / "runs.db") == 2
    assert count_rows(pool.project / f"runs.harvester-{job}.db") == 2000


def test_files_under_home_come_back_in_a_folder_that_is_named(pool):
    script = "mkdir ~/out ~/.cache; echo 1 > ~/out/a; echo 2 > ~/.cache/b; echo 3 > ~/.dotfile"
    run = pool.admin.remote_run("sh", "-c", script).finish()
    home = f"home.harvester-{pool.job().id}"
    assert programs.files_in(pool.project) == {f"{home}/out/a": b"1\n", f"{home}/.dotfile": b"3\n"}
    assert f"under $HOME is in {home}" in run.err


def test_every_tasks_copy_survives_a_later_array(pool):
    pool.admin.remote_run("--array", "1-3", "sh", "-c", "echo first {} > result.txt").finish()
    pool.admin.remote_run("--array", "3", "sh", "-c", "echo second {} > result.txt").finish()
    pool.admin.remote_run("--array", "2-3", "sh", "-c", "echo third {} > result.txt").finish()
    kept = set(programs.files_in(pool.project).values())
    assert kept >= {b"first 1\n", b"first 2\n", b"first 3\n", b"third 2\n", b"third 3\n"}


@pytest.mark.full
def test_long_output_comes_back_whole_and_fills_no_daemons_memory(pool):
    run = pool.admin.remote_run("seq", "12000000").finish()
    assert run.out.count("\n") == 12_000_000 and run.out.endswith("\n12000000\n")
    for daemon in (pool.admin.daemon, pool.agents["a"].daemon):
        assert psutil.Process(daemon.process.pid).memory_info().rss < 100 << 20


@pytest.mark.parametrize("kind", [(), ("--array", "1")], ids=["single", "array"])
def test_a_job_that_prints_past_the_limit_fails_and_says_so(lab, kind):
    lab.server("a", "--max-disk", "20M")
    run = lab.admin.remote_run(*kind, "yes")
    assert run.code != 0 and "printed more than 20 MiB, which is the machine's max-disk" in run.err


@pytest.mark.full
def test_output_counts_against_the_quota_until_its_job_is_forgotten(bare_lab):
    lab = bare_lab
    lab.coordinator("--quota", "4M")
    lab.server("a")
    lab.admin.remote_run("head", "-c3000000", "/dev/zero").finish()
    lab.write({"data": os.urandom(2 << 20)})
    assert "would pass your quota" in lab.admin.remote_run("true").refusal()

    lab.admin.daemon.stop()
    lab.restart_coordinator()
    assert "would pass your quota" in lab.admin.remote_run("true").refusal()

    lab.admin.do("forget", "last")
    until(lambda: lab.admin.remote_run("true").code == 0, "the room to be free")


@pytest.mark.full
def test_lines_of_a_lost_run_are_cut_from_a_file_and_fail_a_pipe(bare_lab):
    lab = bare_lab
    lab.coordinator("--lost-after", "3s")
    first = lab.server("a", "--cpus", "2")
    programs.install(lab, UNSEEDED)
    command = ("--checkpoint", "off", "--env", "HOLD_ON=a", "job.py")
    to_a_file = lab.admin.remote_run(*command)
    to_a_pipe = lab.admin.start(
        "bash", "-o", "pipefail", "-c", '"$@" | cat', "-", BIN / "remote-run", *command
    )
    until(lambda: to_a_file.out.count("\n") == to_a_pipe.out.count("\n") == 144, "the first lines")

    first.daemon.stop(signal.SIGKILL)
    lab.server("b")

    assert to_a_pipe.code == 125
    piped_job = to_a_pipe.err.partition("`harvester logs ")[2].partition("`")[0]
    assert lab.admin.do("logs", piped_job).count("\n") == 300
    (other_job,) = {job["id"] for job in lab.admin.json("jobs")} - {piped_job}
    assert to_a_file.finish().out == lab.admin.do("logs", other_job)
    assert to_a_file.out.count("\n") == 300


@pytest.mark.full
def test_a_private_pools_result_is_kept_while_it_does_not_fit(bare_lab):
    lab = bare_lab
    user = Member(lab, "alone")
    disk = SmallDisk(lab, lab.project, "4m")
    (disk.path / "old").write_text("as it was")
    script = "echo changed > old; head -c 8000000 /dev/urandom > big"
    in_project = (*disk.enter, "env", "--chdir", lab.project)

    run = user.start(*in_project, BIN / "remote-run", "sh", "-c", script).finish(125)

    assert programs.files_in(disk.path) == {"old": b"as it was"}
    job = run.err.partition("`harvester fetch ")[2].split()[0]
    user.do("fetch", job, "--to", lab.root / "roomy")
    assert (lab.root / "roomy/big").stat().st_size == 8_000_000
    assert not list(user.folder.path.glob("kept/*"))


@pytest.mark.full
def test_a_private_pools_result_is_kept_until_a_conflict_is_resolved(bare_lab):
    user = Member(bare_lab, "alone")
    bare_lab.write({".harvesterignore": "result", "result": "mine", "old": ""})
    run = user.remote_run("sh", "-c", "printf job > result; rm old").finish()
    job = run.err.partition("`harvester wait ")[2].partition("`")[0]
    assert "none of job" in user.harvester("wait", job).finish().err

    (bare_lab.project / "result").unlink()
    user.do("wait", job)

    assert bare_lab.read("result") == "job" and not (bare_lab.project / "old").exists()
    assert not list(user.folder.path.glob("kept/*"))


@pytest.mark.full
def test_the_next_run_clears_what_a_killed_private_pool_left(bare_lab):
    user = Member(bare_lab, "alone")
    temporary = bare_lab.root / "temporary"
    temporary.mkdir()
    user.env["TMPDIR"] = str(temporary)
    killed = user.remote_run("sh", "-c", "echo ready; sleep 600")
    until(lambda: killed.out, "the job")
    daemons = psutil.Process(killed.process.pid).children()
    killed.stop(signal.SIGKILL)
    until(lambda: not any(map(is_alive, daemons)), "the private pool's daemons to stop")
    assert list(temporary.glob("harvester-pool-*"))

    user.remote_run("true").finish()

    assert not list(temporary.glob("harvester-pool-*"))


def test_the_next_run_clears_what_a_killed_wait_left(pool):
    user = pool.enrol("ada")
    user.behind_relay(bytes_per_s=1 << 20)
    job = user.submit("sh", "-c", "head -c 30000000 /dev/urandom > big")
    waiting = user.harvester("wait", job)
    until(lambda: list(pool.project.glob(".harvester-*.part/0")), "the download")
    waiting.stop(signal.SIGKILL)

    assert user.remote_run("ls", "-A").finish().out == ""
    assert not list(pool.project.iterdir())


@pytest.mark.full
def test_a_later_call_sees_what_other_workers_wrote_and_each_keeps_its_own_log(lab):
    lab.server("a", "--cpus", "2", "--share", f"{(shared := lab.shared_folder())}:rw")
    program = """
    import os, pathlib, sys, time
    import harvester

    def open_log():
        global log
        log = open("log.txt", "a", buffering=1)

    def step(stage, number):
        pathlib.Path(meeting_place, f"{stage}-{number}").touch()
        while len(list(pathlib.Path(meeting_place).glob(f"{stage}-*"))) < 2:
            time.sleep(0.01)
        seen = sorted(os.listdir("out"))
        pathlib.Path(f"out/{stage}-{number}").touch()
        print(stage, number, file=log)
        return seen

    meeting_place = sys.argv[1]
    os.mkdir("out")
    with harvester.Executor(2, initializer=open_log) as executor:
        for stage in "ab":
            print(*executor.map(step, stage * 2, range(2)))
    """
    lab.write({"main.py": program})

    run = lab.admin.start(sys.executable, "main.py", shared).finish()

    assert run.out == "[] []\n['a-0', 'a-1'] ['a-0', 'a-1']\n"
    logs = [log.read_text().splitlines() for log in lab.project.glob("log*.txt")]
    assert [len(lines) for lines in logs] == [2, 2]
    assert sorted(logs[0] + logs[1]) == ["a 0", "a 1", "b 0", "b 1"]
