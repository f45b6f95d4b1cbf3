"""Measures the machine and its guests."""

import math
import zlib
from collections.abc import Mapping

from harvester.model import AttemptKey, MachineInfo
from harvester_agent.core import events
from harvester_agent.metrics import disk_space, load
from harvester_agent.metrics.gpus import Gpus
from harvester_agent.owner import idle_history_file
from harvester_agent.processes import cpu_affinity
from harvester_agent.runner import workspace
from harvester_agent.runner.attempt_runner import AttemptRunner
from harvester_agent.runner.cache.data_cache import DataCache
from harvester_agent.sensors.manager import SensorManager

_FREE_CORES_MIN = 0.5


class Sampler:
    """Takes the periodic measurement that the agent's core receives as a `Sampled` event."""

    def __init__(self, sensors: SensorManager, gpus: Gpus, cache: DataCache, reserve_disk_bytes: int) -> None:
        self._sensors = sensors
        self._gpus = gpus
        self._cache = cache
        self.reserve_disk_bytes = reserve_disk_bytes
        self._load = load.LoadMeter()
        self._cores = load.usable_cores()
        self._core_loads = cpu_affinity.of_this_machine()

    def sample(self, machine: MachineInfo, guests: Mapping[AttemptKey, AttemptRunner]) -> events.Sampled:
        cache_can_free_disk = self._cache.can_free_disk
        self._cache.watch()
        disk_is_short = disk_space.is_short(workspace.ROOT, self.reserve_disk_bytes)
        self._core_loads.measure()
        measured = {
            key: guest.sample(machine, self._lent_cores(machine), disk_is_short=disk_is_short)
            for key, guest in guests.items()
        }
        foreign_cores = self._load.foreign_cores(math.fsum(cpu_s for cpu_s, _ in measured.values()))
        return events.Sampled(
            sensors=self._sensors.health(),
            foreign_cores=foreign_cores,
            cpu_is_short=foreign_cores > len(self._cores) - _FREE_CORES_MIN,
            memory_is_short=load.memory_is_short(machine.memory_bytes),
            disk_is_short=disk_is_short,
            owners_gpus=self._gpus.in_the_owners_use(
                {index for guest in guests.values() for index in guest.gpus}
            ),
            usage={key: usage for key, (_, usage) in measured.items()},
            local_s=idle_history_file.local_s(),
            cache_can_free_disk=cache_can_free_disk,
        )

    def _lent_cores(self, machine: MachineInfo) -> list[int]:
        """Returns the cores that a guest may use while it is being staged. An empty list means any core."""
        if machine.dedicated or machine.cpus >= len(self._cores):
            return []
        first = zlib.crc32(machine.name.encode()) % len(self._cores)
        return (self._cores * 2)[first : first + machine.cpus]
