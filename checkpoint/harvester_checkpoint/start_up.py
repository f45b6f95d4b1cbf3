"""Prepares a job's Python as it starts. `sitecustomize` calls this."""

import os
import sys
from importlib.machinery import PathFinder

from harvester_checkpoint import control, cpu_count, whole_writes


def prepare_job(own_folder: str) -> None:
    """`own_folder` is the entry of `sys.path` in which Python has found our `sitecustomize`."""
    cpu_count.follow_the_variable()
    whole_writes.finish_short_writes()
    try:
        _run_shadowed_sitecustomize(own_folder)
    finally:
        if control.VARIABLE in os.environ:
            _attach_frames()


def _run_shadowed_sitecustomize(own_folder: str) -> None:
    others = [folder for folder in sys.path if folder != own_folder]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _attach_frames() -> None:
    from harvester_checkpoint.runtime import agent_channel

    if (to_agent := agent_channel.to_agent()) and to_agent.config.frames:
        from harvester_checkpoint.frames import job

        job.attach()
