"""The parts of sensing that need no display. The session files are stand-ins for logind's."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness.waiting import until
from harvester_agent import clock
from harvester_agent.sensors import load
from harvester_agent.sensors.logins import LoginSensor
from harvester_agent.sensors.sensor import Blind


def poll(tmp_path, x11_is_watched, **changes):
    session = {"UID": os.getuid(), "USER": "ada", "ACTIVE": 1, "TYPE": "x11", "CLASS": "user"} | changes
    (tmp_path / "2").write_text("".join(f"{key}={value}\n" for key, value in session.items()))
    return LoginSensor(x11_is_watched=x11_is_watched, sessions=tmp_path).poll(closely=False)


@pytest.mark.parametrize(
    ("watched", "changes"), [(False, {}), (True, {"TYPE": "wayland"}), (True, {"UID": 4242})]
)
def test_a_desktop_that_no_sensor_watches_is_the_owner(tmp_path, watched, changes):
    with pytest.raises(Blind, match="ada is at a desktop"):
        poll(tmp_path, watched, **changes)


@pytest.mark.parametrize(
    ("watched", "changes"), [(True, {}), (False, {"CLASS": "greeter"}), (False, {"TYPE": "tty"})]
)
def test_a_watched_desktop_or_a_login_screen_is_not(tmp_path, watched, changes):
    assert poll(tmp_path, watched, **changes) is False


def test_the_guests_share_is_taken_off_the_load(monkeypatch):
    monkeypatch.setattr(clock, "now", iter([0, 0, 1, 1]).__next__)
    with_guest, without = load.LoadMeter(), load.LoadMeter()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as guest:
        used_s = until(lambda: (seconds := load.cpu_seconds(psutil.Process(guest.pid))) > 0.3 and seconds)
        guest.send_signal(signal.SIGSTOP)
        less_guest, whole = with_guest.foreign_cores(used_s), without.foreign_cores(0)
        guest.kill()
    assert whole - less_guest > 0.2
