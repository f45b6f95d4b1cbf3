"""Data that a machine keeps for later jobs: inputs, checkpoints and downloads, in real pools."""

import hashlib
import os
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import programs
from harness.lab import BIN, with_own_disk
from harness.verifying import SCIENCE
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


@pytest.mark.full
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


def server_on_a_disk_of_its_own(lab, make_file_system):
    """Its own folder and its workspaces are two mounts of one new disk, as they are under systemd."""
    agent = lab.enrol("a", "agent")
    for folder in (disk := lab.root / "disk", own := agent.folder.path / "agent"):
        folder.mkdir(exist_ok=True)
    with open(image := lab.root / "disk.img", "wb") as file:
        file.truncate(512 * MIB)
    subprocess.run([f"/usr/sbin/{make_file_system}", "-q", image], check=True)
    mount = f"""mount -o loop {image} {disk} && mkdir {disk}/own {disk}/tmp &&
        mount --bind {disk}/own {own} && mount --bind {disk}/tmp /var/tmp && exec "$@" """
    program = ("unshare", "--mount", "sh", "-c", mount, "sh", BIN / "harvester")
    return lab.run_agent(agent, "--dedicated", "--cpus", "2", program=program)


@pytest.mark.full
def test_with_reflinks_jobs_that_run_at_once_share_an_inputs_blocks_and_not_their_changes(lab):
    server_on_a_disk_of_its_own(lab, "mkfs.xfs")
    printed = write_data(lab, 8 * MIB)
    look = "/usr/sbin/filefrag -v data | grep -q shared && sha1sum data"
    job = lab.admin.submit("sh", "-c", f"{look}; echo spoiled 1<> data; echo ready; sleep 600")
    lab.await_output(job, f"{printed}ready")
    assert lab.admin.remote_run("sh", "-c", look).finish().out == printed


@pytest.mark.full
def test_an_input_is_handed_on_although_the_agents_folder_is_another_mount(lab):
    agent = server_on_a_disk_of_its_own(lab, "mkfs.ext4")
    printed = write_data(lab, 8 * MIB)
    look = "stat --format '%i %w' data; sha1sum data"  # These are its inode and its date of birth.
    first, second = (lab.admin.remote_run("sh", "-c", look).finish().out for _ in range(2))
    assert first == second and first.endswith(printed)
    agent.daemon.stop()


WEIGHTS = os.urandom(MIB)


class ModelHub(BaseHTTPRequestHandler):
    """Serves the same weights at every path, with the headers that `huggingface_hub` asks for."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(WEIGHTS)))
        self.send_header("ETag", f'"{hashlib.sha256(WEIGHTS).hexdigest()}"')
        self.send_header("X-Repo-Commit", "1" * 40)
        self.end_headers()

    def do_GET(self):
        self.server.downloads.append(self.path)
        self.do_HEAD()
        self.wfile.write(WEIGHTS)


HUGGING_FACE = """
import huggingface_hub
path = huggingface_hub.hf_hub_download("lab/tiny", "weights.bin")
"""
TORCH = """
import os, torch
torch.load = lambda path, **_: path
path = torch.hub.load_state_dict_from_url(os.environ["HF_ENDPOINT"] + "/weights.bin", progress=False)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    ("python", "script"),
    [(SCIENCE.parents[2] / "model-hub/bin/python", HUGGING_FACE), (SCIENCE, TORCH)],
    ids=["huggingface_hub", "torch"],
)
def test_a_real_library_downloads_once_for_each_user(lab, python, script):
    hub = lab.cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ModelHub))
    hub.downloads = []
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    lab.cleanup.callback(hub.shutdown)
    reaching_loopback = ("--allow-network", "--allow-host-network", "--share", python.parents[1])
    lab.server("a", *reaching_loopback, program=lab.without_programs("slirp4netns"))
    lab.write({"job.py": f"{script}import hashlib\nprint(hashlib.sha1(open(path, 'rb').read()).hexdigest())"})
    flags = ("--network", "--python", python, "--env", f"HF_ENDPOINT=http://127.0.0.1:{hub.server_port}")
    counts = []
    for user in (lab.admin, lab.admin, lab.enrol("bob")):
        printed = user.remote_run(*flags, "--env", "HF_HUB_DISABLE_TELEMETRY=1", "job.py").finish().out
        assert printed.split()[-1] == hashlib.sha1(WEIGHTS).hexdigest()
        counts.append(len([path for path in hub.downloads if path.endswith("weights.bin")]))
    assert counts == [1, 1, 2]
