"""The entry point of every Slurm command in a job. The name by which it was called chooses the command."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress

from harvester.sandbox.slurm import SHELL_VARIABLE, STEPS_FILE_VARIABLE, CommandError, scontrol

_REPORTS = ("sacct", "seff", "sstat")
"""Scripts end with these to log what they used, so they do not fail the job."""
NAMES = ("srun", "scontrol", "scancel", "salloc", "sbatch", "sbcast", "sinfo", "squeue", *_REPORTS)


def main() -> None:
    name = os.path.basename(sys.argv[0])
    try:
        sys.exit(_run(name, sys.argv[1:], _given_variables()))
    except CommandError as error:
        print(f"{name}: error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _run(name: str, arguments: list[str], variables: Mapping[str, str]) -> int:
    if STEPS_FILE_VARIABLE not in variables:
        raise CommandError(
            f"{STEPS_FILE_VARIABLE} is not set; keep the job's HARVESTER_ variables for {name}"
        )
    if sys.platform != "win32" and name == "srun":
        from harvester.sandbox.slurm import srun

        return srun.run(arguments, variables)
    if name == "scontrol":
        scontrol.run(arguments, variables)
    elif name == "scancel" and len(arguments) == 1 and scontrol.is_this_job(arguments[0], variables):
        print("scancel: the job ends itself", file=sys.stderr)
        os.kill(int(variables[SHELL_VARIABLE]), signal.SIGTERM)
    elif name in _REPORTS:
        job = variables.get("SLURM_JOB_ID", "ID")
        print(f"{name}: a job cannot see its own usage; run `harvester show {job}` later", file=sys.stderr)
    elif name == "sbcast":
        raise CommandError("the job has one machine, so use cp")
    else:
        raise CommandError(
            "a job cannot reach its pool; run this where you submit, and chain jobs with --dependency"
        )
    return 0


def _given_variables() -> dict[str, str]:
    """Returns the variables that this process started with. Python adds LC_CTYPE to those in the C locale."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry)
        return {name: value for name, _, value in pairs}
    return dict(os.environ)
