"""The `SLURM_*` variables that are known at submission. A variable that Slurm leaves unset is left unset."""

from itertools import groupby

from harvester.batch_files.slurm import values
from harvester.batch_files.slurm.context import Submitter
from harvester.batch_files.slurm.resources import Resources
from harvester.batch_files.slurm.settings import Settings
from harvester.batch_files.slurm.values import ArrayIndices

CLUSTER_NAME = "harvester"

_AS_WRITTEN = {
    "account": "SLURM_JOB_ACCOUNT",
    "qos": "SLURM_JOB_QOS",
    "reservation": "SLURM_JOB_RESERVATION",
    "dependency": "SLURM_JOB_DEPENDENCY",
    "distribution": "SLURM_DISTRIBUTION",
    "ntasks-per-node": "SLURM_NTASKS_PER_NODE",
    "ntasks-per-core": "SLURM_NTASKS_PER_CORE",
    "ntasks-per-socket": "SLURM_NTASKS_PER_SOCKET",
    "ntasks-per-gpu": "SLURM_NTASKS_PER_GPU",
    "threads-per-core": "SLURM_THREADS_PER_CORE",
    "cpus-per-gpu": "SLURM_CPUS_PER_GPU",
    "gpus": "SLURM_GPUS",
    "gpus-per-node": "SLURM_GPUS_PER_NODE",
    "gpus-per-socket": "SLURM_GPUS_PER_SOCKET",
    "gpus-per-task": "SLURM_GPUS_PER_TASK",
    "gpu-bind": "SLURM_GPU_BIND",
    "gpu-freq": "SLURM_GPU_FREQ",
    "tres-per-task": "SLURM_TRES_PER_TASK",
}
_IN_MEBIBYTES = {
    "mem": "SLURM_MEM_PER_NODE",
    "mem-per-cpu": "SLURM_MEM_PER_CPU",
    "mem-per-gpu": "SLURM_MEM_PER_GPU",
}


def job_variables(
    settings: Settings, resources: Resources, submitter: Submitter, *, name: str, partition: str
) -> dict[str, str]:
    """Returns the variables that all of a job's tasks share."""
    always = {
        "ENVIRONMENT": "BATCH",
        "SLURM_CLUSTER_NAME": CLUSTER_NAME,
        "SLURM_JOB_NAME": name,
        "SLURM_JOB_PARTITION": partition,
        "SLURM_JOB_USER": submitter.user,
        "SLURM_JOB_UID": submitter.user_id,
        "SLURM_JOB_GID": submitter.group_id,
        "SLURM_SUBMIT_DIR": submitter.folder,
        "SLURM_SUBMIT_HOST": submitter.host,
        "SLURM_JOB_NUM_NODES": resources.nodes,
        "SLURM_NNODES": resources.nodes,
        "SLURM_CPUS_ON_NODE": resources.cpus,
        "SLURM_JOB_CPUS_PER_NODE": _compressed((resources.cpus,) * resources.nodes),
        "SLURM_TASKS_PER_NODE": _compressed(resources.tasks_on_nodes),
        "SLURM_NODE_ALIASES": "(null)",
        "SLURM_PRIO_PROCESS": 0,
        "SLURM_NODEID": 0,
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
        "SLURM_GTIDS": 0,
    }
    if_asked_for = {
        "SLURM_NTASKS": resources.ntasks,
        "SLURM_NPROCS": resources.ntasks,
        "SLURM_CPUS_PER_TASK": resources.cpus_per_task,
        "SLURM_GPUS_ON_NODE": resources.gpus,
        "SLURM_OVERCOMMIT": 1 if "overcommit" in settings else None,
        "SLURM_OPEN_MODE": settings.text("open-mode")[:1].lower(),
        **{variable: settings.text(option) for option, variable in _AS_WRITTEN.items()},
        **{variable: settings.read(option, values.mebibytes) for option, variable in _IN_MEBIBYTES.items()},
    }
    present = always | {variable: value for variable, value in if_asked_for.items() if value}
    return {variable: str(value) for variable, value in present.items()}


def array_variables(array: ArrayIndices, number: int) -> dict[str, str]:
    return {
        "SLURM_ARRAY_JOB_ID": str(number),
        "SLURM_ARRAY_TASK_COUNT": str(len(array.indices)),
        "SLURM_ARRAY_TASK_MIN": str(array.indices[0]),
        "SLURM_ARRAY_TASK_MAX": str(array.indices[-1]),
        "SLURM_ARRAY_TASK_STEP": str(array.step),
    }


def task_variables(number: int, index: int | None) -> dict[str, str]:
    """`number` is the task's own, and `index` is None unless the task is one of an array's."""
    variables = {"SLURM_JOB_ID": str(number), "SLURM_JOBID": str(number)}
    if index is not None:
        variables["SLURM_ARRAY_TASK_ID"] = str(index)
    return variables


def _compressed(counts: tuple[int, ...]) -> str:
    """Writes a count for each machine as Slurm does, as in `2(x3),1`."""
    runs = ((count, len(list(run))) for count, run in groupby(counts))
    return ",".join(f"{count}(x{length})" if length > 1 else str(count) for count, length in runs)
