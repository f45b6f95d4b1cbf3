"""Works out what a job step runs and needs, from the options of `srun` and the variables of its job."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harvester.sandbox.slurm import CPUS_VARIABLE, GPUS_VARIABLE, CommandError
from harvester.sandbox.slurm.times import limit_minutes

_TASKS_MAX = 512
"""This is Slurm's own default limit for one machine."""
_FROM_VARIABLES = {
    "cpus-per-task": "SRUN_CPUS_PER_TASK",
    "exact": "SLURM_EXACT",
    "export": "SLURM_EXPORT_ENV",
    "kill-on-bad-exit": "SLURM_KILL_BAD_EXIT",
    "label": "SLURM_LABELIO",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "open-mode": "SLURM_OPEN_MODE",
    "overcommit": "SLURM_OVERCOMMIT",
    "overlap": "SLURM_OVERLAP",
    "unbuffered": "SLURM_UNBUFFEREDIO",
}
_REFUSED = {
    "container": "call the container's runtime in the command",
    "epilog": "run it after srun",
    "het-group": "use --multi-prog",
    "prolog": "run it before srun",
    "task-epilog": "run it in a script with the task's command",
    "task-prolog": "run it in a script with the task's command",
    "test-only": "leave it out",
}


class Step(NamedTuple):
    """One call of `srun`."""

    options: Mapping[str, str]
    commands: list[list[str]]
    """There is one for each task."""
    cpus_per_task: int
    gpus: int | None
    """With None, the step sees all of the job's GPUs, and keeps no other step from them."""
    gpus_per_task: int
    overlaps: bool
    """The step does not wait for other steps to leave its cpus."""
    time_limit_s: int
    wait_s: int
    """The step ends this long after its first task has. Neither of these two limits holds if it is 0."""

    def has(self, switch: str) -> bool:
        return _is_on(self.options, switch)


def plan(given: Mapping[str, str], command: list[str], variables: Mapping[str, str]) -> Step:
    options = {name: variables[each] for name, each in _FROM_VARIABLES.items() if each in variables}
    options |= given
    for name in sorted(options.keys() & _REFUSED.keys()):
        raise CommandError(f"--{name} does not work in Harvester; {_REFUSED[name]}")
    if not command:
        raise CommandError("No command given to execute.")
    tasks = _count_tasks(options, variables)
    gpus, gpus_per_task = _count_gpus(options, variables, tasks)
    return Step(
        options,
        _read_programs(command, tasks) if "multi-prog" in options else [command] * tasks,
        _count_cpus_per_task(options, variables, tasks),
        gpus,
        gpus_per_task,
        # A step inside another would wait for ever for the cpus of its own parent.
        overlaps=_is_on(options, "overlap") or _is_on(options, "overcommit") or "SLURM_STEP_ID" in variables,
        time_limit_s=_time_limit_s(options.get("time", "0")),
        wait_s=_number(options.get("wait", "0"), "--wait", least=0),
    )


def job_gpus(variables: Mapping[str, str]) -> list[str]:
    return [gpu for gpu in variables.get(GPUS_VARIABLE, "").split(",") if gpu]


def _is_on(options: Mapping[str, str], switch: str) -> bool:
    return options.get(switch, "0") != "0"


def _number(text: str, what: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise CommandError(f'Invalid numeric value "{text}" for {what}.')
    return int(text)


def _cannot_create(variables: Mapping[str, str], cause: str) -> CommandError:
    return CommandError(f"Unable to create step for job {variables.get('SLURM_JOB_ID')}: {cause}")


def _count_tasks(options: Mapping[str, str], variables: Mapping[str, str]) -> int:
    """As in Slurm, the job's number of tasks outranks the step's --ntasks-per-node."""
    written = options.get("ntasks", variables.get("SLURM_NTASKS", options.get("ntasks-per-node", "1")))
    tasks = _number(written, "--ntasks")
    nodes = _number(options.get("nodes", "1").partition("-")[0], "--nodes")
    if nodes > 1 and not (tasks == 1 and "ntasks" in options):
        raise CommandError(f"Only allocated 1 nodes asked for {nodes}")
    if tasks > _TASKS_MAX:
        raise _cannot_create(variables, f"a step has at most {_TASKS_MAX} tasks")
    return tasks


def _count_cpus_per_task(options: Mapping[str, str], variables: Mapping[str, str], tasks: int) -> int:
    """Some versions of Slurm give a step its job's --cpus-per-task. It gets that many here if they fit."""
    job_cpus = int(variables[CPUS_VARIABLE])
    if "cpus-per-task" in options:
        cpus = _number(options["cpus-per-task"], "--cpus-per-task")
    else:
        inherited = _number(variables.get("SLURM_CPUS_PER_TASK") or "1", "SLURM_CPUS_PER_TASK")
        cpus = max(1, min(inherited, job_cpus // tasks))
    if tasks * cpus > job_cpus and not _is_on(options, "overcommit"):
        raise _cannot_create(variables, "More processors requested than permitted")
    return cpus


def _count_gpus(
    options: Mapping[str, str], variables: Mapping[str, str], tasks: int
) -> tuple[int | None, int]:
    """Returns the step's GPUs, and those that each task has to itself. A count may follow a type."""

    def count(text: str) -> int:
        last = text.rpartition(":")[2]
        return _number(last, "the GPUs", least=0) if last.isdigit() else 1

    resources = options.get("gres", "").replace("gres/", "").replace("gres:", "").split(",")
    of_resources = ["0" if each == "none" else each for each in resources if re.match(r"gpu\b|none$", each)]
    totals = [options[name] for name in ("gpus", "gpus-per-node") if name in options] + of_resources
    inherited = "0" if totals else variables.get("SLURM_GPUS_PER_TASK", "0")
    per_task = count(options.get("gpus-per-task", inherited))
    if not (totals or per_task):
        return None, 0
    total = max([per_task * tasks, *map(count, totals)])
    if total > len(job_gpus(variables)):
        raise _cannot_create(variables, "Invalid generic resource (gres) specification")
    return total, per_task


def _time_limit_s(text: str) -> int:
    if (minutes := limit_minutes(text)) is None:
        raise CommandError("Invalid --time specification")
    return minutes * 60


def _read_programs(command: Sequence[str], tasks: int) -> list[list[str]]:
    """Reads the file of --multi-prog. In it `%t` is a task's number, and `%o` its place in its line."""
    path, *extra = command
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = [
                shlex.split(line, comments=True) for line in file.read().replace("\\\n", "").splitlines()
            ]
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot read the configuration file {path}: {error}") from None
    commands: dict[int, list[str]] = {}
    for ranks, *words in filter(None, lines):
        if not words:
            raise CommandError(f"{path} names no program for task {ranks}")
        for offset, rank in enumerate(_ranks(ranks, tasks, path)):
            filled = [word.replace("%t", str(rank)).replace("%o", str(offset)) for word in words]
            commands.setdefault(rank, [*filled, *extra])
    for rank in sorted(set(range(tasks)) - commands.keys()):
        raise CommandError(f"Configuration file {path} invalid, no record for task id {rank}")
    return [commands[rank] for rank in range(tasks)]


def _ranks(text: str, tasks: int, path: str) -> list[int]:
    if text == "*":
        return list(range(tasks))
    ranks: list[int] = []
    for span in text.split(","):
        first, _, last = span.partition("-")
        start, end = (_number(each, f"a task in {path}", least=0) for each in (first, last or first))
        if end >= tasks:
            raise CommandError(f"{path} names task {end}, and the step has only {tasks}; raise --ntasks")
        ranks += range(start, end + 1)
    return ranks
