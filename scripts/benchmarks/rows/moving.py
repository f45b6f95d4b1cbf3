"""The rows about saving and moving a job."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import (
    bare_moves,
    frames,
    htcondor_peer,
    large,
    ours,
    processes,
)
from benchmarks.rows.base import GIB, Row, htcondor, in_lab, options


def move_rows() -> Iterator[Row]:
    yield Row("save to running elsewhere", "s", 0.7, in_lab(ours.move_s), htcondor(htcondor_peer.move_s))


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


GROUPS = (
    move_rows,
    frames_rows,
    processes_rows,
    engine_rows,
    criu_rows,
    saving_rows,
    precopy_rows,
    sizes_rows,
)
