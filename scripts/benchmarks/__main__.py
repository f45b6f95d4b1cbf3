"""Runs the chosen measurements, each in a fresh pool, and prints one table."""

import argparse
from pathlib import Path

from benchmarks import large
from benchmarks.rows import desktop, large_pools, many_tasks, moving, operating, simulation, starting
from benchmarks.rows.base import options

GROUPS = {
    group.__name__.removesuffix("_rows"): group
    for topic in (desktop, moving, starting, many_tasks, large_pools, operating, simulation)
    for group in topic.GROUPS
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
parser.parse_args(namespace=options)
if unknown := set(options.names) - set(GROUPS):
    parser.error(f"there is no benchmark {unknown.pop()!r}")
print("| | Harvester | aim | peers in the same run |\n|---|---|---|---|")
for name in options.names or GROUPS:
    for row in GROUPS[name]():
        print(row, flush=True)
for row in simulation.trace_rows(options.trace) if options.trace else ():
    print(row, flush=True)
