"""Simulates one lab for a week under each way of handling sleep."""

from harvester_simulator import configurations, experiment
from harvester_simulator.owners import DAY_S, HOUR_S
from harvester_simulator.power import PowerMode

MACHINES = {"office": 10, "classroom": 10, "rare": 4}
LOADS = (0.1, 0.4)


def simulate(mode: PowerMode, load: float, days: float = 7) -> experiment.Metrics:
    lab = experiment.Workload(
        machines=MACHINES,
        load=load,
        job_s=2 * HOUR_S,
        learning_s=7 * DAY_S,
        length_s=days * DAY_S,
        power=mode,
    )
    return experiment.run(lab, configurations.parse("default", round_s=10), seed=0)
