"""Manages one guest's cgroups, of either version. The agent uses this module too."""

import os

from .descendants import write

KEEP_IN_MEMORY = {"memory.swap.max": "0", "memory.swappiness": "0"}
"""A running guest may not swap. That would keep the owner's disk busy, and hide that it is over its limit."""
CONTROLLERS = "cgroup.subtree_control"
"""In version 2, a group can be limited only by the controllers that this file of its parent turns on."""
_TRIES = 5


def create(groups: dict[str, dict[str, str]], shared: tuple[str, dict[str, str]] | None) -> list[str]:
    """Makes the groups, and returns those that it could.

    One of them may lie in a `shared` group, which the first guest makes and the last one removes.
    """
    made = []
    for folder, settings in groups.items():
        if shared and os.path.dirname(folder) == shared[0]:
            is_made = _make_inside_shared(folder, *shared)
        else:
            is_made = _make(folder)
        if is_made:
            configure(folder, settings)
            made.append(folder)
    return made


def configure(folder: str, settings: dict[str, str]) -> None:
    """Writes the settings that this group has and accepts. A limit that it lacks is left to sampling."""
    for name, value in settings.items():
        try:
            if os.path.exists(f"{folder}/{name}"):
                write(f"{folder}/{name}", value)
        except OSError:
            continue


def join(folders: list[str]) -> None:
    for folder in folders:
        # Version 1 moves a thread far faster than a process, and this process has one.
        write(f"{folder}/tasks" if os.path.exists(f"{folder}/tasks") else f"{folder}/cgroup.procs", "0")


def limit_memory(folders: list[str], memory_bytes: int) -> None:
    for folder in folders:
        configure(folder, dict.fromkeys(("memory.max", "memory.limit_in_bytes"), str(memory_bytes)))


def memory_when_stopped(folders: list[str]) -> int:
    """Returns the limit on memory if the kernel has killed something for reaching it, and otherwise 0."""
    for folder in folders:
        for events, limit in (
            ("memory.events", "memory.max"),
            ("memory.oom_control", "memory.limit_in_bytes"),
        ):
            words = _read(f"{folder}/{events}").split()
            if "oom_kill" in words and words[words.index("oom_kill") + 1] != "0":
                return int(_read(f"{folder}/{limit}"))
    return 0


def remove(folders: list[str], shared: tuple[str, dict[str, str]] | None = None) -> bool:
    """Removes the groups that are empty, and returns whether all of `folders` are gone."""
    for folder in (*folders, shared[0]) if shared else folders:
        try:
            os.rmdir(folder)
        except OSError:
            continue
    return not any(map(os.path.exists, folders))


def _make_inside_shared(folder: str, shared: str, shared_settings: dict[str, str]) -> bool:
    for _ in range(_TRIES):  # The last guest may remove the shared group between these two steps.
        if _make(shared):
            configure(shared, shared_settings)
        if _make(folder):
            # Another supervisor may have just made the shared group, and not yet turned its controllers on.
            if CONTROLLERS in shared_settings:
                configure(shared, {CONTROLLERS: shared_settings[CONTROLLERS]})
            return True
    return False


def _make(folder: str) -> bool:
    try:
        os.mkdir(folder)
    except OSError:
        return False
    return True


def _read(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return file.read().decode()
    except FileNotFoundError:
        return ""
