"""Dask's side: a scheduler and one worker, as its commands start them."""

import sys

from benchmarks.measuring import idle_cost, seconds_to_run
from harness.lab import BIN, Command, Lab
from harness.waiting import until

ADDRESS = "tcp://127.0.0.1:8786"
CLIENT = f"""
import subprocess
from distributed import Client
with Client({ADDRESS!r}) as client:
    assert client.submit(subprocess.call, ["true"], pure=False).result() == 0
"""


def _start(lab: Lab) -> Command:
    lab.start("scheduler", BIN / "dask", "scheduler", "--host", "127.0.0.1", "--no-dashboard")
    worker = lab.start("worker", BIN / "dask", "worker", ADDRESS, "--nthreads", "1", "--no-dashboard")
    until(lambda: "Registered to" in worker.err)
    return worker


def submit_s(lab: Lab) -> float:
    worker = _start(lab)
    seconds = seconds_to_run([sys.executable, "-c", CLIENT], 20)
    worker.stop()
    return seconds


def idle(lab: Lab) -> tuple[float, float]:
    worker = _start(lab)
    cost = idle_cost(worker.process.pid)
    worker.stop()
    return cost
