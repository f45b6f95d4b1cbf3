"""Tests wait for a condition, never for a fixed time."""

import os
import time

DEADLINE_S = float(os.environ.get("HARVESTER_TEST_DEADLINE_S", 90))


def until(condition, what="", timeout_s=DEADLINE_S):
    """The condition's first true value."""
    pause_s, deadline = 0.01, time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(pause_s)
        pause_s = min(1.2 * pause_s, 0.25)  # Guests run only on what we leave.
    return value
