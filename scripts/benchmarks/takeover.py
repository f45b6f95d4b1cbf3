"""Times how long a pool with a standby takes no work after its leader has gone, with default settings."""

import signal
import time
from contextlib import closing

from harness.lab import Lab

ENDS = {
    "is killed": signal.SIGKILL,
    "falls silent": signal.SIGSTOP,
    "is stopped cleanly": signal.SIGTERM,
}
"""A paused process closes no connection, like a machine that has lost its power."""


def back_s(lab: Lab, number: signal.Signals) -> float:
    """Returns the time from the signal until a job that is submitted just after it has run."""
    from harness.postgres import Postgres
    from harness.standbys import Coordinators

    coordinators = Coordinators(lab, lab.cleanup.enter_context(closing(Postgres())))
    lab.server("server")
    user = lab.enrol("ada")
    user.remote_run("true").finish()
    began = time.perf_counter()
    coordinators.first.daemon.send(number)
    user.remote_run("true").finish()
    took_s = time.perf_counter() - began
    assert coordinators.terms(coordinators.second) == 1
    return took_s
