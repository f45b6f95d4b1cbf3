"""Gives the memory that the agent has freed back to the system."""

import ctypes
import gc
import sys


def release_free_memory() -> None:
    """glibc would keep what a job's transfers and checkpoints have used, in case it is needed again."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def settle() -> None:
    """Releases what the start has freed, and keeps the collector away from what is left, which lasts.

    Searching the modules for garbage would hold up every thread, and so a freeze, for about 20 ms.
    """
    release_free_memory()
    gc.freeze()
