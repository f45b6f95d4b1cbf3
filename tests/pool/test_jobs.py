"""remote-run's options, and the commands that tell of jobs."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness import programs
from harness.waiting import until


def test_a_job_gets_its_arguments_input_and_variables_and_nothing_else(pool):
    pool.write({"numbers": "1 2 3"})
    script = 'cat; printf "|%s" "$@" "$GIVEN" "$PASSED" "${KEPT-unset}" "$HARVESTER_MACHINE" "$HARVESTER_JOB"'
    options = ("--on", "*", "--stdin", "numbers", "--env", "GIVEN=a=b c", "--env", "PASSED")
    run = pool.admin.remote_run(
        *options, "sh", "-c", script, "-", "--cpus", "$x;", env={"PASSED": "p", "KEPT": "k"}
    )
    assert run.finish().out == f"1 2 3|--cpus|$x;|a=b c|p|unset|a|{pool.job().id}"

    piped = pool.admin.remote_run("--stdin", "-", "rev")
    piped.process.communicate(b"abc\n")
    assert piped.finish().out == "cba\n"


def test_exit_codes_are_the_jobs(pool):
    assert pool.admin.remote_run("sh", "-c", "exit 85").code == 85
    assert pool.admin.remote_run("sh", "-c", "kill -SEGV $$").code == 128 + signal.SIGSEGV
    missing = pool.admin.remote_run("no-such-program")
    assert missing.code == 127 and "no-such-program: not found" in missing.err


def test_what_outlives_the_main_process_gets_time_to_finish_and_is_then_killed(pool):
    run = pool.admin.remote_run("sh", "-c", "(sleep 0.2; echo late) & sleep 600 & echo early").finish()
    assert run.out == "early\nlate\n" and "killing the processes that the job left" in run.err
    assert not pool.guests()


@pytest.mark.full
def test_an_absurdly_deep_folder_does_not_wedge_the_agent(pool):
    script = "import os\nfor _ in range(1200): os.mkdir('d'); os.chdir('d')"
    pool.await_job(pool.admin.submit("python", "-c", script), "done")
    pool.admin.remote_run("true").finish()


@pytest.mark.full
def test_python_names_another_interpreter_and_it_can_still_be_saved(lab):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab.root / "bare"], check=True)
    programs.install(lab, programs.SAVABLE.replace('"starting"', "sys.prefix"))
    lab.server("a", "--share", lab.root / "bare")
    job = lab.admin.submit("--python", lab.root / "bare/bin/python", "--env", "HOLD_ON=a", "job.py")
    lab.await_output(job, "step 9")
    lab.server("b", "--share", lab.root / "bare")
    lab.admin.do("migrate", job)
    code, output, _ = programs.outcome(lab, job)
    assert (code, output.splitlines()[0]) == (7, str(lab.root / "bare"))
    assert lab.route(job) == [("a", "migrate"), ("b", "exit")]


def test_listings_have_the_promised_fields(pool):
    job = pool.admin.submit("--name", "trial", "sh", "-c", "echo out; echo err >&2; exit 3")
    pool.admin.harvester("wait", job).finish(3)

    shown = pool.admin.json("show", job)
    assert shown.items() >= {"id": job, "state": "failed", "exit_code": 3, "tasks": {"failed": 1}}.items()
    (attempt,) = shown["attempts"]
    assert attempt.items() >= {"machine": "a", "ended_by": "exit", "checkpoints": 0}.items()
    assert pool.admin.json("jobs") == [shown | {"events": None}] and pool.admin.json("show", "last") == shown
    assert (
        pool.admin.json("machines")[0].items()
        >= {"name": "a", "state": "available", "reason": "dedicated"}.items()
    )
    logs = pool.admin.harvester("logs", job).finish()
    assert (logs.out, logs.err) == ("out\n", "err\n")
    assert "failed (exit 3)" in pool.admin.do("jobs") and "trial" in pool.admin.do("show", job)
    assert "available" in pool.admin.do("machines")


def test_logs_follows_until_the_end(pool):
    programs.install(pool, programs.UNSAVABLE)
    logs = pool.admin.harvester("logs", "-f", pool.admin.submit("--env", "HOLD_ON=a", "job.py"))
    until(lambda: "step 9" in logs.out)
    assert [guest["job"] for guest in pool.agents["a"].json("status")["guests"]] == [pool.job().id]
    pool.open_gate(pool.agents["a"])
    assert logs.finish().out == programs.STEPS


@pytest.mark.full
def test_the_oldest_job_that_fits_is_placed_at_once(pool):
    pool.server("big", "--cpus", "4")
    programs.install(pool, programs.UNSAVABLE)
    holding = pool.admin.submit("--cpus", "3", "--env", "HOLD_ON=big", "job.py")
    pool.await_output(holding, "step 9")
    older, newer = (pool.admin.submit("--cpus", "4", "date", "+%s%N") for _ in range(2))
    for wish, machine in ((("--on", "big"), "big"), (("--require", "cpus < 2 and memory > 1M"), "a")):
        assert pool.admin.remote_run(*wish, "printenv", "HARVESTER_MACHINE").finish().out == f"{machine}\n"
    assert pool.admin.json("why", older)["machines"] == {
        "a": "needs 4 cpus, has 1",
        "big": "needs 4 cpus, has 1 free",
    }

    pool.open_gate(pool.agents["big"])

    assert int(programs.outcome(pool, older)[1]) < int(programs.outcome(pool, newer)[1])


def test_a_job_that_nothing_could_run_is_told_so_and_stays_queued(pool):
    for wish, told in (
        (("--memory", "64T"), "no machine has 64 TiB"),
        (("--on", "nowhere"), "no machine is called nowhere"),
        (("--require", "arch == 'vax'"), "--require"),
    ):
        assert told in pool.admin.remote_run("-d", *wish, "true").finish().err
        assert pool.job().state == "queued"
    run = pool.admin.remote_run("--cpus", "8", "true")
    until(lambda: "no machine has 8 cpus (the largest has 1); lower --cpus" in run.err)
    pool.server("big", "--cpus", "8")
    run.finish()


def test_a_queued_job_can_be_cancelled(lab):
    job = lab.admin.submit("true")
    assert "is cancelled" in lab.admin.harvester("cancel", job).finish().err
    assert lab.admin.harvester("wait", job).code == 125
    assert "no checkpoint or result" in lab.admin.harvester("fetch", job).refusal()


def test_time_ends_a_job_and_is_not_retried(pool):
    run = pool.admin.remote_run("--time", "1s", "--retries", "2", "sleep", "600").finish(137)
    assert "whole --time of 1s" in run.err and pool.route() == [("a", "time")]


def test_retries_run_a_failed_job_again(pool):
    pool.admin.remote_run("--retries", "2", "false").finish(1)
    assert pool.route() == [("a", "exit")] * 3

    marker = pool.shared_folder() / "tried"
    pool.agents["a"].daemon.stop()
    pool.server("b", "--share", f"{marker.parent}:rw")
    run = pool.admin.remote_run(
        "--retries", "5", "sh", "-c", f"test -e {marker} || ! touch {marker} && echo good"
    )
    assert run.finish().out == "good\n" and len(pool.route()) == 2


def test_a_closed_pipe_ends_the_job(pool):
    run = pool.admin.remote_run("sh", "-c", "while :; do echo line; sleep 0.05; done", stdout=subprocess.PIPE)
    assert run.process.stdout.readline() == b"line\n"
    run.process.stdout.close()
    assert run.code == 141 and pool.job().state == "cancelled"


@pytest.mark.full
def test_finished_jobs_and_their_chunks_are_collected(bare_lab):
    lab = bare_lab
    lab.coordinator("--keep-for", "4s")
    lab.write({"kept": "still needed"})
    waiting = lab.admin.submit("--on", "late", "cat", "kept")
    data = lab.admin.folder.path / "coordinator"
    needed = set(data.glob("chunks/*/*"))
    lab.server("a")
    lab.admin.remote_run("sh", "-c", "echo text; head -c 3000000 /dev/urandom > noise").finish()

    until(lambda: set(data.glob("chunks/*/*")) == needed and not os.listdir(data / "output"))

    assert [job["id"] for job in lab.admin.json("jobs")] == [waiting]
    assert not os.listdir(lab.agents["a"].folder.path / "agent/runs")
    attached = lab.admin.harvester("logs", "-f", waiting)
    lab.server("late")
    assert attached.finish().out == "still needed"


def test_control_characters_in_names_do_not_reach_a_terminal(pool):
    nasty = "x\x1b]0;title\x07\x9b2J\u202e\ny"
    run = pool.admin.remote_run("--name", nasty, "sh", "-c", 'touch "$0"; echo ready; sleep 600', nasty)
    until(lambda: run.out)
    views = [pool.admin.do(*args) for args in (["jobs"], ["jobs", "--json"], ["show", "last"])]
    views.append(pool.agents["a"].do("status"))
    run.stop(signal.SIGINT)
    for shown in (*views, run.err):
        assert "title" in shown and shown.replace("\n", "").isprintable()
    assert pool.admin.json("show", "last")["name"] == nasty
    assert "cannot be a name" in pool.agents["a"].harvester("agent", "--name", nasty).refusal()


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--cpu 2", "--cpus"),
        ("--cpus 0", "--cpus"),
        ("--memory lots", "512M"),
        ("--time 10", "30s"),
        ("--require gpu", "no 'gpu'"),
        ("--require __import__('os')", "not allowed"),
        ("--env UNSET_HERE", "not set"),
        ("--input absent", "no such file"),
        ("--stdin absent", "No such file"),
        ("--checkpoint-signal USR1", "needs --checkpoint files"),
        ("--checkpoint files --checkpoint-signal KILL", "not a signal"),
        ("-d", "harvester join"),
    ],
)
def test_a_mistyped_flag_gives_one_line(bare_lab, flags, told):
    run = bare_lab.admin.remote_run(*flags.split(), "true")
    assert told in run.refusal() and run.code == 125


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("jbos", "did you mean jobs?"),
        ("jobs", "no pool is joined"),
        ("status", "no agent is running"),
        ("pause soon", "not a duration"),
        ("join hv1_abc", "mistyped or cut short"),
        ("invite", "--role"),
        ("agent --idle-after 5", "--idle-after: '5' is not a duration"),
        ("agent --sensors x12", "did you mean x11?"),
        ("coordinator --listen nowhere:99999", "not an address"),
    ],
)
def test_a_mistyped_command_gives_one_line(bare_lab, command, told):
    assert told in bare_lab.admin.harvester(*command.split()).refusal()


def test_with_no_pool_the_job_runs_in_a_private_one_that_leaves_nothing(bare_lab):
    lab = bare_lab
    lab.write(
        {"click.py": "raise SystemExit('shadowed')", "job.py": "print(6 * 7); open('out', 'w').write('done')"}
    )
    (scratch := lab.root / "tmp").mkdir()
    run = lab.admin.remote_run("job.py", env={"TMPDIR": str(scratch)}).finish()
    assert (run.out, lab.read("out")) == ("42\n", "done") and "private pool" in run.err
    assert not os.listdir(scratch) and not lab.admin.folder.has_joined
    assert lab.admin.remote_run("--cpus", "9999", "true").code == 125


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_private_pool_does_not_outlive_its_command(bare_lab, number):
    run = bare_lab.admin.remote_run("sh", "-c", "echo ready; sleep 600", env={"TMPDIR": str(bare_lab.root)})
    until(lambda: run.out)
    family = psutil.Process(run.process.pid).children(recursive=True)
    run.stop(number)
    assert len(family) >= 4
    until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
