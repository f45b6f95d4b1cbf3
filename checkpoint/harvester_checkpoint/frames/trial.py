"""Loads a forced snapshot in a fresh interpreter, before the agent is told that the job is saved.

What a forced snapshot drops may be needed to rebuild the rest. Only loading it shows that.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING

from harvester_checkpoint import control
from harvester_checkpoint.frames.refusal import SAVE_THE_PROCESS, Lasting
from harvester_checkpoint.runtime.image_writer import ImageWriter

if TYPE_CHECKING:
    from harvester_checkpoint.frames.job import Job

_SCRIPT = os.path.join(os.path.dirname(__file__), "trial_script.py")


def check_that_it_loads(job: "Job", write: Callable[[ImageWriter], object]) -> None:
    """Has `write` write an image, and raises unless a fresh interpreter can load that."""
    with tempfile.TemporaryDirectory(prefix="harvester-trial-", dir=job.temporary) as folder:
        with ImageWriter(os.path.join(folder, control.IMAGE_PIPE)) as image_writer:
            write(image_writer)
        with open(os.path.join(folder, control.CONFIG_FILE), "wb") as config:
            config.write(job.channel.config.encode())
        failure = _load(job, folder)
    if failure:
        raise Lasting(f"a checkpoint that was saved by force does not load ({failure})", SAVE_THE_PROCESS)


def _load(job: "Job", folder: str) -> str:
    """Returns why the image in the folder does not load, or nothing if it does."""
    variables = {
        name: value for name, value in job.imports.first_variables.items() if name != control.VARIABLE
    }
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    try:
        ended = subprocess.run(
            [sys.executable, *flags, "-B", "-P", _SCRIPT, folder],
            cwd=job.channel.config.work,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=job.channel.config.save_limit_s,
        )
    except subprocess.TimeoutExpired:
        return "loading it takes longer than the agent's save-limit"
    if os.path.exists(os.path.join(folder, control.RESUMED)):
        return ""
    if not os.path.exists(reason := os.path.join(folder, control.UNLOADABLE)):
        return f"Python exited with {ended.returncode}"
    with open(reason, encoding="utf-8") as file:
        return file.read()
