"""Gives a job what Slurm would on a compute node: `srun`, `scontrol`, and the variables of the machine."""

from dataclasses import replace

import msgspec

from harvester.batch_files.plan import JobPlan, Line, Refused


def in_allocation(plan: JobPlan, *, ntasks: int, nodes_line: Line) -> JobPlan:
    """Returns the plan with each task's command wrapped. Call it last.

    `ntasks` is the job's number of Slurm tasks, whether the script gives it or not. `plan.request.nodes` is
    the least number of machines that the script takes, and `nodes_line` is where it says so.
    """
    if plan.request.nodes > 1:
        raise Refused(nodes_line, "a batch script runs on one machine here; write --nodes=1")
    wrapper = ("/bin/sh", "-c", 'exec "$@"', "slurm")
    tasks = tuple(msgspec.structs.replace(task, command=(*wrapper, *task.command)) for task in plan.tasks)
    return replace(plan, tasks=tasks)
