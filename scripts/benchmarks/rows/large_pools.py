"""The rows about scheduling, and about pools of thousands of machines."""

from collections.abc import Iterator

from benchmarks import (
    campus,
    crowds,
    ours,
    placing,
)
from benchmarks.rows.base import Row, in_lab
from harness import storm


def scheduling_rows() -> Iterator[Row]:
    timing = placing.measure()
    yield Row("100,000 queued and 1,000 machines: a placement", "ms", 1, timing.placement_ms, {})
    yield Row("the longest event", "ms", 100, timing.longest_ms, {})
    yield Row("a newcomer's first job, on a full pool", "s", 10, in_lab(ours.newcomer_s), {})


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


GROUPS = (scheduling_rows, spread_rows, quiet_rows, storm_rows, sites_rows, campus_rows)
