"""An agent without guests looks at its machine seldom, and must still never admit a guest by an old look."""

import signal
import sys

import pytest

from harness import logins
from harness.waiting import until
from harvester.model import Role

pytestmark = pytest.mark.full

RESTING = """
from harvester_agent import sampling_loop
from harvester_agent.core import availability
sampling_loop.SamplingLoop._rest_period_s = 3600.0
sampling_loop._FRESH_S = 0.0
availability._MISSED_SAMPLES_MAX = 3600
import harvester.__main__
"""
"""This agent rests for so long that it looks only when it is asked to."""


def resting_desk(lab, sensor, *, has_watcher):
    login = logins.X11(lab)
    desk = lab.enrol("desk", Role.AGENT)
    if has_watcher:
        desk.watcher = desk.harvester("watch", env=login.env)
    else:
        desk.env |= login.env
    flags = ("--sensors", sensor, "--idle-after", "12s", "--max-load", "1000")
    return lab.run_agent(desk, *flags, program=(sys.executable, "-c", RESTING)), login


@pytest.mark.parametrize("has_watcher", [False, True])
def test_a_job_is_declined_if_the_owner_has_come_since_the_last_look(lab, has_watcher):
    desk, login = resting_desk(lab, "x11-poll", has_watcher=has_watcher)
    login.press_key()
    assert lab.machine("desk").state == "available"

    job = lab.admin.submit("true")

    until(lambda: login.press_key() or lab.machine("desk").state == "owner", "the owner to be seen")
    assert not desk.status().guests
    assert "has arrived" not in desk.daemon.err
    lab.await_job(job, "done")


def test_the_alarm_reports_the_owner_without_a_look(lab):
    desk, login = resting_desk(lab, "x11", has_watcher=False)
    assert desk.status().state == "available"  # This look finds the owner away, and so sets the alarm.

    until(lambda: login.press_key() or lab.machine("desk").state == "owner", "the owner to be seen")


def test_a_watcher_that_hangs_at_rest_counts_as_the_owner_until_it_answers(lab):
    desk, _ = resting_desk(lab, "x11", has_watcher=True)
    desk.watcher.send(signal.SIGSTOP)
    until(lambda: desk.status().state != "available", "the silence to be noticed")
    assert "sensor" in desk.status().reason

    desk.watcher.send(signal.SIGCONT)
    lab.await_machine("desk", "available")
