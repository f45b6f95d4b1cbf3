"""Dask and scikit-learn themselves, from an environment that has them."""

import shutil

import pytest

from harness.systems import CHECKOUT, SYSTEMS
from harness.waiting import until

pytestmark = pytest.mark.full

BIN = SYSTEMS / "dataflow/bin"
THROUGH_EVICTIONS = """
import os, sys, time
import dask.array, distributed, numpy
from harvester.dask import Cluster

def slowly(block, shared):
    while not os.path.exists(f"{shared}/go"):
        time.sleep(0.05)
    return block

def machines(client):
    return sorted(client.run(os.getenv, "HARVESTER_MACHINE").values())

with Cluster(maximum=2) as cluster, distributed.Client(cluster) as client:
    assert cluster.scheduler_address.startswith("tls://") and not machines(client)
    data = numpy.random.default_rng(0).random((1200, 1200))
    cluster.adapt(minimum=2, maximum=2)
    client.wait_for_workers(2)
    x = (dask.array.from_array(data, chunks=300) * 2).persist()
    precious = client.scatter(list(range(8)))  # These cannot be computed again.
    distributed.wait(x)
    total = client.compute((x.map_blocks(slowly, sys.argv[1], dtype=float, meta=data) @ x.T).sum())
    print("at work on", *machines(client), flush=True)
    assert numpy.isclose(total.result(), (4 * data @ data.T).sum())
    assert client.gather(precious) == list(range(8))
    assert all(address.startswith("tls://") for address in client.scheduler_info()["workers"])
    print("right", flush=True)
"""
WITH_DEMAND = """
import time
import distributed
from harvester.dask import Cluster

with Cluster() as cluster, distributed.Client(cluster) as client:
    assert not client.nthreads()
    calls = client.map(lambda n: time.sleep(0.5) or n, range(40))
    client.wait_for_workers(2, timeout=60)
    assert client.gather(calls) == list(range(40))
    del calls
    while client.nthreads():
        time.sleep(0.2)
"""
PROBING = """
import socket
import distributed
from harvester.dask import Cluster

def reaches(family, address):
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0

services = [socket.create_server(("127.0.0.1", 0)), socket.create_server("", family=socket.AF_UNIX)]
targets = [(service.family, service.getsockname()) for service in services]
with Cluster(1) as cluster, distributed.Client(cluster) as client:
    print([reaches(*each) for each in targets], [client.submit(reaches, *each).result() for each in targets])
"""


def server(lab, name, *flags):
    return lab.server(name, "--allow-network", *flags, program=(BIN / "harvester",))


def test_an_array_computation_is_right_through_two_evictions(lab):
    share = ("--share", str(shared := lab.shared_folder()))
    for name in "ab":
        server(lab, name, *share)
    lab.write({"main.py": THROUGH_EVICTIONS})
    run = lab.admin.start(BIN / "python", "main.py", shared)
    until(lambda: "at work on a b" in run.out or run.process.poll() is not None)
    for leaving, coming in ("ac", "bd"):
        server(lab, coming, *share)
        lab.agents[leaving].do("pause")
        until(lambda: lab.agents[coming].guests() and not lab.agents[leaving].guests())  # noqa: B023
        job = next(each["id"] for each in lab.admin.json("jobs") if each["attempts"][-1]["machine"] == coming)
        until(lambda: lab.admin.harvester("logs", job).finish().err.count("Registered to") == 2)  # noqa: B023
    (shared / "go").touch()
    assert "right" in run.finish().out
    until(lambda: all(each["state"] in ("done", "cancelled") for each in lab.admin.json("jobs")))
    jobs = lab.admin.json("jobs")
    assert [job["attempts"][0]["ended_by"] for job in jobs] == ["owner", "owner"]


def test_a_cluster_grows_and_shrinks_with_demand(lab):
    server(lab, "a", "--cpus", "2")
    lab.write({"main.py": WITH_DEMAND})
    lab.admin.start(BIN / "python", "main.py").finish()
    until(lambda: not lab.guests())


def test_a_grid_search_finds_what_it_finds_here(lab):
    server(lab, "a", "--cpus", "2")
    shutil.copy(CHECKOUT / "examples/grid_search.py", lab.project)
    there, here = (
        lab.admin.start(BIN / "python", "grid_search.py", name).finish().out
        for name in ("harvester", "sequential")
    )
    assert there == here and "gamma" in here
    assert lab.job().state == "done" and lab.job().tasks["done"] > 1


def test_a_worker_reaches_its_scheduler_and_no_other_service_of_its_machine(lab):
    server(lab, "a")
    lab.write({"main.py": PROBING})
    assert lab.admin.start(BIN / "python", "main.py").finish().out == "[True, True] [False, False]\n"
