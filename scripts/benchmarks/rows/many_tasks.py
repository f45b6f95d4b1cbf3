"""The rows about sweeps, executors and DAGs."""

from collections.abc import Iterator

from benchmarks import (
    crowds,
    dags,
    htcondor_peer,
    projects,
    submit_files,
    sweeps,
)
from benchmarks.rows.base import Row, htcondor, in_lab


def sweep_row(what: str, times: dict[str, float], rival: str, share: float) -> Row:
    return Row(what, "s", share * times[rival], times.pop("Harvester"), times)


def commands_rows() -> Iterator[Row]:
    times = in_lab(sweeps.commands_s) | htcondor(htcondor_peer.sweep_s, sweeps.COMMANDS)
    yield sweep_row(f"{sweeps.COMMANDS:,} of `true`", times, "xargs", 1.15)


def projects_rows() -> Iterator[Row]:
    for name, command in projects.COMMANDS.items():
        empty_s, large_s = in_lab(projects.agent_cpu_s, command, 3)
        what = f"{projects.TASKS:,} of {name} among {projects.FILES:,} files"
        bare = {"with only bare copies added": 1 + in_lab(projects.bare_copies_cpu_s) / empty_s}
        yield Row(
            f"{what}: the agent's cpu, {large_s:.1f} s, against none", "times", 1.5, large_s / empty_s, bare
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


def spins_rows() -> Iterator[Row]:
    yield sweep_row(f"{sweeps.SPINS} scripts of 1 s of cpu", in_lab(sweeps.spins_s), "xargs", 1.03)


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


GROUPS = (commands_rows, projects_rows, queue_rows, calls_rows, spins_rows, queued_rows, dags_rows)
