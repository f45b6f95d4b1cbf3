"""The same many tasks on two pools, one in SQLite and one in PostgreSQL on the same machine."""

import contextlib
import sys
from functools import partial
from statistics import median

from benchmarks import sweeps
from harness.lab import Lab
from harness.postgres import Postgres

TASKS = 5000
_ROUNDS = 3


def times_s(lab: Lab, is_postgres: bool, tasks: int = TASKS) -> dict[str, float]:
    """Returns the median time of an array of `true`, and that of as many empty calls."""
    flags = []
    if is_postgres:
        server = lab.cleanup.enter_context(contextlib.closing(Postgres()))
        flags = ["--database", server.new_database(), "--data", lab.root / "data"]
    lab.coordinator(*flags)
    lab.server("server", "--cpus", "2")
    lab.write({"caller.py": sweeps.CALLER})
    call_all = partial(lab.admin.start, sys.executable, "caller.py", "Harvester", tasks, 1)
    return {
        "commands": median(sweeps.array_s(lab, tasks, "true") for _ in range(_ROUNDS)),
        "calls": median(float(call_all().finish().out) for _ in range(_ROUNDS)),
    }
