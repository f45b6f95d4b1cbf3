"""`harvester` as it would run on macOS: the code for that system, on Linux, with its own calls stood in for.

The folder in FAKE_MAC holds `input`, which is touched at each key press, and `console`.
"""

import ctypes
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def list_children(pid, found, _):
    listings = Path(f"/proc/{pid}/task").glob("*/children")
    try:
        children = [int(word) for listing in listings for word in listing.read_text().split()]
    except OSError:
        children = []
    found[: len(children)] = children


def seconds_since_input(state, kind):
    assert (state, kind) == (0, 0xFFFFFFFF)
    return time.time() - os.stat(f"{os.environ['FAKE_MAC']}/input").st_mtime


def install():
    libraries = {
        "libproc.dylib": SimpleNamespace(proc_listchildpids=list_children),
        "libSystem.dylib": SimpleNamespace(gethostuuid=lambda uuid, time_limit: 0),
        "CoreGraphics": SimpleNamespace(CGEventSourceSecondsSinceLastEventType=seconds_since_input),
    }
    load, set_priority = ctypes.CDLL, os.setpriority
    ctypes.CDLL = lambda name, **options: libraries.get(os.path.basename(name or "")) or load(name, **options)

    def setpriority(which, who, value):
        if (which, value) == (4, 0x1000):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # For a test to see.
        else:
            set_priority(which, who, value)

    os.setpriority, sys.platform = setpriority, "darwin"


def main():
    import socket
    import struct
    import sysconfig

    import psutil  # noqa: F401  (These must first see the real system.)
    import zmq  # noqa: F401

    def getsockopt(self, level, option, *size):
        if level != 0:
            return real(self, level, option, *size)
        pid, user, _ = struct.unpack("iII", real(self, socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return {1: struct.pack("II68x", 0, user), 2: pid}[option]

    sysconfig.get_config_vars()
    real, socket.socket.getsockopt = socket.socket.getsockopt, getsockopt
    install()
    from harvester.cli.main import main
    from harvester.host import paths
    from harvester_agent.processes import supervisor_launch
    from harvester_agent.sensors import macos

    paths.has_display = lambda: "FAKE_LOGIN" in os.environ
    macos.CONSOLE = f"{os.environ['FAKE_MAC']}/console"
    supervisor_launch.SUPERVISOR = (
        f"import runpy; runpy.run_path({__file__!r})['install'](); {supervisor_launch.SUPERVISOR}"
    )
    main()


if __name__ == "__main__":
    main()
