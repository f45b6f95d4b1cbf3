"""The owner returns, at a real X display or a terminal, and the guests get out of the way."""

import fcntl
import os
import pty
import signal
import sys
import time

import pytest

from harness import programs
from harness.lab import BIN
from harness.namespaces import AS_AN_ORDINARY_ACCOUNT
from harness.programs import are_frozen, start_family
from harness.waiting import until
from harvester.model import Role


@pytest.mark.full
@pytest.mark.parametrize("sensor", ["x11", "x11-poll"])
def test_a_key_press_moves_the_job_and_the_result_is_that_of_an_undisturbed_run(lab, sensor):
    programs.install(lab, programs.SAVABLE)
    first = lab.desktop("first", "--sensors", sensor)
    run = lab.admin.remote_run("--env", "HOLD_ON=first", "job.py")
    until(lambda: "step 9" in run.out)
    lab.desktop("second")

    lab.type_until_it_moves(first)

    assert (run.code, run.out, programs.files_in(lab.project)) == programs.undisturbed(lab, programs.SAVABLE)
    assert lab.route() == [("first", "owner"), ("second", "exit")]
    assert "resuming on second" in run.err and run.err.count("finished\n") == 1
    assert lab.job().checkpoint_method == "process" and not first.guests()


def test_the_mouse_freezes_the_whole_tree_and_it_goes_on_in_place(lab):
    desk = lab.desktop("desk")
    job, family = start_family(lab, desk)

    until(lambda: desk.screen.move_mouse() or are_frozen(family))
    until(lambda: desk.screen.move_mouse() or lab.job(job).state == "suspended")

    lab.await_job(job, "running")
    assert not any(are_frozen([process]) for process in family)
    assert lab.route(job) == [("desk", None)]
    assert "frozen on desk: in use" in lab.admin.do("why", job)


def test_freezing_needs_no_coordinator(lab):
    desk = lab.desktop("desk")
    _, family = start_family(lab, desk, "auto")
    lab.admin.daemon.stop(signal.SIGKILL)
    until(lambda: desk.screen.press_key() or are_frozen(family))


def test_neither_ctrl_z_nor_a_blocked_log_stops_the_agent_watching(lab):
    desk = lab.desktop("desk")
    desk.daemon.stop()
    reader, writer = os.pipe()
    os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
    desk.start_daemon(stderr=writer, process_group=0)
    _, family = start_family(lab, desk)
    desk.daemon.send(signal.SIGTSTP)
    until(lambda: desk.screen.press_key() or are_frozen(family))
    os.close(reader)
    os.close(writer)


def test_guests_run_at_idle_priority_even_in_sessions_of_their_own(lab):
    # In a user namespace even root is held to the kernel's ten changes of autogroup a second.
    _, family = start_family(lab, lab.server("a", program=(*AS_AN_ORDINARY_ACCOUNT, BIN / "harvester")))
    for process in family:
        assert os.sched_getscheduler(process.pid) == os.SCHED_IDLE
        if os.path.exists(autogroup := f"/proc/{process.pid}/autogroup"):
            until(lambda path=autogroup: open(path).read().endswith("nice 19\n"))  # noqa: SIM115


@pytest.mark.full
def test_a_job_that_cannot_be_saved_restarts_elsewhere_after_the_grace_and_uses_no_retry(lab):
    programs.install(lab, programs.UNSAVABLE)
    first = lab.server("first", "--grace", "500ms")
    run = lab.admin.remote_run("--checkpoint", "off", "--retries", "0", "--env", "HOLD_ON=first", "job.py")
    until(lambda: "step 9" in run.out)
    lab.server("second")

    first.do("pause")

    assert run.finish().out == programs.STEPS
    assert lab.route() == [("first", "owner"), ("second", "exit")]
    assert "left first unsaved" in run.err


@pytest.mark.full
def test_stay_outlasts_the_grace(lab):
    programs.install(lab, programs.UNSAVABLE)
    first = lab.server("first", "--grace", "0", "--cpus", "2")
    staying = lab.admin.submit("--checkpoint", "off", "--stay", "--env", "HOLD_ON=first", "job.py")
    leaving = lab.admin.submit("--checkpoint", "off", "--env", "HOLD_ON=first", "job.py")
    lab.await_output(staying, "step 9")
    lab.await_output(leaving, "step 9")
    lab.server("second")

    first.do("pause")
    lab.await_job(leaving, "done")
    assert lab.job(staying).state == "suspended"
    first.do("resume")
    lab.open_gate(first)

    lab.await_job(staying, "done")
    assert lab.route(staying) == [("first", "exit")]


