"""Data that a machine keeps for later jobs: inputs, checkpoints and downloads, in real pools."""

import hashlib
import os
import signal

import pytest

from harness import programs
from harness.lab import with_own_disk
from harness.waiting import until

MIB = 1 << 20
MODEL = "$HOME/.cache/huggingface/hub/models--tiny"
DOWNLOAD = (
    f"cat {MODEL}/weights 2>/dev/null || {{ mkdir -p {MODEL}; echo kept > {MODEL}/weights; echo new; }}"
)


def server(lab, name, *flags, **options):
    relay = (agent := lab.enrol(name, "agent")).behind_relay()
    lab.run_agent(agent, "--dedicated", "--save-after", "0", *flags, **options)
    return agent, relay


def write_data(lab, size_bytes):
    """Returns what `sha1sum data` prints."""
    lab.write({"data": (data := os.urandom(size_bytes))})
    return f"{hashlib.sha1(data).hexdigest()}  data\n"


def cached_bytes(agent):
    return sum(path.stat().st_size for path in agent.folder.path.glob("agent/data/*/**/*") if path.is_file())


def await_no_attempts(agent):
    until(lambda: not os.listdir(agent.folder.path / "agent/runs"), "the agent to clear up")


def test_a_job_goes_to_the_machine_that_has_its_data_and_fetches_none_of_it(lab):
    server(lab, "roomy", "--cpus", "2")
    _, relay = server(lab, "holder")
    printed = write_data(lab, 8 * MIB)
    assert lab.admin.remote_run("--on", "holder", "sha1sum", "data").finish().out == printed
    fetched = relay.bytes_down
    lab.write({"job.sh": "sha1sum data"})
    assert lab.admin.remote_run("sh", "job.sh").finish().out == printed
    assert lab.route() == [("holder", "exit")] and relay.bytes_down - fetched < MIB // 8 < fetched


@pytest.mark.full
def test_the_cache_outlives_a_crash_serves_no_other_user_and_is_emptied_by_the_owner(lab):
    agent, relay = server(lab, "a")
    printed = write_data(lab, 8 * MIB)

    def mebibytes_fetched(user=lab.admin):
        before = relay.bytes_down
        assert user.remote_run("sha1sum", "data").finish().out == printed
        await_no_attempts(agent)
        return (relay.bytes_down - before) // MIB

    assert mebibytes_fetched() == 8
    agent.daemon.stop(signal.SIGKILL)
    agent.start_daemon()
    assert mebibytes_fetched() == 0
    for path in agent.folder.path.glob("agent/data/*/**/*"):
        if path.is_file() and path.stat().st_size >= MIB:
            with open(path, "r+b") as file:
                file.write(b"damage")
    assert [mebibytes_fetched(), mebibytes_fetched(), mebibytes_fetched(lab.enrol("bob"))] == [8, 0, 8]
    agent.do("clear")
    until(lambda: os.listdir(agent.folder.path / "agent/data") == ["hints.json"], "an empty cache")


@pytest.mark.full
def test_an_array_fetches_its_dataset_once_and_no_item_sees_anothers_change(lab):
    _, relay = server(lab, "a", "--cpus", "2")
    printed = write_data(lab, 16 * MIB)
    lab.write({"job.sh": "sha1sum data; cp -p data copy; echo spoiled >> data; rm copy"})
    job = lab.admin.submit("--array", "1-8", "sh", "job.sh")
    lab.await_job(job, "done")
    assert lab.admin.do("logs", job).count(printed) == 8 and relay.bytes_down < 17 * MIB


@pytest.mark.full
def test_the_cache_makes_way_on_a_small_disk(lab):
    agent = lab.enrol("a", "agent")
    lab.run_agent(agent, "--dedicated", program=with_own_disk(agent.folder.path / "agent", "48m"))
    for _ in range(5):
        printed = write_data(lab, 16 * MIB)
        assert lab.admin.remote_run("sha1sum", "data").finish().out == printed
        assert lab.route() == [("a", "exit")]
    agent.daemon.stop()


@pytest.mark.full
def test_downloads_are_kept_for_their_user_unless_their_job_was_killed(pool):
    def run(script, user=pool.admin, code=0):
        return user.remote_run("sh", "-c", script).finish(code).out

    assert run(f"{DOWNLOAD}; kill -9 $$", code=137) == "new\n"
    assert run(f"{DOWNLOAD}; exit 1", code=1) == "new\n"
    assert [run(DOWNLOAD), run(DOWNLOAD, pool.enrol("bob"))] == ["kept\n", "new\n"]
    assert not os.listdir(pool.project)


@pytest.mark.full
def test_the_items_of_an_array_download_once(pool):
    pool.write({"job.sh": f"{DOWNLOAD}; ls -A ~/.cache; touch ~/.cache/other; echo $$ > job.sh"})
    job = pool.admin.submit("--array", "1-30", "sh", "job.sh")
    pool.await_job(job, "done")
    output = pool.admin.do("logs", job)
    assert (output.count("new\n"), output.count("kept\n"), output.count("other")) == (1, 29, 0)
    await_no_attempts(pool.agents["a"])
    assert pool.admin.remote_run("sh", "-c", DOWNLOAD).finish().out == "kept\n"


@pytest.mark.full
def test_downloads_move_with_their_job_and_stay_on_both_machines(lab):
    lab.server("first")
    assert lab.admin.remote_run("sh", "-c", DOWNLOAD).finish().out == "new\n"
    script = f"""
        import os
        from gate import gate
        path = os.path.expandvars("{MODEL}/weights")
        print(os.path.exists(path))
        gate()
        print(open(path).read(), end="")
    """
    programs.install(lab, script)
    job = lab.admin.submit("--env", "HOLD_ON=first", "job.py")
    lab.await_output(job, "True")
    lab.server("second")
    lab.admin.do("migrate", job)
    assert programs.outcome(lab, job)[:2] == (0, "True\nkept\n")
    for machine in ("first", "second"):
        assert lab.admin.remote_run("--on", machine, "sh", "-c", DOWNLOAD).finish().out == "kept\n"
