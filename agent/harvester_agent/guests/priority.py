"""The agent's own bulk work on a guest's behalf also gives way to the owner."""

import contextlib
import os
import threading

import psutil

_NICE = 10
"""Not the lowest: a starved thread that holds the interpreter's lock would delay a freeze."""


def lower_this_thread() -> None:
    thread = threading.get_native_id()
    with contextlib.suppress(OSError, psutil.Error):  # It may be lower already.
        psutil.Process(thread).ionice(psutil.IOPRIO_CLASS_BE, 7)
        os.setpriority(os.PRIO_PROCESS, thread, _NICE)
