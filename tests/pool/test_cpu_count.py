"""A job sees as many cpus as it asked for, and guests spread over the cores."""

import os

import pytest

from harness.waiting import until

CORES = sorted(os.sched_getaffinity(0))
COUNTS = """
    import multiprocessing, os, subprocess

    def counts():
        with multiprocessing.Pool() as pool:
            workers = len(multiprocessing.active_children())
        nproc = subprocess.check_output(["env", "-i", "nproc"], text=True).strip()
        affinity = len(os.sched_getaffinity(0))
        return workers, os.cpu_count(), affinity, int(nproc), int(os.environ["GOMAXPROCS"])
"""


@pytest.fixture
def two_cpus(lab):
    assert len(CORES) >= 2, "these tests need two cores"
    lab.server("a", "--cpus", "2")
    return lab


@pytest.mark.parametrize("cpus", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_script_and_a_call_count_the_cpus_that_they_asked_for(two_cpus, cpus):
    calls = f"""
        import harvester, counts
        with harvester.Executor(cpus={cpus}) as pool:
            print(pool.submit(counts.counts).result())
    """
    two_cpus.write(
        {"counts.py": COUNTS, "job.py": "import counts; print(counts.counts())", "calls.py": calls}
    )
    assert two_cpus.admin.remote_run("--cpus", cpus, "job.py").finish().out == f"{(cpus,) * 5}\n"
    assert two_cpus.admin.start("python", "calls.py").finish().out == f"{(cpus,) * 5}\n"


def test_tasks_in_shifts_are_pinned_from_their_start(two_cpus):
    assert two_cpus.admin.remote_run("--array", "1-40", "env", "-i", "nproc").finish().out == "1\n" * 40


def test_a_guest_that_raises_its_own_affinity_is_pinned_again(two_cpus):
    everywhere = ",".join(map(str, CORES))
    job = two_cpus.admin.submit("taskset", "-c", everywhere, "sh", "-c", "echo ready; exec sleep 600")
    two_cpus.await_output(job, "ready")
    until(lambda: [len(guest.cpu_affinity()) for guest in two_cpus.guests()] == [1], "the guest to be pinned")