@pytest.mark.full
def test_a_saved_job_with_nowhere_to_go_waits_frozen_and_goes_on_in_place(lab):
    programs.install(lab, programs.SAVABLE)
    desk = lab.desktop("desk")
    job = lab.admin.submit("--env", "HOLD_ON=desk", "job.py")
    lab.await_output(job, "step 9")

    desk.screen.press_key()
    lab.await_checkpoints(job)
    lab.open_gate(desk)

    assert programs.outcome(lab, job) == programs.undisturbed(lab, programs.SAVABLE)
    assert lab.route(job) == [("desk", "exit")]


def test_a_pause_outlives_a_restart_and_shows_its_end(pool):
    pool.agents["a"].do("pause", "1h")
    assert pool.agents["a"].daemon.stop() == 0
    pool.agents["a"].start_daemon()
    pool.await_machine("a", "paused")
    job = pool.admin.submit("true")

    status = pool.agents["a"].json("status")
    end = time.mktime(time.strptime(status["reason"][-19:], "%Y-%m-%d %H:%M:%S"))
    assert (status["name"], status["state"], status["guests"]) == ("a", "paused", [])
    assert 3400 < end - time.time() <= 3601
    assert "a: paused" in pool.admin.do("why", job)

    pool.agents["a"].do("resume")
    pool.await_job(job, "done")


def test_a_timed_pause_ends_by_itself(pool):
    assert "paused" in pool.agents["a"].do("pause", "1s")
    pool.admin.remote_run("true").finish()


@pytest.mark.full
@pytest.mark.parametrize(
    "fault", [signal.SIGTERM, pytest.param(signal.SIGSTOP, marks=pytest.mark.full)], ids=["dead", "hung"]
)
def test_a_failed_sensor_means_that_the_owner_is_here(bare_lab, fault):
    lab = bare_lab
    lab.coordinator("--lost-after", "3s")
    desk = lab.desktop("desk")
    lab.cleanup.callback(desk.screen.server.send_signal, signal.SIGCONT)
    desk.screen.server.send_signal(fault)
    lab.await_machine("desk", "owner")
    job = lab.admin.submit("true")

    silent = lab.server("silent")
    lab.await_job(job, "done")
    silent.daemon.stop(signal.SIGKILL)
    lab.await_machine("silent", "lost")

    assert lab.route(job) == [("silent", "exit")]
    assert lab.machine("desk").state == "owner"  # A whole lease has passed, so its heartbeats go on.
    assert "x11 sensor" in desk.json("status")["reason"]


def test_on_wayland_an_idle_x_server_is_not_believed(lab):
    desk = lab.desktop("desk")
    desk.daemon.stop()
    desk.env["WAYLAND_DISPLAY"] = "wayland-0"
    desk.start_daemon()
    until(lambda: "x11 sensor cannot tell" in lab.machine("desk").reason)
    assert "Wayland" in desk.status().reason
    assert lab.machine("desk").state == "owner"


@pytest.mark.full
def test_typing_at_a_terminal_is_the_owner(lab):
    flags = ("--sensors", "tty", "--idle-after", "1s", "--max-load", "1000")
    desk = lab.run_agent(lab.enrol("desk", Role.AGENT), *flags)
    keyboard, terminal = pty.openpty()

    def type_a_line():
        os.write(keyboard, b"ls\n")
        os.read(terminal, 100)

    until(lambda: type_a_line() or "terminal" in desk.json("status")["reason"])
    os.close(keyboard)
    os.close(terminal)


@pytest.mark.full
def test_the_owners_own_programs_count_as_the_owner(lab):
    lab.desktop("desk")
    lab.start("busy", sys.executable, "-c", "while True: pass")
    strict = lab.desktop("strict", "--max-load", "0.05", state="owner")
    until(lambda: "load" in strict.status().reason and lab.machine("strict").reason == "in use")
    assert strict.json("status")["state"] == "owner" and lab.machine("desk").state == "available"
