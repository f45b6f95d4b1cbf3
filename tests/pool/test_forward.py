"""`harvester forward`, with real daemons."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from harness.forwarding import SERVER, Forward, get, serve
from harness.lab import BIN
from harness.logins import AS_NOBODY
from harness.namespaces import as_a_real_ordinary_account
from harness.systems import SYSTEMS
from harness.waiting import until
from harvester.client.streams import JobSocket, NotOnAMachine
from harvester.model.streams import Port
from harvester.protocol.messages import OpenStream


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


@pytest.mark.full
def test_a_port_keeps_its_address_through_a_move_that_finds_connections_open(lab):
    lab.server("a")
    job = serve(lab.admin)
    lab.await_output(job, "listening")
    forward = Forward(lab.admin, job, 8000)
    with contextlib.closing(forward.connect()) as held:
        assert get(held) == "a 1"
        data = os.urandom(3 << 20)
        held.request("POST", "/", data)
        assert held.getresponse().read() == data[::-1]

        lab.server("b")
        lab.admin.do("migrate", "--wait", job)
        assert forward.get() == "b 2"
        with pytest.raises(ConnectionResetError):  # A plain end would pass for that of the job's data.
            held.sock.recv(1)

    lab.admin.do("cancel", job)
    forward.command.finish()
    assert "has ended" in lab.admin.harvester("forward", job, 8000).refusal()


@pytest.mark.full
def test_a_checkpoint_leaves_connections_open_even_if_the_job_has_yet_to_accept_them(pool):
    job = serve(pool.admin, "--checkpoint-every", "1s", more=["serial"])
    pool.await_output(job, "listening")
    forward = Forward(pool.admin, job, 8000)
    with contextlib.closing(forward.connect()) as first:
        assert get(first) == "a 1"
        with contextlib.closing(forward.connect()) as second:
            second.request("GET", "/")
            pool.await_checkpoints(job, pool.job(job).attempts[0].checkpoints + 3)
            assert get(first) == "a 2"
            first.close()
            assert second.getresponse().read() == b"a 3"
    assert "could not be saved" not in pool.admin.do("why", job)


@pytest.mark.full
def test_a_job_that_never_looks_at_its_reset_connection_can_move_again(lab):
    script = """
        import socket
        listener = socket.create_server(("127.0.0.1", 8000))
        kept = []
        print("listening", flush=True)
        while True:
            kept.append(listener.accept()[0])
            kept[-1].send(b"%d" % len(kept))
    """
    lab.write({"keeper.py": script})
    lab.server("a")
    job = lab.admin.submit("--python", sys.executable, "keeper.py")
    lab.await_output(job, "listening")
    forward = Forward(lab.admin, job, 8000)
    lab.server("b")
    for count in (b"1", b"2", b"3"):
        with contextlib.closing(forward.connect()) as connection:
            assert connection.sock.recv(1) == count
            lab.admin.do("migrate", "--wait", job)


@pytest.mark.full
def test_a_connection_waits_while_the_job_is_queued_or_frozen(lab):
    job = serve(lab.admin, host="::1")
    forward = Forward(lab.admin, job, 8000, "--local-port", port := free_port())
    assert forward.port == port
    assert "is in use" in lab.admin.harvester("forward", job, 8000, "--local-port", port).refusal()
    with contextlib.closing(forward.connect()) as early:
        early.request("GET", "/")
        first = lab.server("a")
        assert early.getresponse().read() == b"a 1"

    first.do("pause")
    lab.await_job(job, "suspended", "moving", "queued")
    with contextlib.closing(forward.connect()) as waiting:
        waiting.request("GET", "/")
        lab.server("b")
        assert waiting.getresponse().read() == b"b 2"
    forwards = [each for each in lab.admin.json("audit", "--machine", "b") if each["action"] == "forward"]
    assert [(each["subject"], each["detail"]) for each in forwards] == [(job, "port 8000")]


@pytest.mark.full
def test_the_home_itself_turns_away_a_connection_to_a_frozen_job(lab):
    agent = lab.server("a", "--save-after", "1h")
    job = serve(lab.admin, "--stay")
    lab.await_output(job, "listening")
    agent.do("pause")
    lab.await_job(job, "suspended")
    with pytest.raises(NotOnAMachine, match="is suspended"):
        JobSocket(lab.admin.folder.membership().endpoint, OpenStream(job, Port(8000)))


@pytest.mark.full
def test_the_agent_keeps_no_sockets_of_a_jobs_earlier_launches(pool):
    pool.write({"server.py": SERVER})
    script = "trap 'kill $!; exit 85' TERM; python server.py 127.0.0.1 8000 & wait"
    flags = ("--checkpoint", "files", "--checkpoint-every", "3s", "--python", sys.executable)
    forward = Forward(pool.admin, job := pool.admin.submit(*flags, "sh", "-c", script), 8000)

    def descriptors_after_a_new_launch():
        pool.await_checkpoints(job, pool.job(job).attempts[0].checkpoints + 1)
        until(is_served, "an answer")
        return psutil.Process(pool.agents["a"].daemon.process.pid).num_fds()

    def is_served():
        with contextlib.suppress(ConnectionError):
            return forward.get()

    pool.await_output(job, "listening")
    counts = [descriptors_after_a_new_launch() for _ in range(4)]
    assert counts[-1] < counts[0] + 64  # Each launch has been given 32 sockets.


@pytest.mark.full
@pytest.mark.parametrize(
    ("is_root", "agent_flags", "job_flags"),
    [
        (False, [], []),
        (False, [], ["--checkpoint", "off"]),
        (True, ["--allow-network"], ["--network"]),
        (True, ["--isolation", "account"], []),
        (True, ["--isolation", "none"], []),
    ],
    ids=["ordinary", "ordinary-without-engine", "own-network", "account", "machines-network"],
)
def test_only_the_jobs_own_ports_are_reached(lab, is_root, agent_flags, job_flags):
    agent = lab.enrol("a", "agent")
    account = () if is_root else as_a_real_ordinary_account(lab, agent)
    lab.run_agent(agent, "--dedicated", "--cpus", "2", *agent_flags, program=(*account, BIN / "harvester"))
    job = serve(lab.admin, *job_flags, host="0.0.0.0", port=(own := free_port()))
    other = serve(lab.admin, *job_flags, port=(others := free_port()))
    for each in (job, other):
        lab.await_output(each, "listening")
    assert Forward(lab.admin, job, own).get() == "a 1"

    with socket.create_server(("127.0.0.1", 0)) as desktops:
        forwards = [Forward(lab.admin, job, port) for port in (desktops.getsockname()[1], others)]
        for connection in [forward.connect() for forward in forwards]:
            with contextlib.closing(connection), pytest.raises(ConnectionError):
                get(connection)
        until(lambda: all("nothing in the job listens on port" in each.command.err for each in forwards))
        desktops.setblocking(False)
        with pytest.raises(BlockingIOError):
            desktops.accept()


@pytest.mark.full
def test_neither_another_member_nor_another_local_account_gets_through(pool):
    assert os.getuid() == 0, "this takes root"
    ada = pool.enrol("ada")
    job = serve(ada)
    pool.await_output(job, "listening")
    assert job in pool.enrol("bob").harvester("forward", job, 8000).refusal()

    forward = Forward(ada, job, 8000)
    assert forward.get() == "a 1"
    request = f"exec 3<>/dev/tcp/127.0.0.1/{forward.port}; printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3; cat <&3"
    stranger = subprocess.run([*AS_NOBODY, "bash", "-c", request], capture_output=True, cwd="/", check=False)
    assert not stranger.stdout
    until(lambda: "came from another account" in forward.command.err)
    assert forward.get() == "a 2"


@pytest.mark.full
def test_tensorboard_is_served_through_a_move(lab):
    prefix = SYSTEMS / "tensorboard"
    python = prefix / "bin/python"
    assert python.exists(), "scripts/test --full makes it"
    script = """
        import itertools, subprocess, sys, time
        from tensorboard.summary import Writer

        subprocess.Popen([sys.executable, "-m", "tensorboard.main", "--logdir=runs", "--reload_interval=1"])
        writer = Writer("runs")
        for step in itertools.count():
            writer.add_scalar("loss", 1 / (step + 1), step)
            writer.flush()
            time.sleep(0.2)
    """
    lab.write({"train.py": script})
    lab.server("a", "--share", prefix)
    job = lab.admin.submit("--python", python, "train.py")
    forward = Forward(lab.admin, job, 6006)

    def steps():
        with contextlib.suppress(ConnectionError, json.JSONDecodeError):
            return [
                step for _, step, _ in json.loads(forward.get("/data/plugin/scalars/scalars?run=.&tag=loss"))
            ]

    until(steps, "TensorBoard's first points")
    lab.server("b", "--share", prefix)
    with contextlib.closing(forward.connect()) as browser:
        assert "<title>TensorBoard</title>" in get(browser)
        lab.admin.do("migrate", "--wait", job)
    at_the_move = steps()
    later = until(
        lambda: len(seen := steps()) > len(at_the_move) + 20 and seen, "points from the new machine"
    )
    assert later == list(range(len(later)))
    assert lab.route(job) == [("a", "migrate"), ("b", None)]
