"""What an unchanged conda environment of 200 packages costs, at the submitter and on the agent."""

import subprocess
import time
from statistics import median

from benchmarks.ours import added_ms
from harness.conda import SUBDIR, Server, pretend_installed
from harness.lab import BIN, Lab
from harvester.model import CondaEnvironment, CondaPackage, Environment

PACKAGES = 200


def _publish(lab: Lab) -> list[dict[str, str]]:
    """Starts a pool whose members use a mirror with the packages, and returns their records."""
    mirror = Server(lab.root / "mirror", lab.cleanup)
    lab.env["CONDA_CHANNEL_ALIAS"] = mirror.url
    lab.coordinator()
    channel = mirror.channel("conda-forge")
    records = [channel.package(f"tool{number}") for number in range(PACKAGES)]
    return [each | {"url": f"{mirror.url}/conda-forge/{SUBDIR}/{each['fn']}"} for each in records]


def cached_ms(lab: Lab, rounds: int = 100) -> float:
    """Returns what the cached environment adds to a job."""
    packages = (CondaPackage(each["fn"], each["sha256"], f"conda-forge/{SUBDIR}") for each in _publish(lab))
    environment = Environment(conda=CondaEnvironment(SUBDIR, tuple(packages)))
    lab.server("walled")
    return added_ms(lab, {"environment": environment}, {}, rounds)


def pinning_ms(lab: Lab, rounds: int = 30) -> float:
    """Returns how much longer a submission takes when the environment, which has a Python, is active."""
    *records, last = _publish(lab)
    python = last | {"name": "python", "url": last["url"].replace(last["fn"], "python-3.12.0-0.tar.bz2")}
    active = pretend_installed(lab.root / "work", *records, python)
    lab.server("desk")
    lab.admin.do("drain", "desk")  # It tells submitters what it can fetch, and runs nothing.

    def submit_ms(variables: dict[str, str]) -> float:
        began = time.perf_counter()
        command = [BIN / "remote-run", "-d", "true"]
        env = lab.env | lab.admin.env | variables
        subprocess.run(command, cwd=lab.project, env=env, check=True, capture_output=True)
        return (time.perf_counter() - began) * 1000

    return median(submit_ms(active) - submit_ms({}) for _ in range(rounds))
