"""Two jobs with one large input on one machine, of which the second has another script."""

import os
import time
from typing import NamedTuple

from harness.lab import Lab
from harness.waiting import until

MIB = 1 << 20
_PATIENCE_S = 600


class SecondJob(NamedTuple):
    fetched_percent: float
    """Of the input's size."""
    start_percent: float
    """Of the first job's time from `remote-run` to its first instruction."""
    first_start_s: float
    second_start_s: float


def second_job(lab: Lab, size: int = 1024 * MIB) -> SecondJob:
    lab.coordinator()
    agent = lab.enrol("a", "agent")
    relay = agent.behind_relay()
    lab.run_agent(agent, "--dedicated")
    with open(lab.project / "data", "wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(size // MIB))

    def seconds_to_start(name: str) -> float:
        lab.write({"job.sh": f"date +%s.%N  # {name}"})
        began = time.time()
        run = lab.admin.remote_run("sh", "job.sh")
        until(lambda: run.process.poll() is not None, "the job to end", timeout_s=_PATIENCE_S)
        return float(run.finish().out) - began

    first_s = seconds_to_start("first")
    before = relay.bytes_down
    second_s = seconds_to_start("second")
    return SecondJob(100 * (relay.bytes_down - before) / size, 100 * second_s / first_s, first_s, second_s)
