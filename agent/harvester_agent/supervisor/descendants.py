"""Finds, signals and lowers the priority of a process's descendants. The agent uses this module too."""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
else:
    import _signal as signal  # noqa: F401  (The public module would add a third to the supervisor's start.)

LOWEST_PRIORITY = 19
_WALKS_MAX = 16
"""A job that has been thawed may start new processes without end."""


if sys.platform == "darwin":
    import ctypes

    _libproc = ctypes.CDLL("/usr/lib/libproc.dylib")
    _CHILDREN_MAX = 4096

    def children(pid: int) -> list[int]:
        found = (ctypes.c_int * _CHILDREN_MAX)()
        _libproc.proc_listchildpids(pid, found, ctypes.sizeof(found))
        return list(filter(None, found))

else:

    def children(pid: int) -> list[int]:
        found: list[int] = []
        try:
            threads = os.listdir(f"/proc/{pid}/task")
        except OSError:
            return found
        for thread in threads:
            try:
                with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing:
                    found += map(int, listing.read().split())
            except OSError:
                continue
        return found


def signal_descendants(root: int, number: int, first: int, spared: tuple[int, ...] = ()) -> None:
    """Signals parents first, so that a stopped or killed parent has no time to add to its children.

    A parent that ends meanwhile hands its children to a process that has been visited already. So the tree
    is walked again until nobody new is found. Those of the root's children that are `spared` are left out,
    with their descendants.
    """
    signalled: set[int] = set()
    for _ in range(_WALKS_MAX):
        signalled_before = len(signalled)
        pending = [pid for pid in children(root) if pid not in spared]
        if sys.platform == "darwin" and first:
            pending.append(-first)  # Its whole process group.
        while pending:
            pid = pending.pop()
            if pid not in signalled:
                signalled.add(pid)
                try:
                    os.kill(pid, number)
                except OSError:
                    continue
            pending += children(pid) if pid > 0 else ()
        if len(signalled) == signalled_before:
            return


def set_autogroup(pid: int, nice: int = LOWEST_PRIORITY) -> bool:
    """Sets the priority of a process's session. Linux shares the cpu between sessions first.

    Returns False if it must be tried again: the kernel allows an ordinary user ten such changes a second.
    """
    try:
        write(f"/proc/{pid}/autogroup", str(nice))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def write(path: str, text: str) -> None:
    """Writes to one of the kernel's files."""
    with open(path, "wb", buffering=0) as file:
        os.write(file.fileno(), text.encode())  # `file.write` would take EAGAIN in silence.
