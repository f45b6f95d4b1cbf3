"""The sampler's thread may be measuring a guest at the moment when another thread reaps it."""

import os

from harvester_agent.isolation.sandbox import LaunchCommand
from harvester_agent.processes import new_tree
from harvester_agent.processes.tree import ProcessIO, ResourceLimits
from harvester_agent.runner.workspace import open_takeover_pipe
from harvester_agent.supervisor import descendants


def test_a_guest_that_ends_during_the_search_for_its_engine_is_simply_not_found(tmp_path, monkeypatch):
    open_takeover_pipe(tmp_path / "bell")
    tree, endings = new_tree(), []

    def children_listed_just_before_the_end(_pid):
        if not endings:
            endings.append(None)
            tree.kill()
            tree.reap()
        return [os.getpid()]

    with open(tmp_path / "out", "wb") as out:
        command = LaunchCommand(["/bin/sleep", "60"], {}, tmp_path, pid_inside=2, has_engine=True)
        process_io = ProcessIO(tmp_path / "bell", os.devnull, out.fileno(), out.fileno(), ())
        tree.launch(command, process_io, ResourceLimits(1 << 20, 0, {}, has_low_priority=False))
    with monkeypatch.context() as patch:
        patch.setattr(tree, "_list_processes", lambda: (0.0, []))
        patch.setattr(descendants, "children", children_listed_just_before_the_end)
        _, usage = tree.sample(1 << 30, ())
    assert endings and usage.used_bytes == 0
