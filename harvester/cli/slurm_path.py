"""Defines `harvester slurm-path`."""

import os

import click

from harvester.host.terminal import STDOUT, write
from harvester.membership.member import MemberFolder
from harvester.slurm_commands import folder


@click.command("slurm-path")
def slurm_path() -> None:
    """Print a folder with sbatch, srun, squeue, sacct, scancel, sinfo and scontrol.

    To use them, run: export PATH="$(harvester slurm-path):$PATH"
    """
    write(STDOUT, os.fsencode(folder.make(MemberFolder.locate())) + b"\n")
