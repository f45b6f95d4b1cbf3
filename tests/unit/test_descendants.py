"""A signal reaches every descendant, even one whose parent ends while the signals are being sent."""

import os
import signal
import subprocess
import sys

import psutil

from harness.waiting import until
from harvester_agent.supervisor.descendants import signal_descendants

REAPER = """
import ctypes, subprocess, time
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
subprocess.Popen(["sh", "-c", "sleep 600; echo never"])
time.sleep(600)
"""


def test_a_thaw_reaches_the_child_of_a_wrapper_that_ends_as_soon_as_it_runs(monkeypatch):
    root = psutil.Popen([sys.executable, "-c", REAPER], stdout=subprocess.DEVNULL, start_new_session=True)
    kill = os.kill

    def kill_and_fall_behind(pid, number):
        kill(pid, number)
        if (pid, number) == (wrapper.pid, signal.SIGCONT):
            until(lambda: child.ppid() == root.pid)

    try:
        wrapper, child = until(lambda: len(found := root.children(recursive=True)) == 2 and found)
        signal_descendants(root.pid, signal.SIGSTOP, 0)
        until(lambda: wrapper.status() == child.status() == psutil.STATUS_STOPPED)
        wrapper.terminate()
        monkeypatch.setattr(os, "kill", kill_and_fall_behind)
        signal_descendants(root.pid, signal.SIGCONT, 0)
        assert child.status() != psutil.STATUS_STOPPED
    finally:
        os.killpg(root.pid, signal.SIGKILL)
        root.wait()
