"""Reads Slurm scripts as one made-up user would submit them, with no pool."""

import shlex
from datetime import datetime
from pathlib import Path

from harvester.batch_files.slurm.command_line import parse_options
from harvester.batch_files.slurm.context import Pool, Submitter
from harvester.batch_files.slurm.reader import read_job

FOLDER = Path("/home/ada/project")
NOW = datetime(2030, 6, 15, 13, 0)
NUMBER = 70
SAMPLES = (
    b"""#!/bin/bash -l
#SBATCH --job-name="fit one" -p short,long --account=lab   # a comment
#SBATCH -t 1-02:30 --mem-per-cpu 500 -c2 -n 2 --gres=gpu:a100:1,tmp:10G
#SBATCH --array=1-9:2,20%2 -o logs/%x_%A_%3a.out --open-mode=append
#SBATCH --mail-type=END,FAIL --mail-user=ada@lab.org --signal=B:USR1@90
source /etc/profile.d/modules.sh
module purge; ml gcc/12 -intel
srun ./fit $SLURM_ARRAY_TASK_ID
""",
    b"""#!/usr/bin/env python3
#SBATCH -d afterok:1:2_3,after:4+5,singleton --begin=2031-01-20T12:34:00 --nice=5
#SBATCH -w node[01-03,7] -x a,b -L matlab:2 --export=ALL,A="1,2",B -N 1-2 --gpus-per-task=1
#SBATCH --tres-per-task=cpu=2 -D sub -i in.%j -b now+2hours
print(1)
""",
)


def plan_of(content, words="", *, pool=None, variables=None, folder=FOLDER):
    """`words` follow `sbatch`. The script is job.sh, unless they name another."""
    options, rest = parse_options(shlex.split(words))
    submitter = Submitter(
        folder=folder,
        user="ada",
        user_id=1000,
        group_id=100,
        host="laptop",
        variables=variables or {},
        now=NOW.timestamp(),
    )
    content = content.encode() if isinstance(content, str) else content
    path, *arguments = rest or ["job.sh" if content is not None else None]
    return read_job(content, path, arguments, options, submitter).plan(NUMBER, pool or Pool())


def plan_with(*directives, words="", **context):
    """The directives are on the lines from 2 on."""
    lines = ("#!/bin/bash", *(f"#SBATCH {each}" for each in directives), "true\n")
    return plan_of("\n".join(lines), words, **context)
