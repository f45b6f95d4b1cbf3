"""The real cgroups of version 1, where a test may make them."""

import contextlib
import os
from pathlib import Path

_ROOT = "/sys/fs/cgroup"


def group_of(pid, controller):
    """Returns None unless the controller is one of version 1."""
    for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
        _, names, path = line.split(":", 2)
        if controller in names.split(","):
            return Path(f"{_ROOT}/{controller}{path}")
    return None


@contextlib.contextmanager
def new_group(controller):
    """Makes a group inside this process's own. At the end, whatever still runs in it is moved back."""
    parent = group_of("self", controller)
    assert parent and os.access(parent, os.W_OK), f"this takes root, and {controller} in cgroups of version 1"
    (group := parent / f"tests-{os.urandom(6).hex()}").mkdir()
    try:
        yield group
    finally:
        for folder, _, _ in os.walk(group, topdown=False):
            with contextlib.suppress(OSError):  # A supervisor may be removing its own.
                for pid in Path(folder, "cgroup.procs").read_text().split():
                    with contextlib.suppress(ProcessLookupError):
                        (parent / "cgroup.procs").write_text(pid)
                os.rmdir(folder)


@contextlib.contextmanager
def in_a_cpu_group_of_its_own():
    """Does nothing where it may make none, since its agents then make none either."""
    with contextlib.ExitStack() as stack:
        if (parent := group_of("self", "cpu")) and os.access(parent, os.W_OK):
            (stack.enter_context(new_group("cpu")) / "cgroup.procs").write_text("0")
        yield
