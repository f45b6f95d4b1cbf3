"""`harvester submit`, as a user runs it."""

import json
import signal

import pytest

from harness.lab import Member
from harness.waiting import until

SUBMIT_FILE = "executable = job.sh\noutput = out\nerror = err\n{}\nqueue\n"


def test_a_dry_run_needs_no_pool_and_shows_no_secret(bare_lab):
    bare_lab.write({"job.sh": "#!/bin/sh\n#SBATCH --mem=500 --array=1-9 -A lab\ncat ../homes\n"})
    user = Member(bare_lab, "user")
    shown = user.harvester("submit", "--dry-run", "job.sh", "-x", env={"TOKEN": "s3cret"}).finish()
    assert "500 MiB" in shown.out and "slurm-1_9.out" in shown.out and "--account=lab" in shown.err
    data = user.harvester("submit", "--dry-run", "--json", "job.sh", env={"TOKEN": "s3cret"}).finish().out
    (job,) = json.loads(data)["jobs"]
    assert [task["task"] for task in job["tasks"]] == list(range(1, 10))
    assert "TOKEN" in job["passed_on"] and "s3cret" not in data + shown.out


@pytest.mark.full
def test_without_a_pool_each_run_has_a_log_of_its_own_and_the_jobs_exit_code(bare_lab):
    lab = bare_lab
    lab.write(
        {"run/job.sh": "#!/bin/sh\ncd ~/project/run; cat ../data/x; echo $1 >&2; exit 3\n", "data/x": "x\n"}
    )
    user = Member(lab, "user")
    options = {"cwd": lab.project / "run", "env": {"HOME": str(lab.root)}}
    for word in ("first", "second"):
        user.harvester("submit", "job.sh", word, **options).finish(3)
    assert (lab.read("run/slurm-1.out"), lab.read("run/slurm-2.out")) == ("x\nfirst\n", "x\nsecond\n")
    assert "needs a pool" in user.harvester("submit", "-d", "job.sh", **options).finish(125).err


@pytest.mark.full
def test_a_script_runs_from_a_home_folder_and_logs_by_a_far_path(pool):
    log = pool.root / "far/log"
    log.parent.mkdir()
    script = f"#!/bin/sh\n#SBATCH -o {log}\ncd ~/work; cp in out; ls ..; echo >> ../job.sh\n"
    pool.write({"job.sh": script, "work/in": "in", "private": ""})
    pool.admin.harvester("submit", "job.sh", env={"HOME": str(pool.project)}).finish()
    assert log.read_text().split() == ["job.sh", "work"]
    assert (pool.read("work/out"), pool.read("job.sh")) == ("in", script)


@pytest.mark.full
def test_detached_tasks_that_share_a_log_lose_no_line_and_leave_no_copies(pool):
    pool.write({"job.sh": "#!/bin/sh\n#SBATCH -o all --open-mode=append -a 1-8\necho $SLURM_ARRAY_TASK_ID\n"})
    job = pool.admin.do("submit", "-d", "job.sh")
    pool.admin.do("wait", job.strip())
    assert sorted(pool.read("all").split()) == list("12345678")
    assert sorted(path.name for path in pool.project.iterdir()) == ["all", "job.sh"]


@pytest.mark.full
def test_a_job_that_asks_to_start_again_finds_its_scratch_files(pool):
    script = "#!/bin/sh\necho run; echo . >> count; [ $(wc -l < count) = 3 ] || exit 85\n"
    pool.write({"job.sh": script, "job.sub": SUBMIT_FILE.format("checkpoint_exit_code = 85")})
    pool.admin.do("submit", "job.sub")
    assert (pool.read("count"), pool.read("out")) == (".\n" * 3, "run\n" * 3)


@pytest.mark.full
def test_ctrl_c_cancels_the_job_and_keeps_its_log(pool):
    pool.write({"job.sh": "#!/bin/sh\n#SBATCH -o log\necho begun; sleep 600\n"})
    run = pool.admin.harvester("submit", "job.sh")
    until(lambda: (pool.project / "log").exists() and pool.read("log"), "the log")
    assert run.stop(signal.SIGINT) == 130
    assert pool.job().state == "cancelled" and pool.read("log").startswith("begun\n")


@pytest.mark.full
def test_fetch_leaves_out_the_script_as_it_was_rewritten(pool):
    pool.write({"job.sh": b"#!/bin/sh\r\necho made > result\r\n", "job.sub": SUBMIT_FILE.format("")})
    pool.admin.do("submit", "job.sub")
    pool.admin.do("fetch", "last", "--to", "copy")
    assert pool.read("copy/result") == "made\n"
    assert not (pool.project / "copy/job.sh").exists()
