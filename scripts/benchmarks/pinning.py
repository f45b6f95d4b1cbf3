"""What finding and pinning an unchanged virtual environment adds to a submission."""

import os
import sys
from statistics import median

from benchmarks.measuring import seconds_to_run
from harness.index import Index
from harness.lab import BIN, Lab

PACKAGES = 200
FILES_EACH = (64, 128)
"""Files are checked for edits, so their number decides the cost.

The first is the mean in an environment of JupyterLab, pandas, Flask, SQLAlchemy and pytest.
"""


def added_ms(lab: Lab, files_each: int, rounds: int = 10) -> float:
    """Compares a submission from an active environment with one that `--python` spares all of it."""
    index = Index(lab)
    lab.env["UV_DEFAULT_INDEX"] = index.url
    names = [f"package{number}" for number in range(PACKAGES)]
    for name in names:
        modules = {f"{name}/part{each % 10}/module{each}.py": "" for each in range(files_each)}
        index.wheel(name, "1.0", more=modules)
    venv = lab.root / "venv"
    lab.admin.start(BIN / "uv", "venv", "--python", sys.executable, venv).finish()
    lab.admin.start(BIN / "uv", "pip", "install", "--python", venv, *names).finish()
    lab.write({"job.py": "import package0"})
    lab.coordinator()  # It has no agent, so no job runs beside the measurement.
    active = {"VIRTUAL_ENV": str(venv)}
    variables = os.environ | lab.env | lab.admin.env | active

    def submit_s(*flags: str) -> float:
        return seconds_to_run([BIN / "remote-run", "-d", *flags, "job.py"], 1, cwd=lab.project, env=variables)

    first = lab.admin.remote_run("-d", "job.py", env=active).finish()
    assert f"with {PACKAGES} packages" in first.err and "sent with the job" not in first.err, first.err
    return 1000 * median(submit_s() - submit_s("--python", sys.executable) for _ in range(rounds))
