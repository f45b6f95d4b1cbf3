"""Indexes the machines by their descriptions, so that no event has to look at all of them.

A description changes only when a machine joins, leaves or is set up anew. So whatever follows from
descriptions alone is cached until one does.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from harvester.model import SAVES_PROCESSES, MachineInfo, PackageSources
from harvester_coordinator.core.state.records import Machine
from harvester_coordinator.core.state.remote_sites import RemoteMachineId

_CACHED_REQUIREMENTS_MAX = 1024


@dataclass
class PoolCache:
    """What has been worked out about the whole pool. The dictionaries go by a task's requirements."""

    known: dict[str, MachineInfo] | None = None
    sources: dict[PackageSources, list[str]] | None = None
    """This maps each set of package sources to the machines that report it."""
    fits_its_own_system: dict[Hashable, bool] = field(default_factory=dict)
    able_elsewhere: dict[Hashable, RemoteMachineId | None] = field(default_factory=dict)
    """This holds one machine of another site that meets the requirements, or None if there is none."""
    able_sites: dict[Hashable, set[str]] = field(default_factory=dict)
    examples_for_saving: dict[Hashable, list[MachineInfo]] = field(default_factory=dict)


class MachineIndex:
    def __init__(self) -> None:
        self.own: dict[str, MachineInfo] = {}
        self.own_by_name: dict[str, list[str]] = {}
        self.saving_processes: set[str] = set()
        self.version = 0
        """This grows whenever the description of one of the site's own machines changes."""
        self.able_here: dict[Hashable, list[str]] = {}
        """This caches, by a task's requirements, the site's own machines that meet them."""
        self.pool = PoolCache()

    def put(self, machine: Machine) -> None:
        self.remove(machine.id)
        if SAVES_PROCESSES in machine.info.capabilities:
            self.saving_processes.add(machine.id)
        if not machine.lender:
            self.own[machine.id] = machine.info
            self.own_by_name.setdefault(machine.info.name, []).append(machine.id)
            self._note_own_change()

    def remove(self, machine: str) -> None:
        self.saving_processes.discard(machine)
        if info := self.own.pop(machine, None):
            self.own_by_name[info.name].remove(machine)
            if not self.own_by_name[info.name]:
                del self.own_by_name[info.name]
            self._note_own_change()

    def forget_pool(self) -> None:
        self.pool = PoolCache()

    def trim(self) -> None:
        """Empties the caches if many different requirements have filled them."""
        pool = self.pool
        of_pool = pool.fits_its_own_system, pool.able_elsewhere, pool.able_sites, pool.examples_for_saving
        for cache in (self.able_here, *of_pool):
            if len(cache) > _CACHED_REQUIREMENTS_MAX:
                cache.clear()

    def _note_own_change(self) -> None:
        self.version += 1
        self.able_here = {}
        self.forget_pool()
