"""Turns a submit file into plans of jobs."""

from collections.abc import Callable, Sequence
from pathlib import Path

from harvester.batch_files.htcondor.submitter import Submitter
from harvester.batch_files.plan import JobPlan, Line, Refused


def read_submit_file(
    path: Path,
    submitter: Submitter,
    number: int,
    *,
    macros: Sequence[tuple[str, str]] = (),
    appended: Sequence[tuple[str, str]] = (),
    text: str | None = None,
    next_number: Callable[[], int] | None = None,
) -> list[JobPlan]:
    """Returns the jobs that a submit file asks for. `number` is its `$(Cluster)`.

    The `macros` are set before the file's first line, as `name=value` on the command line is, and those that
    are `appended` just before each `queue`. With `text`, the file is not read, and `path` only names it. A
    file that changes its executable starts another cluster, whose number comes from `next_number`.
    """
    raise Refused(Line(str(path)), "submit files cannot be read yet")
