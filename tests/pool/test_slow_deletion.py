"""An attempt's end is reported before its workspace is deleted. A slow deletion must do no harm."""

import signal
import sys

import pytest

from harness.lab import with_own_disk
from harness.waiting import until
from harvester.model import AttemptKey
from harvester_agent.runner import workspace
from pool.test_limits import FILLER, beside_a_modest_guest

DELETES_SLOWLY = """
import time
from harvester_agent.runner.workspace import Workspace
remove = Workspace.remove
Workspace.remove = lambda self: time.sleep(3) or remove(self)
import harvester.__main__
"""
SLOW_AGENT = (sys.executable, "-c", DELETES_SLOWLY)


@pytest.mark.full
def test_only_one_guest_leaves_for_a_disk_that_it_has_filled(lab):
    program = (*with_own_disk(workspace.ROOT, "100m")[:-1], *SLOW_AGENT)
    is_unharmed = beside_a_modest_guest(lab, program=program)
    run = lab.admin.remote_run("sh", "-c", FILLER.format("."))
    until(lambda: "down to the owner's reserve" in run.err)
    assert is_unharmed()


@pytest.mark.full
def test_an_agent_that_stops_without_its_coordinator_leaves_no_workspace(lab):
    agent = lab.server("a", program=SLOW_AGENT)
    job = lab.admin.submit("--checkpoint", "off", "sh", "-c", "echo ready; sleep 60")
    lab.await_output(job, "ready")
    assert list(workspace.ROOT.glob(f"harvester-*-{job}-*"))
    lab.admin.daemon.stop(signal.SIGKILL)

    agent.daemon.stop(signal.SIGTERM)

    assert not list(workspace.ROOT.glob(f"harvester-*-{job}-*"))


def test_a_deletion_that_was_cut_short_is_finished_later(tmp_path):
    key = AttemptKey("home", "0123456789abcdef", 0, 1)
    first = workspace.Workspace(key, root=tmp_path)
    first.create()
    first.set_aside()
    first.claim.unlink()

    workspace.Workspace(key, aside=True, root=tmp_path).remove()

    assert not list(tmp_path.iterdir())
