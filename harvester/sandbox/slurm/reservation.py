"""Shares a job's cpus and GPUs among its steps, and numbers the steps.

Each cpu and GPU is one byte of a file, which a step locks. So the kernel frees them however the step ends.
The first byte's lock lets one step look at a time, and the file's length counts the steps.
"""

import fcntl
import os
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from harvester.sandbox.slurm import CPUS_VARIABLE, STEPS_FILE_VARIABLE, CommandError
from harvester.sandbox.slurm.step import Step, job_gpus

assert sys.platform != "win32"

_POLL_S = 0.1


class Reservation(NamedTuple):
    step_id: int
    gpus: list[int]
    """These are places in the job's list of GPUs."""


def reserve(step: Step, variables: Mapping[str, str]) -> Reservation:
    """Waits until enough is free for the step, and holds that until this process ends."""
    cpus = range(1, 1 + int(variables[CPUS_VARIABLE]))
    gpus = range(cpus.stop, cpus.stop + len(job_gpus(variables)))
    try:
        file = os.open(variables[STEPS_FILE_VARIABLE], os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise CommandError(f"cannot record the step in {error.filename}: {error.strerror}") from None
    while True:
        fcntl.lockf(file, fcntl.LOCK_EX, 1)
        if step.overlaps:
            return _number_step(file, list(range(step.gpus or 0)))
        has_cpus = _lock_some(file, cpus, len(step.commands) * step.cpus_per_task) is not None
        if has_cpus and (taken := _lock_some(file, gpus, step.gpus or 0)) is not None:
            return _number_step(file, taken)
        fcntl.lockf(file, fcntl.LOCK_UN)
        time.sleep(_POLL_S)


def _number_step(file: int, gpus: list[int]) -> Reservation:
    step_id = os.fstat(file).st_size
    os.ftruncate(file, step_id + 1)
    fcntl.lockf(file, fcntl.LOCK_UN, 1)
    return Reservation(step_id, gpus)


def _lock_some(file: int, offsets: range, count: int) -> list[int] | None:
    """Locks this many of the bytes, and returns their places among those. None means too few were free."""
    taken: list[int] = []
    for place, offset in enumerate(offsets):
        if len(taken) == count:
            break
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            continue
        taken.append(place)
    return taken if len(taken) == count else None
