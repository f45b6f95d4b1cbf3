"""Does the work of `remote-run` after the submission: relays the job's output, and brings back its files."""

from pathlib import Path

from harvester.cli import attached, entry
from harvester.cli.job_outcome import exit_code_of, stale_output_error
from harvester.client.delivery.bring_back import bring_back
from harvester.client.logs import JobLog
from harvester.client.watch import EventPrinter, follow
from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder
from harvester.protocol import messages
from harvester.protocol.rpc import RpcClient


def follow_job(
    pool: attached.OpenPool, job: str, interrupt: attached.CancelOnInterrupt, root: Path, folder: MemberFolder
) -> int:
    """Returns the command's exit code, once the job has ended and its files are in `root`."""
    channel, _, private = pool
    events = EventPrinter(channel, from_start=True, is_kept=not private)
    printer = JobLog(channel)
    for progress in follow(channel, job):
        pool.watch_over(progress)
        _relay(progress, events, printer, interrupt)
    is_applied = _bring_back(channel, progress, root, folder)
    if printer.is_wrong and not interrupt.exit_code:
        raise stale_output_error(job)
    if private and is_applied:
        private.drop_result()
    return interrupt.exit_code or exit_code_of(progress.job)


def _relay(
    progress: messages.Progress, events: EventPrinter, printer: JobLog, interrupt: attached.CancelOnInterrupt
) -> None:
    try:
        events.tell(progress, in_between=lambda: printer.catch_up(progress))
    except BrokenPipeError:
        printer.mute()
        interrupt.cancel(entry.PIPE_CLOSED)  # As `job | head` would end it here.


def _bring_back(channel: RpcClient, progress: messages.Progress, root: Path, folder: MemberFolder) -> bool:
    try:
        return bring_back(channel, progress, root, folder)
    except OSError as error:
        entry.complain(error)
        advice = f"try `harvester fetch {progress.job.id} --to DIR`"
        raise HarvesterError(f"the job's files did not come back, and are kept; {advice}") from error
