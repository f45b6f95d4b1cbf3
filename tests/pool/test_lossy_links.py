"""A move between network namespaces, over links that are slow and drop packets."""

import re
import sys

import pytest

from harness import namespaces, programs
from harness.lab import BIN
from harness.namespaces import run
from harness.waiting import until
from pool.test_precopy import SCRIPTS

LOSS = """
add table inet loss
add chain inet loss in { type filter hook input priority 0; }
add rule inet loss in iifname != lo numgen random mod 100 < 2 counter drop
"""


def slow_namespace(lab, number):
    inside = namespaces.far_namespace(lab, number)
    for side in ((), inside):
        run(*side, *f"tc qdisc add dev link{number} root tbf rate 20mbit burst 16k latency 100ms".split())
    run(*inside, "nft", "--file", "-", input=LOSS)
    return inside


def move(lab):
    run("nft", "--file", "-", input=LOSS)
    near, far = (slow_namespace(lab, number) for number in (1, 2))
    lab.admin.start_daemon(BIN / "harvester", "coordinator", "--listen", "10.0.1.1:0")
    lab.await_coordinator()
    programs.install(lab, SCRIPTS["process"])
    lab.server("first", program=(*near, BIN / "harvester"))
    job = lab.admin.remote_run("--env", "WAY=process", "--env", "BALLAST=4", "--env", "CHURN=1", "job.py")
    until(lambda: job.out)
    lab.server("second", program=(*far, BIN / "harvester"))

    lab.admin.do("migrate", "last", "--migrate", "precopy")

    assert job.finish().out == "starting\nfinished\n"
    moved = lab.read("result")
    run(sys.executable, "job.py", cwd=lab.project, env={"WAY": "plain", "BALLAST": "4"})
    assert moved == lab.read("result")
    assert lab.route() == [("first", "migrate"), ("second", "exit")] and lab.job().moves[0].way == "precopy"
    assert lab.job().checkpoint_method == "process"
    for side in ((), far):
        assert int(re.search(r"packets (\d+)", run(*side, "nft", "list", "ruleset"))[1]) > 10


@pytest.mark.full
def test_a_move_over_a_slow_and_lossy_link(tmp_path):
    namespaces.in_own_network(__file__, tmp_path)


if __name__ == "__main__":
    namespaces.play(move)
