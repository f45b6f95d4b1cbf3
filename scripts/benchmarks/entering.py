"""How long it takes to run a command inside a running job."""

import os

from benchmarks.measuring import seconds_to_run
from harness.lab import BIN, Lab


def exec_s(lab: Lab, rounds: int = 20) -> float:
    lab.coordinator()
    lab.server("server")
    job = lab.admin.submit("sh", "-c", "echo ready; exec sleep 600")
    lab.await_output(job, "ready")
    command = [BIN / "harvester", "exec", job, "--", "true"]
    return seconds_to_run(command, rounds, cwd=lab.project, env=os.environ | lab.admin.env)
