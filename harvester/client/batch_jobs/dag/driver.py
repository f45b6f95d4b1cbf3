"""Runs a DAG to its end, for a command that waits or for the background."""

import os
from collections.abc import Callable
from pathlib import Path

from harvester.batch_files.dagman.progress import Status
from harvester.batch_files.htcondor.submitter import Submitter
from harvester.client.batch_jobs.dag.run import DagRun, Session

_LOOK_AT_SCRIPTS_S = 0.01
_LOOK_AT_JOBS_S = 0.2


def this_submitter() -> Submitter:
    return Submitter(Path.cwd(), dict(os.environ))


def run_dag(
    file: str,
    session: Session,
    number: int,
    cancel_code: Callable[[], int],
    on_start: Callable[[], None] = lambda: None,
) -> int:
    """Returns the DAG's exit code. Once `cancel_code` is not 0, the DAG is cancelled and exits with that."""
    while True:
        with DagRun(file, this_submitter(), session, number) as run:
            on_start()
            was_cancelled_before = run.progress.status is Status.CANCELLED
            exit_code = _work_through(run, session, cancel_code)
            run.conclude()
        # A run that was killed while it was being cancelled has only been cleared up so far.
        if not was_cancelled_before or cancel_code():
            return exit_code


def _work_through(run: DagRun, session: Session, cancel_code: Callable[[], int]) -> int:
    while (exit_code := run.progress.exit_code) is None:
        if not run.progress.stop and (code := cancel_code()):
            run.tell_once("", "cancelling the DAG's jobs")
            run.progress.cancel(code)
        if run.advance():
            continue
        timeout_s = _LOOK_AT_SCRIPTS_S if run.runs_scripts else _LOOK_AT_JOBS_S
        for number, outcome in session.jobs.wait_for_any(session.awaited, timeout_s).items():
            owner, node = session.awaited.pop(number)
            owner.take_outcome(node, number, outcome)
        for number, trouble in session.jobs.troubles(session.awaited):
            owner, node = session.awaited[number]
            owner.tell_once(node, trouble)
    return exit_code
