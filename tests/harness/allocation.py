"""Runs a batch script as its job would, with `srun` on its PATH, but with no pool and no sandbox."""

import os
import signal
import subprocess
import textwrap
from contextlib import suppress
from pathlib import Path

import harvester
from harness.waiting import DEADLINE_S
from harvester.batch_files.plan import JobPlan, Line
from harvester.batch_files.slurm.allocation import in_allocation
from harvester.jobs.request import JobRequest
from harvester.model.task_setup import TaskSetup
from harvester.sandbox import bundle
from harvester_agent.runner import entry_points

# mpirun listens on every address that it finds.
_OWN_NETWORK = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def run_script(folder, script, *, ntasks=2, cpus_per_task=1, gpus=0, variables=None, first_on_path=()):
    """Returns the finished script, which is job 7. Its output is text."""
    of_slurm = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOBID": "7",
        "SLURM_JOB_NAME": "job",
        "SLURM_NTASKS": str(ntasks),
        "SLURM_NPROCS": str(ntasks),
        "SLURM_TASKS_PER_NODE": str(ntasks),
        "SLURM_NNODES": "1",
        "SLURM_CPUS_PER_TASK": str(cpus_per_task),
    }
    request = JobRequest(cpus=ntasks * cpus_per_task, gpus=gpus, variables=tuple(of_slurm.items()))
    plan = JobPlan(request=request, tasks=(TaskSetup(("bash", "-c", textwrap.dedent(script))),))
    plan = in_allocation(plan, ntasks=ntasks, nodes_line=Line("job.sh"))
    (control := folder / ".control").mkdir(exist_ok=True)
    for name in (bundle.IMPORTABLE, "tmp"):
        (control / name).mkdir(exist_ok=True)
    for package in (harvester, entry_points.disk):
        top = next(
            path for path in Path(package.__file__).parents if path.name == package.__name__.split(".")[0]
        )
        with suppress(FileExistsError):
            (control / bundle.IMPORTABLE / top.name).symlink_to(top)
    entry_points.write(dict(plan.request.entry_points), control, control, is_in_image=False)
    of_agent = {
        "PATH": os.pathsep.join(
            map(str, (control / entry_points.FOLDER, *first_on_path, "/usr/bin", "/bin"))
        ),
        "HOME": str(folder),
        "TMPDIR": str(control / "tmp"),
        "OMP_NUM_THREADS": str(request.cpus),
        "CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{number}" for number in range(gpus)),
    }
    with subprocess.Popen(
        (*_OWN_NETWORK, *plan.tasks[0].command),
        cwd=folder,
        env=of_agent | plan.request.env | (variables or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=DEADLINE_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)
