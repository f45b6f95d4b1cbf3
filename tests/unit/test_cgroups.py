"""A delegated version 2 cgroup, stood in for by a folder. Tests of a pool use real ones where they may."""

import os

import pytest

from harvester_agent.isolation.cgroups import Cgroups


@pytest.mark.parametrize("is_alone", [True, False])
def test_the_agent_divides_only_a_cgroup_that_it_has_to_itself(tmp_path, is_alone):
    (own := tmp_path / "scope").mkdir()
    (tmp_path / "cgroup").write_text("0::/scope\n")
    (tmp_path / "mounts").write_text(f"cgroup2 {tmp_path} cgroup2 rw 0 0\n")
    (own / "cgroup.controllers").write_text("io memory pids\n")
    (own / "cgroup.procs").write_text(f"{os.getpid()}\n" + "1\n" * (not is_alone))

    groups = Cgroups(tmp_path).for_guest(1 << 30, 99)

    assert len(groups) == is_alone == (own / "agent").exists()
    for folder, settings in groups.items():
        assert folder.startswith(f"{own}/harvester-")
        assert (settings["memory.max"], settings["pids.max"]) == (str(1 << 30), "99")
        assert (own / "cgroup.subtree_control").read_text() == "+memory +pids"
