"""Simulates forty owners who return within a minute, to desktops with 4 GiB of guests each."""

from harvester_simulator import configurations
from harvester_simulator.bandwidth import Hardware
from harvester_simulator.classroom import Classroom, ClassScenario, Outcome, Preparation

ASSUMED_CHANGE = Hardware().change_bytes_per_s
CHANGES = (ASSUMED_CHANGE, 2 << 20, 4 << 20, 64 << 20)


def simulate(preparation: Preparation, change_bytes_per_s: float) -> Outcome:
    hardware = Hardware(change_bytes_per_s=change_bytes_per_s)
    return ClassScenario(Classroom(), hardware, configurations.parse("default", 1), preparation, 0).run()


def median_s(outcome: Outcome) -> float:
    assert outcome.moved == outcome.jobs and outcome.median_move_s is not None, outcome
    return outcome.median_move_s
