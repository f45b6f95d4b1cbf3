"""Chooses where a job's software comes from, and has it pinned."""

import os
from pathlib import Path

from harvester.client.dependencies import project_of
from harvester.client.dependencies.usage import Submission, Usage
from harvester.client.input_files import InputSelection
from harvester.jobs.request import JobRequest
from harvester.membership.member import MemberFolder
from harvester.model import Environment, is_python


def find(request: JobRequest, selection: InputSelection, member: MemberFolder) -> Environment | None:
    """Returns the job's environment, and adds what must travel of it to the selection.

    Each kind's code is imported only once it is needed, since that would delay every submission.
    """
    project = project_of(selection.root)
    python_command = selection.command if is_python(selection.command) else ()
    usage = Usage(python_command, _script(selection), selection.interpreter, extras=request.extras)
    if request.python or not (project or usage.runs_python):
        return None
    from harvester.client.dependencies import python_packages

    return python_packages.find(
        Submission(selection, project or selection.root, member.make("packages"), usage)
    )


def _script(selection: InputSelection) -> Path | None:
    """Returns the command's script, which may follow the interpreter's flags, as in `python -u train.py`."""
    first, *rest = selection.command
    word = first if first.endswith(".py") else next((word for word in rest if not word.startswith("-")), "")
    found = selection.found.get(os.path.normpath(word)) if is_python(selection.command) else None
    if not (found and found.is_file and word.endswith(".py")):
        return None
    return Path(selection.originals.get(found.path, found.source))
