"""Recognises the scripts that submitit writes, which pass a function and its result through a folder."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import msgspec

from harvester.batch_files.plan import JobPlan
from harvester.model.task_setup import TaskSetup
from harvester.sandbox.slurm import LOG_VARIABLES

_COMMAND = re.compile(rb"(?m)^[^#\n]*\s-m submitit\.core\._submit (.+)$")
_SYMBOL = re.compile("%[jtAa]")


def folder_pattern(script: bytes) -> str | None:
    """Returns the executor's folder, which may hold symbols such as `%j`, if the script is submitit's."""
    if found := _COMMAND.search(script):
        with suppress(ValueError, IndexError):
            return os.path.abspath(shlex.split(os.fsdecode(found[1]))[0])
    return None


def adapt(plan: JobPlan, pattern: str) -> JobPlan:
    """Sends the executor's folder, and lets the logs that submitit's step writes by name grow in place."""

    def with_logs_named(task: TaskSetup) -> TaskSetup:
        logs = {LOG_VARIABLES[1]: task.stdout, LOG_VARIABLES[2]: task.stderr}
        return msgspec.structs.replace(task, variables=task.variables | logs)

    return replace(plan, tasks=tuple(map(with_logs_named, plan.tasks)), side_folders=(top_folder(pattern),))


def top_folder(pattern: str) -> Path:
    """Returns the part of the folder that all of the executor's jobs share."""
    return Path(*takewhile(lambda part: not _SYMBOL.search(part), Path(pattern).parts))


def pickles_of(pattern: str, number: int, indices: Sequence[int] | None) -> list[str]:
    """Names the files that submitit moves into place once sbatch has returned. Each task loads one."""
    return [_pickle_of(pattern, number, index) for index in indices or (None,)]


def _pickle_of(pattern: str, number: int, index: int | None) -> str:
    job = str(number) if index is None else f"{number}_{index}"
    symbols = {"%j": job, "%t": "0", "%A": str(number), "%a": str(index)}
    return os.path.join(_SYMBOL.sub(lambda found: symbols[found[0]], pattern), f"{job}_submitted.pkl")
