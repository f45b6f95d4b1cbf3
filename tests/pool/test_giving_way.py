"""Guests, and the agent that saves them, give way to the owner in real cgroups of version 1."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from harness.cgroups import group_of, new_group
from harness.programs import are_frozen
from harness.waiting import until
from pool.test_limits import WITHOUT_CGROUPS

pytestmark = pytest.mark.full

MIB = 1 << 20
LARGE = "import time\nheld = b'x' * (100 << 20)\nprint('ready')\ntime.sleep(600)"
MAPPER = """
import mmap, os, time
with open("data", "w+b") as file:
    file.write(b"x" * (100 << 20))
    os.fsync(file.fileno())
    mapped = mmap.mmap(file.fileno(), 0)
while True:
    print("ready" if mapped.find(b"y") < 0 else "damaged")
    time.sleep(0.1)
"""


def start_guest(lab, agent, script=LARGE):
    """Starts a large guest that stays on a paused machine, and waits until the agent has measured it."""
    lab.write({"job.py": script})
    job = lab.admin.submit("--checkpoint", "off", "--stay", "job.py")
    lab.await_output(job, "ready")
    until(lambda: (lab.job(job).peak_memory_bytes or 0) > 100 * MIB)
    (guest,) = agent.guests()
    return guest


def groups_of(guest):
    own = [group_of(guest.pid, controller) for controller in ("cpu", "memory", "pids")]
    return [own[0].parent, *own]


def setting(group, name):
    return int((group / name).read_text())


def test_guests_are_idle_and_the_agent_joins_them_only_while_the_owner_is_there(lab):
    agent = lab.server("a")
    pid = agent.daemon.process.pid
    guest = start_guest(lab, agent)
    shared, *_ = groups = groups_of(guest)
    assert shared.parent == group_of(pid, "cpu") == group_of("self", "cpu")
    assert setting(shared, "cpu.idle") == 1

    agent.do("pause")
    until(lambda: group_of(pid, "cpu") == shared)
    assert set(os.listdir(f"/proc/{pid}/task")) & set((shared.parent / "tasks").read_text().split()) == set()
    assert setting(shared, "cpu.idle") == 0 and setting(shared, "cpu.shares") < 0.03 * 1024

    agent.do("resume")
    until(lambda: group_of(pid, "cpu") == shared.parent and setting(shared, "cpu.idle") == 1)
    lab.admin.do("cancel", "last")
    until(lambda: not any(map(Path.exists, groups)) and not psutil.Process(pid).children())


def test_no_cgroup_is_left_by_an_agent_that_crashes_while_it_has_a_checkpoint_to_send(lab):
    agent = lab.server("a")
    lab.write({"job.py": LARGE})
    job = lab.admin.submit("job.py")
    lab.await_output(job, "ready")
    until(lambda: (lab.job(job).peak_memory_bytes or 0) > 100 * MIB)
    shared, *own = groups_of(agent.guests()[0])
    lab.admin.daemon.stop(signal.SIGKILL)
    agent.do("pause")
    until(lambda: not any(map(Path.exists, own)), "the guest to be saved and killed")
    assert group_of(agent.daemon.process.pid, "cpu") == shared

    agent.daemon.stop(signal.SIGKILL)

    until(lambda: not shared.exists())


@pytest.mark.parametrize("killed", ["agent", "supervisor", "both"])
def test_no_cgroup_is_left_after_a_kill(lab, killed):
    agent = lab.server("a")
    guest = start_guest(lab, agent)
    groups = groups_of(guest)
    supervisor = next(each for each in guest.parents() if each.ppid() == agent.daemon.process.pid)
    survivors = supervisor.children(recursive=True)
    lab.admin.daemon.stop(signal.SIGKILL)  # The job must not start again.

    if killed == "both":
        agent.daemon.send(signal.SIGSTOP)
    if killed != "agent":
        supervisor.kill()
    if killed != "supervisor":
        agent.daemon.stop(signal.SIGKILL)
    if killed == "both":
        for process in survivors:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        until(lambda: not any((group / "tasks").read_text() for group in groups))
        agent.start_daemon()

    until(lambda: not any(map(Path.exists, groups)))


def test_without_cgroups_the_agent_lowers_a_session_that_is_its_own(lab):
    agent = lab.server("a", program=WITHOUT_CGROUPS, start_new_session=True)
    autogroup = Path(f"/proc/{agent.daemon.process.pid}/autogroup")
    start_guest(lab, agent)
    agent.do("pause")
    until(lambda: autogroup.read_text().endswith("nice 19\n"))
    agent.do("resume")
    until(lambda: autogroup.read_text().endswith("nice 0\n"))


def test_a_frozen_guests_memory_leaves_once_the_owner_needs_some(lab):
    agent = lab.server("a")
    guest = start_guest(lab, agent, MAPPER)
    memory = group_of(guest.pid, "memory")
    assert setting(memory, "memory.swappiness") == 0
    agent.do("pause")
    until(lambda: are_frozen([guest]) and setting(memory, "memory.swappiness") > 0)

    # The owner's program has a small group of its own, so that the rest of the machine need not run short.
    with new_group("memory") as owners, open(lab.root / "film", "wb") as film:
        (owners / "memory.limit_in_bytes").write_text(str(32 * MIB))
        film.truncate(400 * MIB)
        reading = ["sh", "-c", 'echo 0 > "$0/tasks" && exec cat "$1"', owners, film.name]
        subprocess.run(reading, stdout=subprocess.DEVNULL, check=True)
    until(lambda: guest.memory_info().rss < 50 * MIB)

    agent.do("resume")
    until(lambda: guest.memory_info().rss > 100 * MIB and setting(memory, "memory.swappiness") == 0)
    assert "damaged" not in lab.admin.do("logs", "last")
