"""Describes one halted process that is alive, by putting together what the other modules save."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.descriptors.table_saver import TableSaver
from harvester_checkpoint.process.files.catalogue import Catalogue
from harvester_checkpoint.process.image.records import Program
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.kernel.procfs import Region
from harvester_checkpoint.process.memory import mappings
from harvester_checkpoint.process.shims import other_libraries
from harvester_checkpoint.process.shims.registry import ShimRegistry, is_a_shim
from harvester_checkpoint.process.tasks import attributes, signals, threads
from harvester_checkpoint.process.tasks.halt import HaltedProcess
from harvester_checkpoint.process.tasks.remote import Remote
from harvester_checkpoint.process.tasks.threads import BorrowedThread


class Inspection(NamedTuple):
    """A process in which calls can be made, with its mappings as they were before."""

    remote: Remote
    threads: list[BorrowedThread]
    regions: list[Region]


@contextlib.contextmanager
def inspect(process: HaltedProcess) -> Iterator[Inspection]:
    first = process.threads[0]
    attributes.check(first, process.parent_thread, process.threads)
    regions = procfs.regions_in_detail(first)
    with (
        contextlib.closing(Remote(first)) as remote,
        threads.borrow(remote, process.threads) as borrowed,
    ):
        yield Inspection(remote, borrowed, regions)


def own_regions(regions: Sequence[Region]) -> list[Region]:
    """Leaves out the mappings that the kernel or the engine will provide again."""
    return [
        each
        for each in regions
        if each.path not in (*mappings.KERNELS, *mappings.FIXED) and not is_a_shim(each)
    ]


def describe(
    inspection: Inspection, catalogue: Catalogue, table: TableSaver, registry: ShimRegistry
) -> Program:
    """Returns all but the process's pages, and whether it is stopped."""
    remote, borrowed, regions = inspection
    first = remote.pid
    status = procfs.status(first)
    pid = int(status["Tgid"])
    replaced = [
        (each.start, each.end) for each in regions if each.path in mappings.KERNELS or is_a_shim(each)
    ]
    shims = registry.of_process(remote, regions)
    add_earlier = registry.translation(shims.generation).cpu_time
    for thread in borrowed:
        threads.step_out_of(thread, replaced, int(status["SigIgn"], 16))
    with remote.with_scratch():
        saved_signals = signals.save(remote, [thread.tid for thread in borrowed], status)
        for thread in borrowed:
            signals.check_handlers_return_outside(remote, thread, saved_signals, replaced)
        saved_threads = (threads.save(remote, thread) for thread in borrowed)
        program = Program(
            executable=catalogue.add_open(f"/proc/{first}/exe"),
            folder=catalogue.add_open(f"/proc/{first}/cwd"),
            threads=tuple(
                each._replace(cpu_time=add_earlier(threads.THREAD, each.tid, each.cpu_time))
                for each in saved_threads
            ),
            memory=mappings.save(
                remote, own_regions(regions), lambda each: catalogue.add_mapped(remote, each)
            ),
            descriptors=table.add_process(remote),
            signals=saved_signals,
            attributes=attributes.save(remote, status),
            shims=shims,
            cpu_time=add_earlier(threads.PROCESS, pid, threads.cpu_time(remote, threads.PROCESS)),
            childrens_cpu_time=add_earlier(threads.CHILDREN, pid, threads.cpu_time(remote, threads.CHILDREN)),
            is_stopped=False,
        )
    other_libraries.check(first, regions)  # It opens the job's files, so a lease must have refused by now.
    return program
