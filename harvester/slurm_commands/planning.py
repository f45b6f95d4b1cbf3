"""Holds the steps that sbatch and srun share, from a job that has been read to one that is submitted."""

import re

from harvester.batch_files.plan import JobPlan
from harvester.batch_files.slurm.reader import BatchJob
from harvester.client import numbers
from harvester.client.batch_jobs.slurm_jobs import pool_for
from harvester.client.batch_jobs.submitting import submit_plan
from harvester.host.terminal import notice
from harvester.slurm_commands.connection import Connection


def plan_for(job: BatchJob, pool: Connection) -> JobPlan:
    """Gives the job its number, and tells the user which of its options are passed over."""
    plan = job.plan(numbers.reserve(pool.channel, job.numbers_needed), pool_for(job, pool.channel, pool.name))
    for line in () if "quiet" in job.settings else plan.notices:
        notice(line)
    return plan


def submit(plan: JobPlan, pool: Connection) -> str:
    """Returns the job's id in the pool."""
    submitted = submit_plan(pool.channel, plan, pool.member).submitted
    if submitted.obstacle:
        # The pool's advice names the flags of remote-run, which Slurm's commands lack.
        obstacle = re.sub(r"lower --\w+$", "cancel it with scancel, and ask for less", submitted.obstacle)
        notice(f"job {plan.request.number} stays queued: {obstacle}")
    return submitted.job
