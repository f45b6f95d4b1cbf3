"""Gives the memory that the agent has freed back to the system."""

import ctypes
import gc
import sys


def release_free_memory() -> None:
    """glibc keeps what a job's transfers and checkpoints have used, in case the agent needs it again."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
