"""Freezing a command whose shell gets no core. The test stands in for that by losing the shell's SIGSTOP."""

import contextlib
import math
import os
import signal
import subprocess
import sys

import psutil
import pytest

from harness.programs import are_frozen
from harness.waiting import until
from harvester_agent.processes import exec_freezer

FAMILY = """
import os, signal, sys

def fork_and_wait():
    if os.fork():
        signal.pause()

fork_and_wait()  # The entrant.
fork_and_wait()  # The reaper.
fork_and_wait()  # The shell.
os.setpgid(0, 0)
if os.fork() == 0:
    print("ready", flush=True)
elif sys.argv[1] == "busy":
    while True:
        pass
signal.pause()
"""


@pytest.fixture
def start(monkeypatch):
    processes = []
    cleanup = contextlib.ExitStack()

    def start_family(mood):
        entrant = subprocess.Popen([sys.executable, "-c", FAMILY, mood], stdout=subprocess.PIPE)
        cleanup.enter_context(entrant).stdout.readline()
        processes.append(psutil.Process(entrant.pid))
        processes.extend(processes[0].children(recursive=True))
        return processes

    monkeypatch.setattr(exec_freezer, "_IDLE_WAIT_S", math.inf)
    yield start_family
    monkeypatch.undo()
    for process in processes:
        process.kill()
    cleanup.close()


def lose_signals_to(shell, monkeypatch):
    kill = os.kill
    monkeypatch.setattr(os, "kill", lambda pid, number: pid == shell.pid or kill(pid, number))
    return kill


def finish(freezer, entrant):
    until(lambda: freezer.freeze(entrant.pid) or not freezer.is_unfinished, "the freeze to finish")


def test_a_busy_child_does_not_wait_for_its_shell(start, monkeypatch):
    entrant, _, shell, child, grandchild = start("busy")
    lose_signals_to(shell, monkeypatch)
    finish(exec_freezer.ExecFreezer(has_terminal=True), entrant)
    until(lambda: are_frozen([child, grandchild]), "both to stop")
    assert not are_frozen([shell])


def test_an_idle_child_waits_for_its_shell_but_its_own_children_do_not(start, monkeypatch):
    family = entrant, _, shell, child, grandchild = start("idle")
    kill = lose_signals_to(shell, monkeypatch)
    freezer = exec_freezer.ExecFreezer(has_terminal=True)
    freezer.freeze(entrant.pid)
    until(lambda: are_frozen([grandchild]), "the grandchild to stop")
    freezer.freeze(entrant.pid)
    assert freezer.is_unfinished and not are_frozen([child])

    monkeypatch.setattr(os, "kill", kill)
    shell.send_signal(signal.SIGSTOP)
    finish(freezer, entrant)
    until(lambda: are_frozen(family), "all to stop")
    freezer.thaw(entrant.pid)
    assert not any(are_frozen([process]) for process in family)
