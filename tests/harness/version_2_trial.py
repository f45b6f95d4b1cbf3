"""Run as root in a virtual machine, this takes a guest's cgroups of version 2 through their whole life."""

import os
import subprocess
import sys
from pathlib import Path

from harness.waiting import until
from harvester_agent.core.priority import Priority
from harvester_agent.isolation.cgroups import Cgroups
from harvester_agent.processes.cpu_share import CpuShare
from harvester_agent.processes.paging import Pager
from harvester_agent.supervisor import cgroup

MIB = 1 << 20
ROOT = Path("/sys/fs/cgroup")


def main(*, is_delegated):
    subprocess.run(["/run/busybox", "mount", "-t", "cgroup2", "none", ROOT], check=True)
    (ROOT / "cgroup.subtree_control").write_text("+cpu +memory +pids")
    if is_delegated:
        (ROOT / "service").mkdir()
        (ROOT / "service/cgroup.procs").write_text("0")
    cgroups = Cgroups(Path("/data"))
    shared = cgroups.shared
    assert shared.parent == (ROOT / "service" if is_delegated else ROOT)

    (made,) = cgroup.create(cgroups.for_guest(512 * MIB, 99), cgroups.shared_with_settings)
    guest = Path(made)
    assert [setting(guest, name) for name in ("memory.max", "pids.max")] == [512 * MIB, 99]
    assert setting(shared, "cpu.idle") == 1 and setting(guest, "memory.swap.max") == 0

    share = CpuShare(cgroups)
    share.set(Priority.ALL_LOW)
    until(lambda: setting(shared, "cpu.idle") == 0 and setting(shared, "cpu.weight") == 3)
    share.set(Priority.GUESTS_IDLE)
    until(lambda: setting(shared, "cpu.idle") == 1)

    map_a_file_in(guest, 80 * MIB)
    pager = Pager([made])
    pager.review(may_leave=True)
    pager.review(may_leave=True)
    assert setting(guest, "memory.current") > 80 * MIB and (guest / "memory.swap.max").read_text() == "max\n"
    (owner := ROOT / "owner").mkdir()
    (owner / "memory.max").write_text(str(32 * MIB))
    map_a_file_in(owner, 128 * MIB)
    until(lambda: pager.review(may_leave=True) or setting(guest, "memory.current") < 40 * MIB)

    assert cgroup.remove([made], cgroups.shared_with_settings) and not shared.exists()


def setting(group, name):
    return int((group / name).read_text())


def map_a_file_in(group, size):
    """Fills the page cache from a file of the host's, which stays open so that its pages stay too."""
    descriptor = os.open(group.name, os.O_RDWR | os.O_CREAT)
    os.truncate(descriptor, size)
    program = f"import mmap; mmap.mmap({descriptor}, {size})[::4096]"
    command = ["sh", "-c", 'echo 0 > "$0/cgroup.procs" && exec "$@"', group, sys.executable, "-Sc", program]
    subprocess.run(command, pass_fds=[descriptor], check=True)


if __name__ == "__main__":
    main(is_delegated=sys.argv[1] == "delegated")
