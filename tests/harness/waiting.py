"""Tests wait for a condition, never for a fixed time."""

import time

DEADLINE_S = 60


def until(condition, what="", timeout_s=DEADLINE_S):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(0.02)
    return value
