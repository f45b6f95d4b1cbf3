"""Runs the chosen measurements, each in a fresh pool, and prints one table."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

from benchmarks import (
    bare_moves,
    campus,
    classes,
    conda,
    crowds,
    dags,
    dask_peer,
    data,
    databases,
    energy,
    entering,
    frames,
    htcondor_peer,
    hyperqueue_peer,
    images,
    large,
    listings,
    ours,
    owner,
    pinning,
    placing,
    processes,
    projects,
    reports,
    settings,
    slurm_commands,
    starting,
    streams,
    submit_files,
    sweeps,
    takeover,
    web,
)
from harness import logins, storm, studies
from harness.lab import BIN, Lab
from harvester.config.coordinator import SCHEDULERS
from harvester_coordinator.gossip.gossiper import ROUND_BYTES_MAX
from harvester_simulator import plot
from harvester_simulator.classroom import Preparation
from harvester_simulator.power import PowerMode

GIB = 1 << 30


class Row(NamedTuple):
    what: str
    unit: str
    aim: float | None
    measured: float
    peers: dict[str, float]

    def __str__(self) -> str:
        aim = (
            "" if self.aim is None else f"{self.aim:.4g}, {'met' if self.measured <= self.aim else 'MISSED'}"
        )
        peers = (f"{name} {value:.3g} ({value / self.measured:.1f}x)" for name, value in self.peers.items())
        return f"| {self.what} | {self.measured:.3g} {self.unit} | {aim} | {'; '.join(peers)} |"


def in_lab(measure: Callable[..., Any], *arguments: object) -> Any:
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Lab(Path(root))) as lab:
        if measure.__module__ in (ours.__name__, images.__name__):
            lab.coordinator()
        try:
            return measure(lab, *arguments)
        except AssertionError:
            print(lab.transcript(), file=sys.stderr)
            raise


def htcondor(measure: Callable[..., Any], *arguments: object) -> dict[str, Any]:
    return {"HTCondor": in_lab(measure, *arguments)} if options.htcondor else {}


def frames_rows() -> Iterator[Row]:
    for when, moved in (("unmoved", False), ("after a move", True)):
        ratios = in_lab(partial(frames.slowdowns, moved=moved))
        worst = max(ratios, key=ratios.__getitem__)
        yield Row(
            f"{when}: tight loop or NumPy, the slower", "times", 1.05, max(map(ratios.get, frames.TIGHT)), {}
        )
        mean = geometric_mean(ratios.values())
        yield Row(f"{when}: ten programs; the worst, {worst}, {ratios[worst]:.2f}", "times", 1.1, mean, {})
    for what, script in (("a script's start", "pass"), ("one that imports NumPy", "import numpy")):
        yield Row(f"added to {what}", "ms", 50, in_lab(frames.start_ms, script), {})


def processes_rows() -> Iterator[Row]:
    for when, moved in (("unmoved", False), ("after a move", True)):
        ratios = in_lab(partial(processes.slowdowns, moved=moved))
        worst = max(ratios, key=ratios.__getitem__)
        what = f"process, {when}: six programs; the worst, {worst}, {ratios[worst]:.2f}"
        yield Row(what, "times", 1.01, geometric_mean(ratios.values()), {})


def engine_rows() -> Iterator[Row]:
    yield Row("process: added to a job's start", "ms", 30, in_lab(processes.start_ms, "true"), {})


def criu_rows() -> Iterator[Row]:
    size = 500 * 10**6
    own, peer = in_lab(processes.move_times, size), in_lab(processes.criu_times, size)
    what = f"process: save, {own.save_s:.2f} s, and resume, {own.resume_s:.2f} s, of 500 MB"
    yield Row(what, "s", 1.25 * sum(peer), sum(own), {"CRIU": sum(peer)})
    yield Row(
        "the same at ten times the size",
        "times",
        10,
        sum(in_lab(processes.move_times, 10 * size)) / sum(own),
        {},
    )


def saving_rows() -> Iterator[Row]:
    for way in options.ways:
        measured = in_lab(large.saving, way, GIB)
        yield Row(f"1 GiB, {way}: pause for a checkpoint", "ms", 50, measured.pause_ms, {})
        yield Row(
            f"1 GiB, {way}: bytes of the second checkpoint",
            "%",
            5 if way == "process" else 3,
            measured.second_bytes_percent,
            {},
        )
        yield Row(f"1 GiB, {way}: extra memory while saving", "%", 15, measured.extra_memory_percent, {})


def downtime_s(way: str, migrate: str, size: int) -> float:
    return median(in_lab(large.downtime_s, way, migrate, size) for _ in range(3))


def precopy_rows() -> Iterator[Row]:
    for way in options.ways:
        twice_s = 2 * median(bare_moves.curve_s(GIB) for _ in range(3))
        disk_s, precopy_s = (downtime_s(way, migrate, GIB) for migrate in ("disk", "precopy"))
        what = f"1 GiB, {way}: by disk, {disk_s:.2f} s, against bare CURVE twice, {twice_s:.2f} s"
        yield Row(what, "times", 2, disk_s / twice_s, {})
        if way == "process":
            floor_s = median(bare_moves.pipeline_s(GIB) for _ in range(3))
            what = f"1 GiB: a bare pipeline that also hashes and writes, {floor_s:.2f} s, against the same"
            yield Row(what, "times", None, floor_s / twice_s, {})
        yield Row(
            f"1 GiB, {way}: by pre-copy, {precopy_s:.2f} s, against disk",
            "times",
            0.25,
            precopy_s / disk_s,
            {},
        )
        if way == "process":
            yield Row("1 GiB, process: downtime by pre-copy", "s", 0.25, precopy_s, {})


def sizes_rows() -> Iterator[Row]:
    sizes = [mib * large.MIB for mib in (25, 100, 400, 1024, 4096)]
    downtimes = {
        migrate: {size: downtime_s("state", migrate, size) for size in sizes}
        for migrate in ("disk", "precopy")
    }
    large.plot(downtimes, Path("docs/downtime.png"))
    for migrate, times in downtimes.items():
        yield Row(
            f"4 GiB against 400 MiB, by {migrate}", "times", 10.24, times[sizes[4]] / times[sizes[2]], {}
        )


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


def scheduling_rows() -> Iterator[Row]:
    timing = placing.measure()
    yield Row("100,000 queued and 1,000 machines: a placement", "ms", 1, timing.placement_ms, {})
    yield Row("the longest event", "ms", 100, timing.longest_ms, {})
    yield Row("a newcomer's first job, on a full pool", "s", 10, in_lab(ours.newcomer_s), {})


def sweep_row(what: str, times: dict[str, float], rival: str, share: float) -> Row:
    return Row(what, "s", share * times[rival], times.pop("Harvester"), times)


def commands_rows() -> Iterator[Row]:
    times = in_lab(sweeps.commands_s) | htcondor(htcondor_peer.sweep_s, sweeps.COMMANDS)
    yield sweep_row(f"{sweeps.COMMANDS:,} of `true`", times, "xargs", 1.15)


def projects_rows() -> Iterator[Row]:
    for name, command in projects.COMMANDS.items():
        empty_s, large_s = in_lab(projects.agent_cpu_s, command, 3)
        what = f"{projects.TASKS:,} of {name} among {projects.FILES:,} files"
        yield Row(
            f"{what}: the agent's cpu, {large_s:.1f} s, against none", "times", 1.5, large_s / empty_s, {}
        )


def queue_rows() -> Iterator[Row]:
    for case in submit_files.CASES:
        queue_s, array_s = in_lab(submit_files.times_s, case)
        what = f"`queue {submit_files.TASKS}` of {case}, {queue_s:.1f} s, against `--array`"
        yield Row(what, "times", 1.5, queue_s / array_s, {})


def calls_rows() -> Iterator[Row]:
    yield sweep_row(
        f"{sweeps.CALLS:,} empty functions",
        in_lab(sweeps.calls_s, sweeps.CALLS, 1),
        "ProcessPoolExecutor",
        1.1,
    )
    times_ms = {who: 1000 * took_s for who, took_s in in_lab(sweeps.calls_s, 1, 200).items()}
    yield Row("one empty function at a time", "ms", None, times_ms.pop("Harvester"), times_ms)


def postgres_rows() -> Iterator[Row]:
    on_sqlite, on_postgres = (in_lab(databases.times_s, is_postgres) for is_postgres in (False, True))
    for kind, took_s in on_postgres.items():
        what = f"{databases.TASKS:,} empty {kind} on PostgreSQL, {took_s:.2f} s, against SQLite"
        yield Row(what, "times", 2, took_s / on_sqlite[kind], {})


def spins_rows() -> Iterator[Row]:
    yield sweep_row(f"{sweeps.SPINS} scripts of 1 s of cpu", in_lab(sweeps.spins_s), "xargs", 1.03)


def spread_rows() -> Iterator[Row]:
    took_s, machines = in_lab(crowds.spread)
    what = f"{crowds.AGENTS} agents at {crowds.SITES} sites, {crowds.TASKS:,} of `true`; {machines} had work"
    yield Row(what, "s", None, took_s, {})


def quiet_rows() -> Iterator[Row]:
    quiet = in_lab(crowds.quiet)
    what = f"{crowds.SCRIPTED:,} quiet agents: the share of a core, in {quiet.memory_mb:.0f} MB"
    yield Row(what, "%", 50, quiet.core_percent, {})
    yield Row("those counted as lost", "", 0, quiet.lost, {})


def storm_rows() -> Iterator[Row]:
    storms = in_lab(storm.first_and_after_a_restart)
    for when, each in zip(("for the first time", "after a restart"), storms, strict=True):
        what = f"{storm.AGENTS:,} agents connect at once {when}: the slowest command"
        yield Row(what, "s", None, each.slowest_command_s, {})
        yield Row("commands that failed or complained", "", 0, each.failed_commands, {})
        yield Row("until every agent had orders", "s", None, each.all_in_s, {})
        yield Row("agents that were not available then", "", 0, each.lost, {})


def sites_rows() -> Iterator[Row]:
    small_ms = placing.event_ms(machines=500, sites=10)
    large_ms = placing.event_ms(machines=5000, sites=100)
    yield Row("5,000 machines among 100 sites: an event, at its costliest", "ms", None, large_ms, {})
    yield Row("the same, against 500 machines among 10 sites", "times", 1.5, large_ms / small_ms, {})


def campus_rows() -> Iterator[Row]:
    outcome = campus.run()
    what = f"{campus.SITES * campus.MACHINES_EACH:,} machines at {campus.SITES} sites, simulated"
    yield Row(f"{what}: the whole run, in {outcome.memory_gb:.1f} GB", "s", None, outcome.took_s, {})
    yield Row(f"the median wait of {outcome.jobs:,} jobs", "s", None, outcome.median_wait_s, {})
    yield Row(f"the longest wait; {outcome.borrowed:,} ran at other sites", "s", None, outcome.max_wait_s, {})
    yield Row("the busiest coordinator's share of a core", "%", None, outcome.busiest_percent, {})


def queued_rows() -> Iterator[Row]:
    for option in ("--array", "--each"):
        queued = in_lab(crowds.queued, option)
        what = f"{crowds.QUEUED:,} tasks by `{option}`"
        yield Row(f"{what}: accepted in", "s", 5, queued.accepted_s, {})
        yield Row(f"{what}: the coordinator's peak memory", "MB", 300, queued.memory_mb, {})
        yield Row(f"{what}: `harvester jobs`", "s", 1, queued.listed_s, {})


def dags_rows() -> Iterator[Row]:
    for what, shape, transfers in (
        ("a chain", dags.chain, "YES"),
        ("half parents of the other half", dags.two_layers, "YES"),
        ("a chain that shares its folder", dags.chain, "NO"),
    ):
        small_ms, large_ms = in_lab(dags.ms_per_node, shape, transfers)
        yield Row(f"a DAG of {dags.LARGE:,} nodes, {what}: each node", "ms", None, large_ms, {})
        yield Row(f"the same, against a node of a DAG of {dags.SMALL}", "x", 1.25, large_ms / small_ms, {})


def listings_rows() -> Iterator[Row]:
    for what, took_ms in listings.answer_times_ms().items():
        yield Row(f"100,000 jobs, 1,000 machines: the coordinator lists {what}", "ms", 50, took_ms, {})


def settings_rows() -> Iterator[Row]:
    yield Row("a setting reaches 1,000 scripted agents", "s", 10, in_lab(settings.reach_s), {})


def report_rows() -> Iterator[Row]:
    for back_end in reports.BACK_ENDS:
        took_s, longest_wait_s = in_lab(reports.over_many_attempts, back_end)
        yield Row(f"`harvester report` over a million attempts, on {back_end}", "s", 2, took_s, {})
        yield Row("the longest wait for another request meanwhile", "ms", 100, 1000 * longest_wait_s, {})


def idle_rows() -> Iterator[Row]:
    costs = {"HyperQueue": in_lab(hyperqueue_peer.idle), "Dask": in_lab(dask_peer.idle)}
    memory, cpu, checking = in_lab(ours.idle)
    costs = costs | htcondor(htcondor_peer.idle)
    their_memory, their_cpu = costs["HyperQueue"]
    memories = {name: cost[0] for name, cost in costs.items()}
    shares = {name: cost[1] for name, cost in costs.items()}
    yield Row("idle agent's memory", "MB", their_memory, memory, memories)
    yield Row("idle agent's share of a core", "%", 2 * their_cpu, cpu, shares)
    yield Row(
        "the same, with its hourly check of package sources", "%", 2 * their_cpu, cpu + checking, shares
    )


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


def freeze_rows() -> Iterator[Row]:
    peers = htcondor(htcondor_peer.freeze_ms)
    yield Row("key press to all frozen, X11's alarm", "ms", 10, in_lab(ours.freeze_ms, "x11"), peers)
    yield Row("key press to all frozen, polling", "ms", 60, in_lab(ours.freeze_ms, "x11-poll"), peers)


def wayland_rows() -> Iterator[Row]:
    for name, kind in (("GNOME", logins.Mutter), ("sway 1.7", logins.Sway), ("sway 1.10", logins.NewSway)):
        yield Row(
            f"key press to all frozen, {name}", "ms", 20, in_lab(ours.freeze_through_watcher_ms, kind), {}
        )


def move_rows() -> Iterator[Row]:
    yield Row("save to running elsewhere", "s", 0.7, in_lab(ours.move_s), htcondor(htcondor_peer.move_s))


def submit_rows() -> Iterator[Row]:
    times = in_lab(starting.seconds)
    rival = {"HyperQueue": times["HyperQueue"]}
    peers = rival | {"Dask": in_lab(dask_peer.submit_s)} | htcondor(htcondor_peer.submit_s)
    yield Row("`remote-run true`", "s", 0.9 * times["HyperQueue"], times["Harvester"], peers)
    yield Row("the same with an option", "s", None, times["with an option"], rival)
    yield Row("its floor: Python, msgspec and ZeroMQ start", "s", None, times["libraries"], rival)
    yield Row("its floor: bubblewrap starts a bare Python", "s", None, times["sandbox"], rival)


def sbatch_rows() -> Iterator[Row]:
    yield Row("`sbatch` returns", "s", 0.3, in_lab(slurm_commands.sbatch_s), {})


def exec_rows() -> Iterator[Row]:
    yield Row("`harvester exec ID -- true`", "s", 0.3, in_lab(entering.exec_s), {})


def sandbox_rows() -> Iterator[Row]:
    yield Row("added by a sandbox and its engine", "ms", 30, in_lab(ours.sandbox_ms), {})
    yield Row("added by a cached Python environment", "ms", 30, in_lab(ours.cached_packages_ms), {})


def images_rows() -> Iterator[Row]:
    yield Row("added by a cached image", "ms", 30, in_lab(images.cached_image_ms), {})


def pinning_rows() -> Iterator[Row]:
    for files_each in pinning.FILES_EACH:
        what = f"pinning {pinning.PACKAGES} unchanged Python packages of {files_each} files each"
        yield Row(what, "ms", 100, in_lab(pinning.added_ms, files_each), {})


def resubmit_rows() -> Iterator[Row]:
    seconds, sent = in_lab(ours.resubmit)
    yield Row(f"added by resubmitting 1 GiB, which sends {sent:.2f} MB", "s", 1, seconds, {})


def data_rows() -> Iterator[Row]:
    second = in_lab(data.second_job)
    yield Row("a second job with the same 1 GiB input: what it fetches", "%", 1, second.fetched_percent, {})
    what = f"its start, {second.second_start_s:.2f} s, against the first one's, {second.first_start_s:.1f} s"
    yield Row(what, "%", 10, second.start_percent, {})


def conda_rows() -> Iterator[Row]:
    yield Row("added by 200 cached conda packages", "ms", 30, in_lab(conda.cached_ms), {})
    yield Row("finding and pinning them, unchanged", "ms", 100, in_lab(conda.pinning_ms), {})


def streams_rows() -> Iterator[Row]:
    for what, measure in (
        ("`remote-run true`", streams.submit_ratio),
        ("an eviction", streams.eviction_ratio),
    ):
        yield Row(f"{what} beside a stalled stream", "times", 1.1, in_lab(measure), {})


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


def web_rows() -> Iterator[Row]:
    yield Row("a change shows on the web page, at worst", "s", 1, in_lab(web.change_s), {})
    for address, seconds in in_lab(web.load_s).items():
        yield Row(
            f"loading `{address}` with {web.MACHINES:,} machines and {web.JOBS:,} jobs", "s", 1, seconds, {}
        )


def pages_rows() -> Iterator[Row]:
    for what, measure in (("`remote-run true`", ours.submit_s), ("an eviction's downtime", ours.move_s)):
        alone_s = in_lab(web.beside_pages, measure, 0)
        what += f" beside {web.OPEN_PAGES} open pages, against {alone_s:.2f} s with none"
        yield Row(what, "times", 1.1, in_lab(web.beside_pages, measure, web.OPEN_PAGES) / alone_s, {})


def takeover_rows() -> Iterator[Row]:
    for how, number in takeover.ENDS.items():
        yield Row(f"a new job is done after the leader {how}", "s", 15, in_lab(takeover.back_s, number), {})


def slowdown_rows() -> Iterator[Row]:
    yield Row("owner's work beside guests", "times", 1.02, in_lab(owner.slowdown), {})


def leaving_rows() -> Iterator[Row]:
    for cores, noticed in in_lab(owner.while_leaving, 4 * GIB).items():
        when = f"while 4 GiB are saved and sent, with {cores} of the cores busy"
        yield Row(f"owner's work {when}; {noticed.pairs} pairs", "times", 1.05, noticed.slowdown, {})
        yield Row(f"added to the owner's 99th-percentile wake-up {when}", "ms", 5, noticed.added_delay_ms, {})


def companions_rows() -> Iterator[Row]:
    for name, kind in (("X11", logins.X11), ("GNOME", logins.Mutter)):
        memory, cpu = in_lab(ours.companions, kind)
        yield Row(f"watcher's and tray's memory, {name}", "MB", 30, memory, {})
        yield Row(f"watcher's and tray's share of a core, {name}", "%", 0.1, cpu, {})


GROUPS = {
    group.__name__.removesuffix("_rows"): group
    for group in (
        *(freeze_rows, wayland_rows, move_rows, submit_rows, sandbox_rows, frames_rows, saving_rows),
        *(processes_rows, engine_rows, criu_rows),
        *(images_rows, conda_rows, pinning_rows, data_rows),
        *(precopy_rows, sizes_rows, resubmit_rows, slowdown_rows, idle_rows, companions_rows),
        *(commands_rows, queue_rows, calls_rows, spins_rows, spread_rows, quiet_rows, queued_rows),
        *(storm_rows, sites_rows, campus_rows),
        projects_rows,
        postgres_rows,
        leaving_rows,
        exec_rows,
        dags_rows,
        takeover_rows,
        settings_rows,
        sbatch_rows,
        report_rows,
        energy_rows,
        class_rows,
        *(scheduling_rows, simulated_rows),
        *(streams_rows, listings_rows, web_rows, pages_rows),
    )
}
parser = argparse.ArgumentParser("scripts/benchmark")
parser.add_argument("--htcondor", action="store_true", help="measure HTCondor too")
parser.add_argument("--trace", type=Path, help="replay the KTH-SP2 log at this path too")
parser.add_argument(
    "--ways",
    type=lambda text: text.split(","),
    default=list(large.SCRIPTS),
    help="the methods for saving and precopy",
)
parser.add_argument("names", nargs="*", metavar="|".join(GROUPS))
options = parser.parse_args()
if unknown := set(options.names) - set(GROUPS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")
print("| | Harvester | aim | peers in the same run |\n|---|---|---|---|")
for name in options.names or GROUPS:
    for row in GROUPS[name]():
        print(row, flush=True)
for row in trace_rows(options.trace) if options.trace else ():
    print(row, flush=True)
