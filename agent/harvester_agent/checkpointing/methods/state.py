"""Saves a script that calls `harvester.state()` at its safe points. To resume, it runs from its top again."""

from harvester.model import Capabilities, JobSpec, Snapshot
from harvester_agent.checkpointing.methods.base import CheckpointMethod

PYTHON = "Python"
"""This capability gives the version of Python that a job gets if it brings none of its own."""


class StateMethod(CheckpointMethod):
    name = "state"
    saves_memory = True

    def signal_for(self, spec: JobSpec) -> str | None:
        return None  # Each safe point looks at the flag.

    def requirements(self, spec: JobSpec, snapshot: Snapshot) -> Capabilities:
        return python_requirement(spec, snapshot)

    def may_start_early(self, *, is_contained: bool) -> bool:
        return is_contained  # The script runs again from its first line, and may do anything.


def python_requirement(spec: JobSpec, snapshot: Snapshot) -> Capabilities:
    """Requires the Python that wrote the memory, unless the job names its own and so gets it anywhere."""
    if spec.python or (spec.environment and spec.environment.brings_python) or snapshot.python is None:
        return ()
    return ((PYTHON, snapshot.python),)
