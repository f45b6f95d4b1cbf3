"""Turns the end of a job into the exit code or the error of the command that waited for it."""

from harvester.cli import entry
from harvester.errors import HarvesterError
from harvester.model import State
from harvester.model.views import JobView


def stale_output_error(job: str) -> HarvesterError:
    return HarvesterError(
        f"stdout has had lines from a run of job {job} that did not count, and they cannot be taken back; "
        f"`harvester logs {job}` prints the right output"
    )


def exit_code_of(job: JobView) -> int:
    """Returns 0 only for a job that is done. A job may count another of its own exit codes as success."""
    if job.exit_code is None:
        return entry.OWN_FAILURE
    if job.state is State.DONE:
        return 0
    return job.exit_code or (1 if job.state is State.FAILED else 0)
