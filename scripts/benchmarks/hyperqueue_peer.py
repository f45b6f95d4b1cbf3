"""HyperQueue's side, through its Python package: a server and one worker of two cores, in one process."""

import subprocess
import sys

from benchmarks.measuring import idle_cost
from harness.lab import Lab
from harness.waiting import until

SERVER = """
import sys
from hyperqueue import LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster(sys.argv[1], WorkerConfig(cores=2)):
    print("up", flush=True)
    sys.stdin.read()
"""
SWEEP = """
import sys, time
from hyperqueue import Client, Job
client, job = Client(sys.argv[1]), Job()
for _ in range(int(sys.argv[2])):
    job.program(["true"], stdout=None, stderr=None)
began = time.perf_counter()
assert client.wait_for_jobs([client.submit(job)])
print(time.perf_counter() - began)
"""
ONE = """
import os, sys, time
from hyperqueue import Client, Job
client, job, mark = Client(sys.argv[1]), Job(), f"{sys.argv[1]}/{os.getpid()}"
job.program(["touch", mark], stdout=None, stderr=None)
client.submit(job)
while not os.path.exists(mark):  # Its own wait looks only once a second.
    time.sleep(0.001)
"""


class Server:
    def __init__(self, lab: Lab) -> None:
        (folder := lab.root / "hyperqueue").mkdir()
        server = lab.start("hyperqueue", sys.executable, "-c", SERVER, folder)
        until(lambda: "up" in server.out)
        self.pid = server.process.pid
        self.folder = folder
        self.one_job = [sys.executable, "-c", ONE, folder]

    def sweep_s(self, count: int) -> float:
        """From the submission on: the client's start and its listing of the tasks are left out."""
        done = subprocess.run(
            [sys.executable, "-c", SWEEP, self.folder, str(count)], check=True, capture_output=True
        )
        return float(done.stdout.split()[-1])


def idle(lab: Lab) -> tuple[float, float]:
    """With its server and Python, since the package cannot run a worker alone."""
    (server := Server(lab)).sweep_s(1)
    return idle_cost(server.pid)
