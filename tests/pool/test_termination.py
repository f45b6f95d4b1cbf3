"""A job that is cancelled or out of time gets SIGTERM, and a grace in which to write its files."""

import contextlib
import signal

import psutil
import pytest

from harness.waiting import until
from harvester.model import TERMINATION_GRACE_S

TRAPS = """
    import pathlib, signal, sys, time

    def leave(*_):
        time.sleep(float(sys.argv[2]))
        pathlib.Path("last").write_text("written")
        print("leaving")
        sys.exit(int(sys.argv[1]))

    signal.signal(signal.SIGTERM, leave)
    print("ready")
    while True:
        time.sleep(0.05)
"""
SHELL_TRAPS = "trap 'echo {} > last-{}; echo leaving; exit 0' TERM; echo ready; sleep 600 & wait"
CALLS = """
    import pathlib, signal, time
    import harvester

    def traps():
        def leave(*_):
            pathlib.Path("last").write_text("written")
            raise SystemExit(0)

        signal.signal(signal.SIGTERM, leave)
        time.sleep(600)

    with harvester.Executor(time="2s") as pool:
        print(type(pool.submit(traps).exception()).__name__, pathlib.Path("last").read_text())
        print(type(pool.submit(time.sleep, 600).exception()).__name__, pool.submit(abs, -1).result())
"""


def started(lab, *command, says="ready\n"):
    lab.write({"traps.py": TRAPS})
    run = lab.admin.remote_run(*command)
    until(lambda: says in run.out, "the job to set its trap")
    return run


@pytest.mark.parametrize(("flags", "code"), [((), 0), (("--checkpoint", "files"), 85)])
def test_a_cancelled_job_writes_its_files_and_exits_with_137_whatever_its_handler_does(pool, flags, code):
    run = started(pool, *flags, "traps.py", code, 0)
    pool.admin.do("cancel", "last")
    assert run.finish(137).out == "ready\nleaving\n"
    assert pool.read("last") == "written"
    assert pool.route() == [("a", "cancel")]


def test_a_job_that_is_out_of_time_writes_its_files_and_is_not_retried(pool):
    run = pool.admin.remote_run("--time", "2s", "--retries", "1", "sh", "-c", SHELL_TRAPS).finish(137)
    assert run.out == "ready\nleaving\n"
    assert pool.read("last-{}") == "{}\n"
    assert pool.route() == [("a", "time")]


@pytest.mark.full
def test_a_wrappers_child_has_its_grace_after_ctrl_c_has_ended_the_wrapper(pool):
    """The child takes longer than the processes that outlive a job's main one are otherwise given."""
    run = started(pool, "sh", "-c", "python traps.py 0 4; echo never")
    run.send(signal.SIGINT)
    assert run.finish(130).out == "ready\nleaving\n"
    assert pool.read("last") == "written"


@pytest.mark.full
def test_a_job_that_outstays_its_grace_is_killed(pool):
    run = started(pool, "traps.py", 0, 100 * TERMINATION_GRACE_S)
    pool.admin.do("cancel", "last")
    assert run.finish(137).out == "ready\n"
    assert not (pool.project / "last").exists()


def test_a_frozen_job_that_would_not_notice_the_signal_ends_without_a_turn(lab):
    agent = lab.run_agent(lab.enrol("a", "agent"), "--dedicated", "--save-after", "1h", "--grace", "2h")
    run = started(lab, "sh", "-c", "echo ready; sleep 600")
    agent.do("pause")
    lab.await_job("last", "suspended")
    lab.admin.do("cancel", "last")
    run.finish(137)


def test_a_frozen_job_that_traps_the_signal_gets_a_turn_for_it(pool):
    run = started(pool, "--checkpoint", "off", "traps.py", 0, 0)
    agent = pool.agents["a"]
    agent.do("pause")
    until(lambda: {each.status() for each in agent.guests()} == {psutil.STATUS_STOPPED}, "the freeze")
    pool.admin.do("cancel", "last")
    run.finish(137)
    assert pool.read("last") == "written"


def slow_last_task(count):
    """Of so many quick tasks, the last runs in a batch worker."""
    return "--array", f"1-{count}", "sh", "-c", f"[ {{}} = {count} ] || exit 0; {SHELL_TRAPS}"


@pytest.mark.parametrize("count", [1, 60])
def test_a_task_that_is_out_of_time_writes_its_files(pool, count):
    run = pool.admin.remote_run("--time", "2s", *slow_last_task(count))
    assert run.code != 0
    assert run.out == "ready\nleaving\n"
    assert pool.read(f"last-{count}") == f"{count}\n"


@pytest.mark.parametrize("count", [1, pytest.param(60, marks=pytest.mark.full)])
def test_a_cancelled_task_writes_its_files(pool, count):
    run = pool.admin.remote_run(*slow_last_task(count))
    until(lambda: any(map(is_sleeping, pool.guests())), "the last task")
    pool.admin.do("cancel", "last")
    run.finish(137)
    assert pool.read(f"last-{count}") == f"{count}\n"


def is_sleeping(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() == "sleep"
    return False


@pytest.mark.full
def test_a_call_that_is_out_of_time_writes_its_files_and_the_next_call_runs(pool):
    pool.write({"calls.py": CALLS})
    run = pool.admin.start("python", "calls.py").finish()
    assert run.out == "TimeoutError written\nTimeoutError 1\n"
