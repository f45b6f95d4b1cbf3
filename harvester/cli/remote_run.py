"""Starts `remote-run`, which sends this folder, runs a command in the pool, and acts as if it ran here.

A short job takes less time than this command's imports, so they come in three parts. `run_job` has what it
takes to submit a job. `remote_run_options` has click and the options, and is loaded only if any is given.
`follow_job` has the rest, and is loaded while the job starts. `tests/unit/test_start_imports.py` guards this.
"""

import os
import sys

from harvester.cli.quick_imports import quick_imports

_NAME = "remote-run"


def main() -> None:
    code = _run(tuple(sys.argv[1:]))
    os._exit(code)  # Nothing is buffered or left open, and taking the interpreter down in order is slow.


def _run(words: tuple[str, ...]) -> int:
    with quick_imports():
        from harvester.cli import entry
        from harvester.cli.run_job import run_job
        from harvester.jobs.request import JobRequest

    if _is_only_a_command(words) and not entry.completion_instruction(_NAME):
        return entry.guard(lambda: run_job(words, JobRequest()), failure_code=entry.OWN_FAILURE)

    with quick_imports():
        from harvester.cli import command_line
        from harvester.cli.remote_run_options import remote_run

    return command_line.run(remote_run, _NAME, failure_code=entry.OWN_FAILURE, usage_code=entry.OWN_FAILURE)


def _is_only_a_command(words: tuple[str, ...]) -> bool:
    """Options end at the first word that is not one. A word that may not be text is left to the parser."""
    return bool(words) and not words[0].startswith("-") and all(map(str.isprintable, words))
