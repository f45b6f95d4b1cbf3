"""Gives a job what Slurm would on a compute node: its commands, the machine's variables, and MPI."""

from dataclasses import replace

import msgspec

from harvester.batch_files.plan import JobPlan, Line, Refused
from harvester.batch_files.slurm.modules import START_MODULES
from harvester.model import RESTARTS_VARIABLE
from harvester.sandbox.slurm import (
    CPUS_VARIABLE,
    GPUS_VARIABLE,
    SHELL_VARIABLE,
    STEPS_FILE_VARIABLE,
    commands,
)

_START = f"""\
SLURMD_NODENAME=$(command -p uname -n)
SLURMD_NODENAME=${{SLURMD_NODENAME%%.*}}
export SLURMD_NODENAME SLURM_JOB_NODELIST="$SLURMD_NODENAME" SLURM_NODELIST="$SLURMD_NODENAME"
HARVESTER_SLURM_COMMANDS=$(command -v srun)
export HARVESTER_SLURM_COMMANDS="${{HARVESTER_SLURM_COMMANDS%/srun}}"
export SLURM_TASK_PID=$$ {SHELL_VARIABLE}=$$ {GPUS_VARIABLE}="$CUDA_VISIBLE_DEVICES"
export {STEPS_FILE_VARIABLE}="${{TMPDIR:-/tmp}}/.steps-$SLURM_JOB_ID-$$-${RESTARTS_VARIABLE}"
[ -z "${RESTARTS_VARIABLE}" ] || export SLURM_RESTART_COUNT="${RESTARTS_VARIABLE}"
"""
_THREAD_COUNTS = tuple(f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS"))
"""The agent sets these to all of the job's cpus, which is too many for one task among several."""


def in_allocation(plan: JobPlan, *, ntasks: int, nodes_line: Line) -> JobPlan:
    """Returns the plan with each task's command wrapped. Call it last.

    `ntasks` is the job's number of Slurm tasks, whether the script gives it or not. `plan.request.nodes` is
    the least number of machines that the script takes, and `nodes_line` is where it says so.
    """
    request = plan.request
    if request.nodes > 1:
        raise Refused(
            nodes_line,
            f"the script takes {request.nodes} machines, but desktops share no file system, so a batch "
            f"script runs on one; write --nodes=1 --ntasks={ntasks} without --ntasks-per-node, "
            "or use `remote-run --nodes`",
        )
    variables = _mpi_settings(ntasks) | request.env | {CPUS_VARIABLE: str(request.cpus)}
    if request.gpus:
        variables["SLURM_JOB_GPUS"] = ",".join(map(str, range(request.gpus)))
    start = _START + START_MODULES
    if ntasks > 1 and (unwanted := [name for name in _THREAD_COUNTS if name not in variables]):
        start += f"unset {' '.join(unwanted)}\n"
    wrapper = ("/bin/sh", "-c", f'{start}exec "$@"', "slurm")
    request = request.replace(
        variables=tuple(variables.items()),
        entry_points=(*request.entry_points, *((name, commands.__name__) for name in commands.NAMES)),
    )
    tasks = tuple(msgspec.structs.replace(task, command=(*wrapper, *task.command)) for task in plan.tasks)
    return replace(plan, request=request, tasks=tasks)


def _mpi_settings(ntasks: int) -> dict[str, str]:
    """Returns the variables with which a plain `mpirun` starts `ntasks` ranks here, and never calls Slurm."""
    return {
        # Open MPI 4. A guest may appear as root, and its ranks must stay on the cores that the agent chooses.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_ras": "^slurm",
        "OMPI_MCA_plm": "isolated",
        "OMPI_MCA_orte_set_default_slots": str(ntasks),
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        # Ranks may not trace each other, which the default way of copying between them needs.
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
        # Guests may have to share a core, where a rank that spins would hold up the one that it waits for.
        "OMPI_MCA_mpi_yield_when_idle": "1",
        # Open MPI 5 has other names for the same.
        "PRTE_MCA_ras": "^slurm",
        "PRTE_MCA_plm": "ssh",
        "PRTE_MCA_prte_set_default_slots": str(ntasks),
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        # MPICH and Intel MPI read the number of ranks from Slurm's variables.
        "HYDRA_LAUNCHER": "fork",
        "I_MPI_HYDRA_BOOTSTRAP": "fork",
    }
