"""Makes a thread's bulk work give way to the agent's other threads, and to the owner's use of the disk.

On Linux, `cpu_share.py` decides what the agent as a whole takes of the cpu.
"""

import contextlib
import os
import sys
import threading

import psutil

_NICE = 10
"""This is not the lowest priority, since a starved thread that holds the GIL would delay a freeze."""


def lower_this_thread() -> None:
    if sys.platform == "win32":
        from ctypes import c_void_p

        from harvester.host.win32 import kernel32

        this_thread = c_void_p(-2)
        below_normal = -1
        kernel32.SetThreadPriority(this_thread, below_normal)
    elif sys.platform == "linux":
        thread = threading.get_native_id()
        with contextlib.suppress(OSError, psutil.Error):  # It may be lower already.
            psutil.Process(thread).ionice(psutil.IOPRIO_CLASS_IDLE)
            os.setpriority(os.PRIO_PROCESS, thread, _NICE)
