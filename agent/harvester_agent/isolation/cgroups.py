"""Finds the cgroups that this agent may divide among its guests, if there are any.

Each guest gets a group of its own, whose limits are a backstop, set above the real ones. Sampling finds a
guest that is over those, and can say by how much; the kernel stops one that is too fast for it.

For the cpu, the guests' groups lie in one shared group, which is idle. Linux divides a group's weight among
the cores that it uses, so together they take no more from the owner than one guest would. All of these groups
lie inside the agent's own, and so count against whatever else runs there.
"""

import contextlib
import os
import sys
from pathlib import Path

from harvester_agent.supervisor import cgroup
from harvester_checkpoint.store.blobs import digest_of

Settings = dict[str, str]

IDLE: Settings = {"cpu.shares": "2", "cpu.weight": "1", "cpu.idle": "1"}
"""The lowest weight of either version serves where the kernel is older than `cpu.idle`."""
_WANTED = ("cpu", "memory", "pids")


class Cgroups:
    """The places in which one agent makes cgroups."""

    def __init__(self, data: Path, proc: Path = Path("/proc/self")) -> None:
        """The groups are named after the agent's folder `data`, which no other running agent has."""
        self.parents: set[Path] = set()
        self.shared: Path | None = None
        """This is the group that holds all guests for the cpu. It exists only while it is in use."""
        self.agent_may_join = False
        """Version 1 lets a group hold both processes and other groups, so the agent can join its guests."""
        self._name = f"harvester-{digest_of(os.fsencode(data.absolute())).hex()[:12]}"
        self._shared_settings = IDLE
        if sys.platform != "linux":
            return
        listed = (line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines())
        own = {name: path for _, names, path in listed for name in names.split(",")}
        for line in (proc / "mounts").read_text().splitlines():
            _, place, kind, options = line.split()[:4]
            with contextlib.suppress(OSError):
                if kind == "cgroup2" and "" in own:
                    self._take_version_2(Path(place + own[""]))
                elif kind == "cgroup" and (names := own.keys() & _WANTED & set(options.split(","))):
                    self._take_version_1(Path(place + own[min(names)]), has_cpu="cpu" in names)

    @property
    def shared_with_settings(self) -> tuple[str, Settings] | None:
        return (str(self.shared), self._shared_settings) if self.shared else None

    def for_guest(self, memory_bytes: int, threads: int) -> dict[str, Settings]:
        memory = str(memory_bytes)
        settings = {"memory.max": memory, "memory.limit_in_bytes": memory, "pids.max": str(threads)}
        name = f"{self._name}-{os.urandom(6).hex()}"
        return {str(parent / name): settings | cgroup.KEEP_IN_MEMORY for parent in self.parents}

    def remove_leftovers(self) -> None:
        """Removes the groups that are left if this agent was last killed together with its supervisors."""
        for parent in self.parents:
            cgroup.remove(list(map(str, parent.glob(f"{self._name}-*"))))
        if self.shared:
            cgroup.configure(str(self.shared), IDLE)  # It stays for as long as an old guest is dying in it.
            cgroup.remove([str(self.shared)])

    def _take_version_1(self, own: Path, *, has_cpu: bool) -> None:
        if os.access(own, os.W_OK):
            self._use(own, has_cpu=has_cpu)
            self.agent_may_join |= has_cpu

    def _take_version_2(self, own: Path) -> None:
        """Claims the root, which may hold both processes and groups, or a group that is this agent's alone.

        Any other group can be divided only while it is empty, so the agent moves to a leaf.
        """
        offered = _wanted_in(own / cgroup.CONTROLLERS) if os.access(own, os.W_OK) else []
        if not offered and (own / "cgroup.procs").read_text().split() == [str(os.getpid())]:
            offered = _wanted_in(own / "cgroup.controllers")
            if offered:
                (own / "agent").mkdir(exist_ok=True)
                (own / "agent" / "cgroup.procs").write_text("0")
                (own / cgroup.CONTROLLERS).write_text(_enabling(offered))
        if offered:
            self._use(own, has_cpu="cpu" in offered)
        if "cpu" in offered:
            self._shared_settings = IDLE | {cgroup.CONTROLLERS: _enabling(offered)}

    def _use(self, own: Path, *, has_cpu: bool) -> None:
        if has_cpu:
            self.shared = own / self._name
        self.parents.add(own / self._name if has_cpu else own)


def _wanted_in(listing: Path) -> list[str]:
    return [name for name in listing.read_text().split() if name in _WANTED]


def _enabling(controllers: list[str]) -> str:
    return " ".join(f"+{name}" for name in controllers)
