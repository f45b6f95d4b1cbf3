"""The agent's clock. It ignores changes to the date, and counts the time that the machine sleeps."""

import time


def now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
