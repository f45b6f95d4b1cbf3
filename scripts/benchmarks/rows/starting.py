"""The rows about starting one job, with its software and its data."""

from collections.abc import Iterator

from benchmarks import (
    conda,
    dask_peer,
    data,
    htcondor_peer,
    images,
    ours,
    pinning,
    slurm_commands,
    starting,
)
from benchmarks.rows.base import Row, htcondor, in_lab


def submit_rows() -> Iterator[Row]:
    times = in_lab(starting.seconds)
    rival = {"HyperQueue": times["HyperQueue"]}
    peers = rival | {"Dask": in_lab(dask_peer.submit_s)} | htcondor(htcondor_peer.submit_s)
    yield Row("`remote-run true`", "s", 0.9 * times["HyperQueue"], times["Harvester"], peers)
    yield Row("the same with an option", "s", None, times["with an option"], rival)
    yield Row("its floor: Python, msgspec and ZeroMQ start", "s", None, times["libraries"], rival)
    yield Row("its floor: bubblewrap starts a bare Python", "s", None, times["sandbox"], rival)


def sandbox_rows() -> Iterator[Row]:
    yield Row("added by a sandbox and its engine", "ms", 30, in_lab(ours.sandbox_ms), {})
    yield Row("added by a cached Python environment", "ms", 30, in_lab(ours.cached_packages_ms), {})


def images_rows() -> Iterator[Row]:
    yield Row("added by a cached image", "ms", 30, in_lab(images.cached_image_ms), {})


def conda_rows() -> Iterator[Row]:
    yield Row("added by 200 cached conda packages", "ms", 30, in_lab(conda.cached_ms), {})
    yield Row("finding and pinning them, unchanged", "ms", 100, in_lab(conda.pinning_ms), {})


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


def sbatch_rows() -> Iterator[Row]:
    yield Row("`sbatch` returns", "s", 0.3, in_lab(slurm_commands.sbatch_s), {})


GROUPS = (
    submit_rows,
    sandbox_rows,
    images_rows,
    conda_rows,
    pinning_rows,
    resubmit_rows,
    data_rows,
    sbatch_rows,
)
