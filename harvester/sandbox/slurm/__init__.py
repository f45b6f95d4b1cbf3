"""The Slurm commands that a batch script finds inside its job. They use only the standard library.

No daemon runs beside them. Each `srun` starts its own tasks, and shares the job's cpus with the other steps
through locks on one file. So a process snapshot moves a job in the middle of a step.
"""

CPUS_VARIABLE = "HARVESTER_SLURM_CPUS"
GPUS_VARIABLE = "HARVESTER_SLURM_GPUS"
"""These two hold the job's number of cpus and its GPUs' ids. Slurm's own variables change in a step."""
STEPS_FILE_VARIABLE = "HARVESTER_SLURM_STEPS"
SHELL_VARIABLE = "HARVESTER_SLURM_SHELL"
"""This holds the process id of the batch script."""
LOG_VARIABLES = {1: "HARVESTER_SLURM_STDOUT", 2: "HARVESTER_SLURM_STDERR"}
"""If one is set, it names the log that srun's own stream with that descriptor leads to.

A step that appends to that log writes to the stream instead, since only streams reach the user as they grow.
"""
RESTART_FILE_VARIABLE = "HARVESTER_RESTART_FILE"
"""This is the name that `harvester.model` has, which cannot be imported here."""


class CommandError(Exception):
    """A command cannot do what it was asked. It prints the message, and exits with the code."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code
