"""A job that may have lost a write to a full disk runs again, even if the disk has room when it ends."""

import pytest

from harness.lab import with_own_disk
from harness.waiting import until
from harvester_agent.metrics.full_disk import Trend
from harvester_agent.runner import workspace

CARELESS = """
    import contextlib, os, sys, time

    def work(name, megabytes):
        with contextlib.suppress(OSError), open("/tmp/filling", "wb", buffering=0) as file:
            for _ in range(megabytes if os.environ["HARVESTER_MACHINE"] == "a" else 0):
                file.write(bytes(1 << 20))
        with contextlib.suppress(OSError), open(name, "wb", buffering=0) as file:
            file.write(b"whole")
        time.sleep(0.3)  # This disk is so small that it fills within one turn of a busy scheduler.
        os.unlink("/tmp/filling")

    if __name__ == "__main__":
        work("result", int(sys.argv[1]))
"""
CALLS = """
    import careless, harvester
    with harvester.Executor() as pool:
        pool.submit(careless.work, "result", 100).result()
"""
LAST_FILLS = """
    [ {} = 60 ] || exit 0
    [ $HARVESTER_MACHINE = a ] && cat /dev/zero > /tmp/f
    printf whole > result
    sleep 0.3
    rm -f /tmp/f
"""
MIB = 1 << 20


@pytest.fixture
def small(lab):
    lab.server("a", program=with_own_disk(workspace.ROOT, "32m"))
    lab.write({"careless.py": CARELESS, "calls.py": CALLS})
    return lab


@pytest.mark.parametrize(
    "command",
    [
        ("remote-run", "careless.py", 100),
        ("remote-run", "--array", "1-60", "sh", "-c", LAST_FILLS),
        ("python", "calls.py"),
    ],
    ids=["job", "batch_worker", "executor"],
)
def test_what_fills_the_disk_and_frees_it_again_is_done_elsewhere(small, command):
    run = small.admin.start(*command)
    log = small.agents["a"].daemon
    until(lambda: run.process.poll() is not None or "ended: fault" in log.err, "the first attempt to end")
    small.server("b")
    run.finish()
    assert small.read("result") == "whole"
    assert "ended: fault" in log.err


def test_a_job_that_leaves_room_runs_once(small):
    small.admin.remote_run("careless.py", 4).finish()
    assert small.route() == [("a", "exit")]


def judge(*readings):
    trend = Trend()
    for milliseconds, room_mib in readings:
        trend.note(milliseconds / 1000, room_mib * MIB)
    return trend.was_full


def test_a_late_reading_that_could_have_missed_a_full_disk_counts_as_one():
    filling = (0, 30), (4, 26)
    assert judge(*filling, (100, 30))
    assert not judge(*filling, (7, 30))
    assert not judge(*filling, (100, 5), (101, 5), (200, 30))


def test_readings_come_faster_as_the_room_shrinks():
    pauses = [Trend().note(0, room_mib * MIB) for room_mib in (100_000, 1000, 10)]
    assert pauses[0] > 5 * pauses[1] > 100 * pauses[2]
