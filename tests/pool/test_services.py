"""Services, with real daemons."""

import contextlib
import signal
import sys

import pytest

from harness.forwarding import SERVER, Forward, serve
from harness.waiting import until
from harness.web import Web

pytestmark = pytest.mark.full


def await_healthy(lab, job, *machines):
    def are_healthy():
        return sorted(each.machine for each in lab.job(job).copies if each.healthy) == list(machines)

    until(are_healthy, f"healthy copies on {machines}")


def test_a_service_comes_back_after_an_exit_a_failed_probe_a_hold_and_a_restart_of_its_home(pool):
    job = serve(pool.admin, "--service", "--probe", "8000/health")
    forward = Forward(pool.admin, job, 8000)
    assert forward.get() == "a 1"
    with pytest.raises(ConnectionError):
        forward.get("/exit")
    until(lambda: pool.job(job).copies[0].restarts == 1, "a restart")
    assert forward.get() == "a 1"

    forward.get("/sicken")
    until(lambda: not pool.job(job).copies[0].healthy, "a failed probe")
    assert forward.get() == "a 1"
    assert pool.route(job) == [("a", "exit"), ("a", "unhealthy"), ("a", None)]
    told = pool.admin.do("why", job)
    assert "exited with 0" in told and "GET /health was answered with 503" in told
    assert pool.admin.do("logs", job) == "listening\nleaving\nlistening\nlistening\n"
    assert "RESTARTS" in pool.admin.do("show", job)

    pool.admin.daemon.stop(signal.SIGKILL)
    pool.restart_coordinator()
    assert forward.get() == "a 2"
    pool.admin.do("hold", job)
    until(lambda: not pool.guests(), "the held copy to go")
    pool.admin.do("release", job)
    assert forward.get() == "a 3"

    waiting = pool.admin.harvester("wait", job)
    pool.admin.do("cancel", job)
    assert waiting.code != 0 and "was cancelled" in waiting.err
    forward.command.finish()


def test_connections_are_spread_over_the_copies_and_a_frozen_one_is_moved(lab):
    first = lab.server("a", "--cpus", "2")
    job = serve(lab.admin, "--service", "--copies", "2", "--probe", "8000")
    await_healthy(lab, job, "a")
    assert "it has another copy of the service" in lab.admin.do("why", job)
    lab.server("b")
    await_healthy(lab, job, "a", "b")
    forward = Forward(lab.admin, job, 8000)
    assert {forward.machine() for _ in range(6)} == {"a", "b"}
    assert Forward(lab.admin, job, 8000, "--copy", "1").machine() == "b"
    assert lab.admin.do("logs", job) == "[copy 0] listening\n[copy 1] listening\n"
    assert lab.admin.do("logs", job, "--copy", "1") == "listening\n"
    assert "2 of 2 healthy" in lab.admin.do("jobs")

    first.do("pause")
    await_healthy(lab, job, "b")
    assert {forward.machine() for _ in range(4)} == {"b"}
    lab.server("c")
    await_healthy(lab, job, "b", "c")
    until(lambda: forward.machine() == "c", "a connection to the copy that has moved")
    assert [each.restarts for each in lab.job(job).copies] == [0, 0]


def test_a_connection_that_one_copy_refuses_goes_to_another(lab):
    lab.server("a")
    lab.server("b")
    lab.write({"server.py": SERVER})
    command = 'if [ "$HARVESTER_MACHINE" = a ]; then sleep 600; else python server.py 127.0.0.1 8000; fi'
    job = lab.admin.submit("--python", sys.executable, "--service", "--copies", "2", "sh", "-c", command)
    await_healthy(lab, job, "a", "b")
    lab.await_output(job, "listening")
    forward = Forward(lab.admin, job, 8000)
    assert [forward.machine() for _ in range(4)] == ["b"] * 4
    with contextlib.closing(forward.connect()):
        lab.admin.do("cancel", job)
    forward.command.finish()


def test_a_services_output_is_rotated_at_both_ends_and_breaks_no_limit(lab):
    agent = lab.server("a", "--max-disk", "30M")
    job = lab.admin.submit("--service", "sh", "-c", "seq 8000000; exec sleep 600")
    until(lambda: lab.admin.do("logs", job).endswith("\n8000000\n"), "all of the output")
    logs = lab.admin.harvester("logs", job).finish()
    numbers = list(map(int, logs.out.split()))
    assert len(numbers) > 10**6 and numbers == list(range(numbers[0], 8000001))
    assert "MiB of copy 0's stdout is left out" in logs.err
    assert Web(lab.admin).api.get(f"/jobs/{job}/logs/stdout").text == logs.out
    for member in (agent, lab.admin):
        assert 8 << 20 < sum(file.stat().st_size for file in member.folder.path.rglob("*stdout*")) < 17 << 20
    lab.admin.do("cancel", job)
    waiting = lab.admin.harvester("wait", job)
    assert waiting.code != 0 and waiting.err.endswith("was cancelled\n")
    assert lab.job(job).copies[0].restarts == 0


def test_a_probe_passes_although_its_answer_never_ends(pool):
    script = """
        import socket, threading, time

        def drip(connection):
            connection.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
            while True:
                connection.sendall(b"event\\n")
                time.sleep(0.1)

        listener = socket.create_server(("127.0.0.1", 8000))
        while True:
            threading.Thread(target=drip, args=listener.accept()[:1]).start()
    """
    pool.write({"events.py": script})
    job = pool.admin.submit("--python", sys.executable, "--service", "--probe", "8000/events", "events.py")
    await_healthy(pool, job, "a")
