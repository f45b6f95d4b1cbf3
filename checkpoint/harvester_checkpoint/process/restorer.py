"""Makes a saved job again, in the order that its kinds of state depend on each other."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process import namespaces, preloading
from harvester_checkpoint.process.descriptors.passing import DescriptorChannel
from harvester_checkpoint.process.descriptors.table_builder import TableBuilder
from harvester_checkpoint.process.errors import Unloadable
from harvester_checkpoint.process.files import attributes as file_attributes
from harvester_checkpoint.process.files.provider import FileProvider
from harvester_checkpoint.process.image import codec
from harvester_checkpoint.process.image.parts import ImageReader
from harvester_checkpoint.process.image.records import Job, Program
from harvester_checkpoint.process.kernel import ptrace
from harvester_checkpoint.process.kernel.calls import Call
from harvester_checkpoint.process.memory import address_space
from harvester_checkpoint.process.plan import MAIN_PID, Plan
from harvester_checkpoint.process.shims.registry import ShimRegistry
from harvester_checkpoint.process.tasks import attributes, signals, threads
from harvester_checkpoint.process.tasks.interrupted_calls import CallMender
from harvester_checkpoint.process.tasks.remote import Remote
from harvester_checkpoint.process.tasks.tree import TreeBuilder


def restore(
    plan: Plan,
    folder: str,
    agent_streams: Sequence[int],
    registry: ShimRegistry,
    channel: DescriptorChannel,
    preloaded: preloading.Preloaded | None,
) -> dict[int, Program]:
    """Restores the job from the image in a folder. Returns its live processes, which wait for `let_run`."""
    image = ImageReader(folder)
    job = codec.decode(image.records())
    programs = {kin.pid: state for kin, state in job.processes if isinstance(state, Program)}
    if MAIN_PID not in programs:
        raise Unloadable("its image is malformed: it has no main process")
    mapped = {mapping.file for program in programs.values() for mapping in program.memory.mappings}
    files = FileProvider(job.files, mapped, image, plan.own_folders, copies=folder)
    remotes = preloading.complete(preloaded, job, image, files, channel) if preloaded else None
    remotes = remotes or _make_processes(job, image, files, channel)
    with _keeping_dates_of_folders(job):
        table = TableBuilder(job, files, agent_streams)
    file_attributes.restore(job.file_attributes)
    registry.resume(job, files)
    shims = registry.installer(job, files, channel)
    for pid, program in programs.items():
        remote = remotes[pid]
        shims.install(remote, program)
        address_space.finish(remote, program.memory)
        working_folder = files.open(program.folder, os.O_PATH)
        with channel.lend(remote, working_folder) as number:
            remote.call(Call.FCHDIR, number)
        os.close(working_folder)
        table.install(remote, program.descriptors, channel)
        signals.restore(remote, program.signals)
        for thread in program.threads:
            threads.restore(remote, thread)
    files.finish()
    table.finish({program.threads[0].tid: remotes[pid] for pid, program in programs.items()})
    for pid, program in programs.items():
        with contextlib.closing(remotes[pid]) as remote:
            signals.start_timers(remote, program.signals)
            attributes.restore(remote, program.attributes)
            remote.unmap_scratch()
            if program.threads[0].tid != pid:
                remote.prepare(Call.EXIT, [0], pid)  # Its main thread had ended, and does so again.
        for thread in program.threads:
            threads.set_going(thread)
    channel.close()
    image.close()
    namespaces.choose_next_pid(job.last_pid + 1)
    return programs


def let_run(programs: dict[int, Program], mender: CallMender) -> None:
    for pid, program in programs.items():
        if program.is_stopped:
            os.kill(pid, signal.SIGSTOP)
        for thread in program.threads:
            mender.note_resumed(thread.tid, ptrace.Registers.from_buffer_copy(thread.registers))
    for pid, program in programs.items():
        with contextlib.suppress(ProcessLookupError):  # A process that already runs may have killed this one.
            for tid in dict.fromkeys((pid, *(thread.tid for thread in program.threads))):
                ptrace.detach(tid)


def _make_processes(
    job: Job, image: ImageReader, files: FileProvider, channel: DescriptorChannel
) -> dict[int, Remote]:
    namespaces.continue_clocks(job.clocks.monotonic_ns, job.clocks.since_boot_ns)
    memory = address_space.AddressSpaceBuilder(
        address_space.spare_address(job.processes), image, files, channel
    )
    tree = TreeBuilder(job.processes, channel.far_end, files.path_to_run, memory.fill)
    tree.build()
    return tree.remotes


@contextlib.contextmanager
def _keeping_dates_of_folders(job: Job) -> Iterator[None]:
    """Making a FIFO or a socket again must not look like a change to its folder."""
    folders = {
        folder: os.stat(folder) for folder in {os.path.dirname(each.path) for each in job.special_files}
    }
    yield
    for folder, status in folders.items():
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
