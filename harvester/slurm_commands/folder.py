"""Makes the folder of programs that `harvester slurm-path` prints."""

import os
import shlex
import sys
from pathlib import Path

from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder
from harvester_checkpoint.store.blobs import digest_of

COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scancel", "sinfo", "scontrol")
_TOP = "slurm-commands"


def make(member: MemberFolder) -> Path:
    """Each installation has a folder of its own, so that two of them can serve one member."""
    if sys.platform == "win32":
        raise HarvesterError("Slurm's commands need a POSIX shell; use `harvester submit FILE`, or WSL")
    member.make(_TOP)
    folder = member.make(_TOP, digest_of(os.fsencode(sys.executable)).hex()[:8])
    if os.pathsep in str(folder):
        raise HarvesterError(f"{folder} cannot be put on PATH; choose a HARVESTER_HOME with no colon in it")
    for name in COMMANDS:
        # With -P, no file in the user's folder can stand in for a module.
        script = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m harvester.slurm_commands {name} "$@"\n'
        draft = folder / f".{name}.{os.getpid()}"
        draft.write_bytes(os.fsencode(script))
        draft.chmod(0o755)
        draft.replace(folder / name)
    return folder
