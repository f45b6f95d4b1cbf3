"""The rows that come from the simulator."""

import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import (
    classes,
    energy,
)
from benchmarks.rows.base import Row
from harness import studies
from harness.lab import BIN
from harvester.config.coordinator import SCHEDULERS
from harvester_coordinator.gossip.gossiper import ROUND_BYTES_MAX
from harvester_simulator import plot
from harvester_simulator.classroom import Preparation
from harvester_simulator.power import PowerMode


def simulated_rows() -> Iterator[Row]:
    slowest, crowd = studies.gossip(1000, 3600)
    mean = crowd.network.sent_bytes / 1000 / crowd.clock.now
    yield Row("1,000 coordinators: one change to reach 99%", "rounds", 12, slowest, {})
    what = f"live ones declared dead in an hour; {len(crowd.suspected)} were suspected"
    yield Row(what, "", 0, len(crowd.declared_dead), {})
    what = f"the most that one sent in a round; the mean was {mean:.0f} bytes"
    yield Row(what, "KiB", ROUND_BYTES_MAX >> 10, crowd.round_bytes_max / 1024, {})

    loads = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
    waits = {who: {load: studies.wait_s(who, load, 100) for load in loads} for who in ("sender", "receiver")}
    curves = {f"{who}-initiated": list(by_load.items()) for who, by_load in waits.items()}
    plot.draw({"mean wait in seconds": curves}, Path("docs/initiative.svg"))
    for load, better, worse in ((0.3, "sender", "receiver"), (0.95, "receiver", "sender")):
        ratio = waits[better][load] / waits[worse][load]
        yield Row(f"at a load of {load}, the wait with {better}s against {worse}s", "times", 1, ratio, {})

    central = studies.work_done("default", sites=1)
    gossiping, alone = (
        100 * (1 - studies.work_done(each, 10) / central) for each in ("default", "initiative=none")
    )
    yield Row(
        f"work that ten sites lose against one; {alone:.0f}% if they do not share", "%", 5, gossiping, {}
    )
    ratios = [studies.evictions("forecast", seed) / studies.evictions("random", seed) for seed in range(2)]
    what = f"evictions against random placement; the better of two labs had {min(ratios):.2f}"
    yield Row(what, "times", 0.333, max(ratios), {})


def energy_rows() -> Iterator[Row]:
    for load in energy.LOADS:
        for mode in PowerMode:
            week = energy.simulate(mode, load)
            what = (
                f"a simulated week, {mode}, load {load:g}, {week.jobs} jobs done and {week.unfinished} left"
            )
            yield Row(f"{what}: energy", "kWh", None, week.energy_kwh, {})
            yield Row(f"{what}: mean wait", "min", None, week.mean_wait_s / 60, {})


def class_rows() -> Iterator[Row]:
    for change in classes.CHANGES:
        what = f"a simulated class, jobs that change {change / (1 << 20):g} MiB/s"
        outcomes = {each: classes.simulate(each, change) for each in Preparation}
        unordered_s, unprepared_s, learned_s = map(classes.median_s, outcomes.values())
        medians = f"{learned_s:.0f} s learned, {unprepared_s:.0f} s unprepared, {unordered_s:.0f} s unordered"
        aim = 0.2 if change == classes.ASSUMED_CHANGE else None
        yield Row(f"{what}: median move, {medians}", "times", aim, learned_s / unprepared_s, {})
        in_memory_s = max(each.longest_in_memory_s for each in outcomes.values())
        yield Row(f"{what}: longest in an owner's memory", "s", 30, in_memory_s, {})


def trace_rows(path: Path) -> Iterator[Row]:
    """The aims are for the KTH-SP2 log."""
    results = {}
    slowest_s = 0.0
    for name in SCHEDULERS:
        began = time.monotonic()
        words = ("simulate", "--trace", path, "--scheduler", name, "--json")
        results[name] = json.loads(subprocess.check_output([BIN / "harvester", *words]))
        slowest_s = max(slowest_s, time.monotonic() - began)
    slowdowns = {name: result["mean_bounded_slowdown"] for name, result in results.items()}
    off = 100 * abs(slowdowns["easy"] / 92.58 - 1)
    yield Row(f"easy's bounded slowdown, {slowdowns['easy']:.2f}, off the published one", "%", 1, off, {})
    yield Row(
        "default's bounded slowdown", "", 40, slowdowns.pop("default"), slowdowns | {"published best": 45.8}
    )
    ratio = results["default"]["max_wait_s"] / results["easy"]["max_wait_s"]
    yield Row("default's longest wait, against easy's", "times", 1.5, ratio, {})
    yield Row("the slowest replay", "s", 40, slowest_s, {})


GROUPS = (simulated_rows, energy_rows, class_rows)
