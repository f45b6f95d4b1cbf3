"""Times a submit file's `queue N` against an array that does the same work."""

import tempfile
import time
from pathlib import Path

from harness.lab import Lab

TASKS = 5000
CASES = {
    "`true`": ("executable = /bin/true", ("true",)),
    "a script that leaves a log": (
        "executable = say.sh\narguments = $(Process)\noutput = out.$(Process)",
        ("sh", "-c", "exec ./say.sh {} > out.{}"),
    ),
}
"""Each case has the lines of its submit file, and its array's command."""


def times_s(lab: Lab, case: str, tasks: int = TASKS) -> tuple[float, float]:
    """Returns the time of the submit file and that of the array, each until all of its files are back."""
    lines, command = CASES[case]
    lab.coordinator()
    lab.server("server", "--cpus", "2")

    def time_of(*words: str) -> float:
        folder = Path(tempfile.mkdtemp(dir=lab.root))
        (folder / "job.sub").write_text(f"{lines}\nqueue {tasks}\n")
        (folder / "say.sh").write_text('#!/bin/sh\necho "$1"\n')
        (folder / "say.sh").chmod(0o755)
        began = time.monotonic()
        start = lab.admin.harvester if words[0] == "submit" else lab.admin.remote_run
        run = start(*words, cwd=folder)
        assert run.process.wait() == 0, run.err
        took_s = time.monotonic() - began
        assert len(list(folder.glob("out.*"))) == (tasks if "output" in lines else 0)
        return took_s

    return time_of("submit", "job.sub"), time_of("--array", f"0-{tasks - 1}", *command)
