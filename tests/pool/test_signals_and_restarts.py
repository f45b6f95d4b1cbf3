"""Real jobs that are signalled, are warned of their time limit, and start again by their own wish."""

import secrets

import pytest

from harness.waiting import until
from harvester.model import JobSpec, Signal, SignalTarget, TimeWarning
from harvester.protocol import messages
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import digest_of

pytestmark = pytest.mark.full

FAMILY = """
import os, signal, time

def listen(name):
    for each in ("SIGUSR1", "SIGUSR2", "SIGHUP"):
        signal.signal(getattr(signal, each), lambda *_, each=each: os.write(1, f"{name} {each}\\n".encode()))
    os.write(1, f"{name} ready\\n".encode())
    while True:
        time.sleep(0.05)

if os.fork() == 0:
    listen("child")
if os.fork() == 0:
    os.setpgid(0, 0)
    listen("step")
listen("main")
"""


def submit(lab, *command, **options):
    """No option of `remote-run` gives these fields, so the job is submitted by hand."""
    chunks = []
    inputs = manifest.dump(manifest.Manifest(), lambda data: chunks.append(data) or digest_of(data))
    lab.admin.ask(messages.PutChunks(None, chunks), messages.Reply)
    spec = JobSpec(command, inputs, folder=str(lab.project), **options)
    return lab.admin.ask(messages.Submit(secrets.token_hex(16), spec), messages.Submitted).job


def send(lab, job, name, target):
    lab.admin.ask(messages.SendSignal(job, secrets.token_hex(8), Signal(name, target)), messages.Done)


@pytest.mark.parametrize("saving", ["process", "off"])
def test_each_target_gets_its_signal_and_the_warning_comes_once_over_a_move(pool, saving):
    warning = TimeWarning(Signal("SIGUSR1", SignalTarget.MAIN), 580)
    job = submit(pool, "python", "-c", FAMILY, time_s=600, time_warning=warning, saving=saving)
    logs = pool.admin.harvester("logs", "-f", job)
    until(lambda: "main SIGUSR1" in logs.out and logs.out.count("ready") == 3, "the warning")
    if saving == "process":
        pool.server("b")
        pool.admin.do("migrate", job, "--to", "b")
    send(pool, job, "SIGUSR2", SignalTarget.STEPS)
    send(pool, job, "SIGHUP", SignalTarget.ALL)
    until(lambda: logs.out.count("SIGHUP") == 3 and "SIGUSR2" in logs.out, "the signals")
    pool.admin.do("cancel", job)
    heard = sorted(line for line in pool.admin.do("logs", job).splitlines() if "SIG" in line)
    assert heard == ["child SIGHUP", "main SIGHUP", "main SIGUSR1", "step SIGHUP", "step SIGUSR2"]


def test_a_job_runs_again_among_its_files_after_its_restart_code_and_still_moves_as_processes(pool):
    script = """
        echo run >> runs
        echo "run $(wc -l < runs)"
        [ "$(wc -l < runs)" -lt 3 ] && exit 85
        trap 'exit 0' USR1
        echo waiting
        while :; do sleep 0.1; done
    """
    job = submit(pool, "sh", "-c", script, restart_code=85)
    pool.await_output(job, "waiting")
    pool.server("b")
    pool.admin.do("migrate", job, "--to", "b")
    send(pool, job, "SIGUSR1", SignalTarget.MAIN)
    pool.admin.do("wait", job)
    assert pool.admin.do("logs", job) == "run 1\nrun 2\nrun 3\nwaiting\n"
    assert pool.read("runs") == "run\n" * 3
    assert pool.route(job) == [("a", "exit"), ("a", "exit"), ("a", "migrate"), ("b", "exit")]


def test_a_job_that_asks_starts_again_whether_or_not_it_exits(pool):
    script = """
        echo "${HARVESTER_RESTARTS-unset}" >> counts
        [ "$HARVESTER_RESTARTS" = 2 ] && exit 0
        touch "$HARVESTER_RESTART_FILE"
        [ "$HARVESTER_RESTARTS" = 1 ] && exit 255
        sleep 600
    """
    pool.admin.do("wait", submit(pool, "sh", "-c", script, may_ask_to_restart=True))
    assert pool.read("counts") == "unset\n1\n2\n"


def test_single_tasks_are_cancelled_from_the_command_line(pool):
    job = pool.admin.submit("--array", "1-3", "sh", "-c", "[ {} = 2 ] || sleep 600")
    pool.await_job(job, "running")
    assert "not a number or a range" in pool.admin.harvester("cancel", job, "--task", "x").finish(2).err
    pool.admin.do("cancel", job, "--task", "1,3")
    assert pool.await_job(job, "cancelled").tasks == {"cancelled": 2, "done": 1}
    assert "1 done, 2 cancelled" in pool.admin.harvester("wait", job).finish(137).err
