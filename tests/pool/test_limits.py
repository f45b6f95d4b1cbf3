"""Greedy guests, each bounded by its own script, beside a modest one that must not notice."""

import os

import pytest

from harness import programs
from harness.lab import BIN, WITH_OWN_MOUNTS, with_own_disk
from harness.waiting import until
from harvester_agent.runner import workspace

HOG = "import sys, time\nheld = b'x' * (int(sys.argv[1]) << 20)\ntime.sleep(3)\nprint('fed')"
SPAWNER = "for n in $(seq 100); do sleep 30 & done; wait"
FILLER = "echo small > note; head -c 95M /dev/zero > {}/filling; sleep 30"
WITHOUT_CGROUPS = (*WITH_OWN_MOUNTS, "sh", "-c")
WITHOUT_CGROUPS += ('mount -t tmpfs none /sys/fs/cgroup && exec "$@"', "sh", BIN / "harvester")


def beside_a_modest_guest(lab, *flags, **options):
    agent = lab.server("a", "--cpus", "2", *flags, **options)
    programs.install(lab, programs.UNSAVABLE, **{"hog.py": HOG})
    modest = lab.admin.submit("--env", "HOLD_ON=a", "job.py")
    lab.await_output(modest, "step 9")

    def is_unharmed():
        until(lambda: len(agent.guests()) == 1)
        lab.open_gate(agent)
        return programs.outcome(lab, modest)[:2] == (0, programs.STEPS) and lab.route(modest) == [
            ("a", "exit")
        ]

    return is_unharmed


@pytest.mark.parametrize("program", [(BIN / "harvester",), WITHOUT_CGROUPS], ids=["as found", "sampling"])
def test_a_memory_hog_fails_with_its_request_and_its_peak(lab, program):
    is_unharmed = beside_a_modest_guest(lab, program=program)
    run = lab.admin.remote_run("--memory", "50M", "hog.py", "400").finish(137)
    assert "asked for 50 MiB of memory and used " in run.err and not run.out and is_unharmed()
    assert program != WITHOUT_CGROUPS or "limits: by sampling" in lab.agents["a"].daemon.err


@pytest.mark.full
def test_a_job_that_stated_no_memory_is_queued_again_with_more_up_to_the_largest_machine(lab):
    is_unharmed = beside_a_modest_guest(lab, "--memory", "200M")
    lab.server("large", "--memory", "600M")
    lab.admin.do("drain", "large")
    run = lab.admin.remote_run("hog.py", "300")
    until(lambda: "outgrew a at" in run.err)
    lab.admin.do("drain", "large", "--undo")
    assert run.finish().out == "fed\n" and lab.route() == [("a", "outgrew"), ("large", "exit")]

    assert "the largest machine lends 600 MiB" in lab.admin.remote_run("hog.py", "700").finish(125).err
    assert is_unharmed()


@pytest.mark.full
def test_a_process_spawner_fails(lab):
    is_unharmed = beside_a_modest_guest(lab, "--max-processes", "20")
    assert "over the limit of 20" in lab.admin.remote_run("sh", "-c", SPAWNER).finish(137).err
    assert is_unharmed()


@pytest.mark.full
@pytest.mark.parametrize("folder", [".", "/tmp", pytest.param("/dev/shm", marks=pytest.mark.full)])
def test_a_disk_filler_fails_and_its_small_files_come_back(lab, folder):
    is_unharmed = beside_a_modest_guest(
        lab, "--max-disk", "30M", program=with_own_disk(workspace.ROOT, "200m")
    )
    run = lab.admin.remote_run("sh", "-c", FILLER.format(folder)).finish(137)
    assert "over the limit of 30 MiB" in run.err and lab.read("note") == "small\n"
    assert not (lab.project / "filling").exists() and is_unharmed()


def test_deleted_files_that_are_held_open_count_as_disk(lab):
    lab.server("a", "--max-disk", "30M", program=with_own_disk(workspace.ROOT, "200m"))
    run = lab.admin.remote_run("sh", "-c", "exec > gone; rm gone; head -c 95M /dev/zero; sleep 30")
    assert "over the limit of 30 MiB" in run.finish(137).err


@pytest.mark.full
def test_the_owners_reserve_of_disk_is_kept(lab):
    is_unharmed = beside_a_modest_guest(lab, program=with_own_disk(workspace.ROOT, "100m"))
    run = lab.admin.remote_run("sh", "-c", FILLER.format("."))
    until(lambda: "down to the owner's reserve" in run.err)
    assert is_unharmed()


@pytest.mark.full
@pytest.mark.parametrize("count", [1, 60])
def test_what_ends_on_a_full_disk_is_done_again_though_it_exits_with_0(lab, count):
    """The last task fills the disk and ends between two samples. Of many, it runs in a batch worker."""
    agent = lab.server("a", "--cpus", "1", program=with_own_disk(workspace.ROOT, "8m"))
    script = (
        f'[ "$HARVESTER_MACHINE {{}}" = "a {count}" ] && cat /dev/zero > /tmp/filling; echo {{}} > {{}}; true'
    )
    run = lab.admin.remote_run("--array", f"1-{count}", "sh", "-c", script)
    until(lambda: run.process.poll() is not None or "ended: fault" in agent.daemon.err)
    lab.server("b")
    run.finish()
    assert [lab.read(str(n)) for n in range(1, count + 1)] == [f"{n}\n" for n in range(1, count + 1)]


@pytest.mark.full
def test_a_user_over_their_quota_is_refused_at_once_and_can_free_it(bare_lab):
    lab = bare_lab
    lab.coordinator("--quota", "5M")
    lab.server("a")
    ada, bob = lab.enrol("ada"), lab.enrol("bob")
    relay = ada.behind_relay()
    lab.write({"data": os.urandom(3 << 20)})
    ada.remote_run("true").finish()
    lab.write({"data": os.urandom(3 << 20)})

    assert "3 MiB more would pass your quota of 5 MiB" in ada.remote_run("true").refusal()
    assert relay.bytes_up < 4 << 20
    bob.remote_run("true").finish()
    ada.do("forget", "last")
    until(lambda: ada.remote_run("true").code == 0)
    assert "has not ended" in ada.harvester("forget", ada.submit("sleep", "600")).refusal()


def test_a_job_that_needs_gpus_that_nobody_has_is_told_so(pool):
    assert "no machine has 999 GPUs" in pool.admin.remote_run("-d", "--gpus", "999", "true").finish().err
    assert pool.admin.remote_run("printenv", "CUDA_VISIBLE_DEVICES").finish().out == "\n"
