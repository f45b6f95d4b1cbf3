"""The memory and the time that saving takes do not count against a job."""

import pytest

from harness import programs
from harness.lab import BIN
from harness.waiting import until
from pool.test_limits import WITHOUT_CGROUPS

POINTS = """
    import os, sys, time

    class Point:
        def __init__(self, number):
            self.x, self.y = number, number / 2

    points = [Point(number) for number in range(100_000)]
    print("ready")
    {declare}
    while not os.path.exists(os.environ["TMPDIR"] + "/go"):
        time.sleep(0.05)
        {safepoint}
    held = b"x" * (int(sys.argv[1]) << 20)
    time.sleep(1 if len(held) == 0 else 600)
    print("finished")
"""
BY_FRAMES = POINTS.format(declare="", safepoint="")
BY_STATE = POINTS.format(
    declare="import harvester; harvester.state(points=points)", safepoint="harvester.safepoint()"
)
SLOW_TO_SAVE = """
    import harvester, time

    class Slow:
        def __reduce__(self):
            time.sleep(5)
            return Slow, ()

    state = harvester.state(slow=Slow(), step=0)
    while state.step < 10:
        state.step += 1
        time.sleep(0.1)
        if state.step == 8:
            harvester.safepoint()
"""
BY_FILES = """
    import os, signal, sys, time

    def save(*_):
        copy = b"x" * (120 << 20)
        time.sleep(1.5)
        if sys.argv[1] == "saves":
            open("saved", "w").close()
            sys.exit(85)
        time.sleep(600)

    signal.signal(signal.SIGTERM, save)
    while not os.path.exists("saved"):
        time.sleep(0.05)
"""


def saved_once(lab, script, method, *, then_takes_mib=0):
    """The job itself uses about 30 MiB."""
    lab.write({"job.py": script})
    flags = (*programs.flags_for(method), "--memory", "44M", "--checkpoint-every", "3s")
    run = lab.admin.remote_run(*flags, "job.py", then_takes_mib)
    until(lambda: run.out, "the job to start")
    until(lambda: run.process.poll() is not None or lab.job().attempts[-1].checkpoints, "a checkpoint")
    assert run.process.poll() is None, run.err
    assert lab.job().checkpoint_method == method
    return run


@pytest.mark.parametrize("method", ["process", "frames", "state"])
@pytest.mark.full
def test_many_small_objects_are_saved_and_moved_within_the_jobs_own_memory(pool, method):
    run = saved_once(pool, BY_STATE if method == "state" else BY_FRAMES, method)
    pool.server("b")
    pool.admin.do("migrate", "last", "--to", "b", "--migrate", "disk")
    until(lambda: pool.job().moves and pool.job().attempts[-1].checkpoints, "a checkpoint after the move")
    pool.open_gate(pool.agents["b"])
    assert run.finish().out == "ready\nfinished\n"
    assert pool.route() == [("a", "migrate"), ("b", "exit")]


@pytest.mark.parametrize("method", ["process", "frames"])
@pytest.mark.parametrize("program", [(BIN / "harvester",), WITHOUT_CGROUPS])
@pytest.mark.full
def test_a_job_that_goes_over_its_memory_after_a_checkpoint_still_fails(lab, program, method):
    agent = lab.server("a", program=program)
    run = saved_once(lab, BY_FRAMES, method, then_takes_mib=40)
    lab.open_gate(agent)
    assert "asked for 44 MiB of memory" in run.finish(137).err


@pytest.mark.full
@pytest.mark.parametrize(
    ("behaviour", "code"), [("saves", 0), pytest.param("hangs", 137, marks=pytest.mark.full)]
)
def test_a_program_may_go_over_its_memory_to_save_itself_but_only_for_the_save_limit(lab, behaviour, code):
    lab.server("a", "--save-limit", "8s")
    lab.write({"job.py": BY_FILES})
    flags = ("--memory", "32M", "--checkpoint", "files", "--checkpoint-every", "3s")
    lab.admin.remote_run(*flags, "job.py", behaviour).finish(code)
    assert lab.route() == [("a", "memory" if code else "exit")]


@pytest.mark.full
def test_a_save_that_needs_more_than_the_machine_lends_is_given_up_and_the_job_runs_on(lab):
    agent = lab.server("a", "--memory", "80M")
    lab.write({"job.py": BY_FRAMES.replace("100_000", "200_000")})
    run = lab.admin.remote_run(*programs.BY_FRAMES_OR_STATE, "--checkpoint-every", "3s", "job.py", 0)
    until(lambda: "more memory than its machine can spare" in agent.daemon.err, "the save to be given up")
    lab.open_gate(agent)
    assert run.finish().out == "ready\nfinished\n"
    assert lab.route() == [("a", "exit")]


@pytest.mark.full
def test_the_time_that_a_save_takes_is_not_part_of_the_time_limit(pool):
    pool.write({"job.py": SLOW_TO_SAVE})
    pool.admin.remote_run(
        *programs.BY_FRAMES_OR_STATE, "--time", "5s", "--checkpoint-every", "100ms", "job.py"
    ).finish()
    assert pool.job().attempts[-1].checkpoints == 1
