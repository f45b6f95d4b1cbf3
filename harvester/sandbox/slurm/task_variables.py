"""Gives each task of a step its variables."""

import re
from collections.abc import Mapping

from harvester.sandbox.slurm import CPUS_VARIABLE
from harvester.sandbox.slurm.step import Step, job_gpus

_ALWAYS_EXPORTED = (
    *("SLURM", "TMPDIR", "CUDA_VISIBLE_DEVICES"),
    # Through these a job finds the software that has travelled with it, and MPI finds its settings.
    *("HARVESTER_", "LD_LIBRARY_PATH", "PYTHONPATH", "OMPI_", "PRTE_", "PMIX_", "HYDRA_", "UCX_"),
)
_OF_A_RANK = re.compile(r"PMI_(FD|RANK|SIZE)$|PMIX_(?!MCA_)")


def of_step(step: Step, step_id: int, variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that all of a step's tasks have."""
    tasks = len(step.commands)
    shared = _exported(step.options.get("export", "ALL"), variables)
    # A step inside another must not join that one's ranks.
    shared = {name: value for name, value in shared.items() if not _OF_A_RANK.match(name)}
    shared |= {
        "SLURM_STEP_ID": str(step_id),
        "SLURM_STEPID": str(step_id),
        "SLURM_STEP_NODELIST": variables.get("SLURM_JOB_NODELIST", ""),
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_TASKS_PER_NODE": str(tasks),
        "SLURM_GTIDS": ",".join(map(str, range(tasks))),
        "SLURM_NODEID": "0",
        "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1",
        "SLURM_SRUN_COMM_HOST": "127.0.0.1",
    }
    if not step.has("preserve-env"):
        shared |= dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"), str(tasks))
    if "job-name" in step.options:
        shared["SLURM_JOB_NAME"] = step.options["job-name"]
    if "cpus-per-task" in step.options:
        shared["SLURM_CPUS_PER_TASK"] = str(step.cpus_per_task)
    job_cpus = int(variables[CPUS_VARIABLE])
    if "cpus-per-task" in step.options or step.has("exact") or step.has("exclusive"):
        shared["SLURM_CPUS_ON_NODE"] = str(min(job_cpus, tasks * step.cpus_per_task))
    if step.cpus_per_task < job_cpus:
        # Slurm would bind the task to its cpus, but the agent moves a whole job between cores.
        shared.setdefault("OMP_NUM_THREADS", str(step.cpus_per_task))
    return shared


def of_task(step: Step, reserved_gpus: list[int], rank: int, variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that differ between tasks. `reserved_gpus` are places in the job's list."""
    own = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}
    gpus = job_gpus(variables)
    places = list(range(len(gpus))) if step.gpus is None else reserved_gpus
    if places:
        own["SLURM_STEP_GPUS"] = ",".join(map(str, places))
    if step.gpus_per_task:
        places = places[rank * step.gpus_per_task : (rank + 1) * step.gpus_per_task]
    if step.gpus is not None:
        own["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[place] for place in places)
        own["SLURM_GPUS_ON_NODE"] = str(len(places))
    return own


def _exported(export: str, variables: Mapping[str, str]) -> dict[str, str]:
    """As in Slurm, a value that follows ALL does not replace one that is set already."""
    entries = [entry.partition("=") for entry in export.split(",") if entry]
    named = {name for name, has_value, _ in entries if not has_value}
    takes_all = "ALL" in map(str.upper, named)
    kept = {
        name: value
        for name, value in variables.items()
        if takes_all or name in named or name.startswith(_ALWAYS_EXPORTED)
    }
    given = {name: value for name, has_value, value in entries if has_value}
    return given | kept if takes_all else kept | given
