"""Cgroups of version 2, stood in for by a folder. Tests of a pool use real ones of version 1."""

import os

import pytest

from harvester_agent.isolation.cgroups import Cgroups
from harvester_agent.supervisor import cgroup


def stand_in(proc, *, others, divided=""):
    (own := proc / "scope").mkdir()
    (proc / "cgroup").write_text("0::/scope\n")
    (proc / "mounts").write_text(f"cgroup2 {proc} cgroup2 rw 0 0\n")
    (own / "cgroup.controllers").write_text("io memory pids\n")
    (own / "cgroup.subtree_control").write_text(divided)
    (own / "cgroup.procs").write_text(f"{os.getpid()}\n" + "1\n" * others)
    return own


@pytest.mark.parametrize("is_alone", [True, False])
def test_the_agent_divides_only_a_cgroup_that_it_has_to_itself(tmp_path, is_alone):
    own = stand_in(tmp_path, others=0 if is_alone else 1)

    groups = Cgroups(tmp_path, tmp_path).for_guest(1 << 30, 99)

    assert len(groups) == is_alone == (own / "agent").exists()
    for folder, settings in groups.items():
        assert folder.startswith(f"{own}/harvester-")
        assert (settings["memory.max"], settings["pids.max"]) == (str(1 << 30), "99")
        assert (own / "cgroup.subtree_control").read_text() == "+memory +pids"


def test_in_the_root_the_agent_stays_where_it_is_and_its_guests_share_an_idle_group(tmp_path):
    root = stand_in(tmp_path, others=9, divided="cpu io memory\n")

    cgroups = Cgroups(tmp_path, tmp_path)

    shared, settings = cgroups.shared_with_settings
    assert (settings["cpu.idle"], settings["cgroup.subtree_control"]) == ("1", "+cpu +memory")
    assert [os.path.dirname(folder) for folder in cgroups.for_guest(1 << 30, 99)] == [shared]
    assert os.path.dirname(shared) == str(root) and not (root / "agent").exists()


def test_a_guest_has_its_controllers_although_another_is_still_making_the_shared_group(tmp_path):
    stand_in(tmp_path, others=9, divided="cpu memory\n")
    cgroups = Cgroups(tmp_path, tmp_path)
    cgroups.shared.mkdir()
    for name in ("cgroup.subtree_control", "cpu.idle"):
        (cgroups.shared / name).touch()

    assert cgroup.create(cgroups.for_guest(1 << 30, 99), cgroups.shared_with_settings)

    assert (cgroups.shared / "cgroup.subtree_control").read_text() == "+cpu +memory"
    assert not (cgroups.shared / "cpu.idle").read_text()  # The agent may have chosen another share.
