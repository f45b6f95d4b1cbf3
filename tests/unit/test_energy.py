"""A guest is given its share of what the RAPL counters measure. A folder of files stands in for them."""

import pytest

from harvester_agent.metrics.energy import EnergyMeter

RANGE_J = 1000
ZONES = {
    "intel-rapl:0": "package-0",
    "intel-rapl:0:0": "core",
    "intel-rapl:0:2": "dram",
    "intel-rapl:1": "psys",
    "intel-rapl-mmio:0": "package-0",
}


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.joules = 0
        self.busy_s = 0
        for zone, name in ZONES.items():
            (folder / zone).mkdir()
            (folder / zone / "name").write_text(f"{name}\n")
            (folder / zone / "max_energy_range_uj").write_text(f"{RANGE_J * 10**6 - 1}\n")
        self.work(joules=900, busy_s=50)
        self.meter = EnergyMeter(folder, lambda: self.busy_s)
        self.meter.charge(0)

    def work(self, joules, busy_s):
        """Every zone measures this much."""
        self.joules += joules
        self.busy_s += busy_s
        for zone in ZONES:
            (self.folder / zone / "energy_uj").write_text(f"{self.joules % RANGE_J * 10**6}\n")


def test_the_packages_and_the_memory_count_once_across_a_wraparound(tmp_path):
    machine = Machine(tmp_path)
    machine.work(joules=300, busy_s=4)
    machine.meter.charge(1)
    assert machine.meter.joules == pytest.approx(2 * 300 / 4)


def test_nothing_is_counted_while_only_the_owner_works(tmp_path):
    machine = Machine(tmp_path)
    machine.work(joules=500, busy_s=8)
    machine.meter.charge(0)
    machine.work(joules=10, busy_s=1)
    machine.meter.charge(3)  # A late account of its cpu time cannot give a guest more than all.
    assert machine.meter.joules == pytest.approx(2 * 10)


def test_energy_is_unknown_without_counters_or_once_one_fails(tmp_path):
    assert EnergyMeter(tmp_path / "missing").joules is None
    machine = Machine(tmp_path)
    (tmp_path / "intel-rapl:0" / "energy_uj").unlink()
    machine.meter.charge(1)
    machine.work(joules=10, busy_s=1)
    machine.meter.charge(1)
    assert machine.meter.joules is None
