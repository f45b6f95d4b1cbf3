"""The rows about what a desktop's owner could notice."""

from collections.abc import Iterator

from benchmarks import (
    dask_peer,
    htcondor_peer,
    hyperqueue_peer,
    ours,
    owner,
)
from benchmarks.rows.base import GIB, Row, htcondor, in_lab
from harness import logins


def freeze_rows() -> Iterator[Row]:
    peers = htcondor(htcondor_peer.freeze_ms)
    yield Row("key press to all frozen, X11's alarm", "ms", 10, in_lab(ours.freeze_ms, "x11"), peers)
    yield Row("key press to all frozen, polling", "ms", 60, in_lab(ours.freeze_ms, "x11-poll"), peers)


def wayland_rows() -> Iterator[Row]:
    for name, kind in (("GNOME", logins.Mutter), ("sway 1.7", logins.Sway), ("sway 1.10", logins.NewSway)):
        yield Row(
            f"key press to all frozen, {name}", "ms", 20, in_lab(ours.freeze_through_watcher_ms, kind), {}
        )


def slowdown_rows() -> Iterator[Row]:
    yield Row("owner's work beside guests", "times", 1.02, in_lab(owner.slowdown), {})


def leaving_rows() -> Iterator[Row]:
    for cores, noticed in in_lab(owner.while_leaving, 4 * GIB).items():
        when = f"while 4 GiB are saved and sent, with {cores} of the cores busy"
        yield Row(f"owner's work {when}; {noticed.pairs} pairs", "times", 1.05, noticed.slowdown, {})
        yield Row(f"added to the owner's 99th-percentile wake-up {when}", "ms", 5, noticed.added_delay_ms, {})
    for name, source in owner.BARE_PROGRAMS.items():
        slowdown = owner.beside_a_bare_program(source).slowdown
        yield Row(f"owner's work on one core, beside {name}", "times", None, slowdown, {})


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


def companions_rows() -> Iterator[Row]:
    for name, kind in (("X11", logins.X11), ("GNOME", logins.Mutter)):
        memory, cpu = in_lab(ours.companions, kind)
        yield Row(f"watcher's and tray's memory, {name}", "MB", 30, memory, {})
        yield Row(f"watcher's and tray's share of a core, {name}", "%", 0.1, cpu, {})


GROUPS = (freeze_rows, wayland_rows, slowdown_rows, leaving_rows, idle_rows, companions_rows)
