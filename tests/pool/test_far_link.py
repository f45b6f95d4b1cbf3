"""A move between network namespaces, over links that are slow and drop packets."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.lab import BIN, Lab
from harness.waiting import until
from pool.test_precopy import SCRIPTS

LOSS = """
add table inet loss
add chain inet loss in { type filter hook input priority 0; }
add rule inet loss in iifname != lo numgen random mod 100 < 2 counter drop
"""


def run(*command, **options):
    return subprocess.run(map(str, command), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def far_namespace(lab, number):
    """The start of a command that runs in it."""
    holder = lab.start("holder", "unshare", "--net", "sh", "-c", "echo up; exec cat")
    until(lambda: holder.out)
    inside, link = ("nsenter", "--net", "--target", holder.process.pid), f"link{number}"
    run("ip", "link", "add", "name", link, "type", "veth", "peer", "name", link, "netns", holder.process.pid)
    for side, host in (((), 1), (inside, 2)):
        run(*side, "ip", "address", "add", f"10.0.{number}.{host}/24", "dev", link)
        run(*side, "ip", "link", "set", link, "up", "gso_max_size", 1500)
        run(
            *side,
            "tc",
            "qdisc",
            "add",
            "dev",
            link,
            "root",
            "tbf",
            "rate",
            "20mbit",
            "burst",
            "16k",
            "latency",
            "100ms",
        )
    run(*inside, "ip", "route", "add", "default", "via", f"10.0.{number}.1")
    run(*inside, "nft", "--file", "-", input=LOSS)
    return inside


def move(lab):
    run("ip", "link", "set", "lo", "up")
    run("nft", "--file", "-", input=LOSS)
    near, far = (far_namespace(lab, number) for number in (1, 2))
    lab.admin.start_daemon(BIN / "harvester", "coordinator", "--listen", "10.0.1.1:0")
    lab.await_coordinator()
    lab.write({"job.py": SCRIPTS["frames"]})
    lab.server("first", program=(*near, BIN / "harvester"))
    job = lab.admin.remote_run("--env", "BALLAST=4", "--env", "CHURN=1", "job.py")
    until(lambda: job.out)
    lab.server("second", program=(*far, BIN / "harvester"))

    lab.admin.do("migrate", "last", "--migrate", "precopy")

    assert job.finish().out == "starting\nfinished\n"
    moved = lab.read("result")
    run(sys.executable, "job.py", cwd=lab.project, env={"BALLAST": "4"})
    assert moved == lab.read("result")
    assert lab.route() == [("first", "migrate"), ("second", "exit")] and lab.job().moves[0].way == "precopy"
    for side in ((), far):
        assert int(re.search(r"packets (\d+)", run(*side, "nft", "list", "ruleset"))[1]) > 10


@pytest.mark.full
def test_a_move_over_a_slow_and_lossy_link(tmp_path):
    paths = {"PYTHONPATH": str(Path(__file__).parents[1]), "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    own_network = ("unshare", "--user", "--map-root-user", "--net")
    run(*own_network, sys.executable, "-P", __file__, tmp_path, env=os.environ | paths)


if __name__ == "__main__":
    with contextlib.closing(Lab(Path(sys.argv[1]))) as far_lab:
        try:
            move(far_lab)
        finally:
            print(far_lab.transcript(), file=sys.stderr)
