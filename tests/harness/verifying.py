"""Runs `harvester verify`, as a user would."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from harness.lab import BIN
from harness.systems import SYSTEMS
from harvester.client.input_files import InputSelection
from harvester.membership.member import MemberFolder
from harvester.model import CheckpointMode
from harvester_agent.verify.local_runner import LocalRunner, Observer

OWN = Path(sys.executable)
NUMERIC, SCIENCE = (SYSTEMS / name / "bin/python" for name in ("numeric", "science"))


class Bench:
    """A project's folder, and beside it one of libraries."""

    def __init__(self, root):
        self.root, self.project, self.libraries = root, root / "project", root / "libraries"
        self.project.mkdir()

    def write(self, files):
        """Names that start with `lib/` are libraries."""
        for name, text in files.items():
            path = self.libraries / name[4:] if name.startswith("lib/") else self.project / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))

    def run(self, *arguments, folder=None):
        variables = {"HARVESTER_HOME": str(self.root / "home"), "PYTHONPATH": str(self.libraries)}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        command = [BIN / "harvester", "verify", *map(str, arguments)]
        return subprocess.run(
            command, cwd=folder or self.project, env=os.environ | variables, capture_output=True, text=True
        )

    def verify(self, *command, moves=4, python=OWN, folder=None):
        assert python.exists(), f"{python} is missing; scripts/test makes it"
        ran = self.run("--json", "--moves", moves, "--checkpoint", "frames", python, *command, folder=folder)
        assert ran.stdout, ran.stderr
        return json.loads(ran.stdout)

    def moves_rightly(self, *command, moves=4, **options):
        """Returns the moved run's output."""
        found = self.verify(*command, moves=moves, **options)
        assert (found["verdict"], found["moves"]) == ("identical", moves), found["reason"]
        assert found["stdout"]
        return found["stdout"]


def runner_for(folder, root, python=OWN):
    """For the `job.py` in a folder."""
    with contextlib.chdir(folder):
        return LocalRunner(
            root / "stage",
            InputSelection(folder, MemberFolder(root / "home"), ["job.py"], []),
            str(python),
            CheckpointMode.FRAMES,
        )


class _Listener(Observer):
    def __init__(self):
        self.announced = []

    def on_ready(self, attempt, *, is_transparent):
        self.announced.append(is_transparent)


def run_unmoved(runner):
    """Runs the script as a guest that can be saved by its frames, and is never asked to."""
    listener = _Listener()
    runner.begin_run()
    result = runner.result(runner.run_attempt(listener, None))
    assert listener.announced == [True]
    return result
