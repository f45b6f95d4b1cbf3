"""Makes a job's processes, with their memory and libraries, while the job still runs on another machine.

At the hand-over of a pre-copy move, only the pages that have changed since are then left to be filled. If the
job has other processes by then, what was made is thrown away.
"""

import contextlib
import os
import signal
import sys
import time
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process import namespaces
from harvester_checkpoint.process.descriptors.passing import DescriptorChannel
from harvester_checkpoint.process.errors import Unloadable
from harvester_checkpoint.process.files import provider
from harvester_checkpoint.process.files.provider import FileProvider
from harvester_checkpoint.process.image import codec
from harvester_checkpoint.process.image.parts import ImageReader
from harvester_checkpoint.process.image.records import Job, NamedFile, Process, Program, ShareFile, SystemFile
from harvester_checkpoint.process.kernel import ptrace
from harvester_checkpoint.process.memory import address_space
from harvester_checkpoint.process.tasks.halt import INIT
from harvester_checkpoint.process.tasks.remote import Remote
from harvester_checkpoint.process.tasks.tree import TreeBuilder

_CLOCK_MARGIN_NS = 10**8
"""The job's clocks are set this far ahead, since two machines' times of day never quite agree."""
_CLOCK_JUMP_NS_MAX = 3 * 10**9
"""These clocks run on during the hand-over. If that takes longer, the processes are made again."""


class Preloaded(NamedTuple):
    processes: tuple[Process, ...]
    """These have only the mappings and the pages that were made."""
    libraries: list[SystemFile]
    """The mappings name their files by positions in this list."""
    remotes: dict[int, Remote]
    spare_address: int


def preload(folder: str, channel: DescriptorChannel) -> Preloaded | None:
    """Returns None after any failure, which the real resume will meet again if it matters."""
    try:
        with contextlib.closing(ImageReader(folder)) as image:
            return _preload(codec.decode(image.records()), image, channel)
    except Exception:
        _kill_all()
        return None


def complete(
    preloaded: Preloaded, job: Job, image: ImageReader, files: FileProvider, channel: DescriptorChannel
) -> dict[int, Remote] | None:
    """Brings the processes' memory up to date. If they do not suit the job, kills them and returns None."""
    if not _suits(preloaded, job, files):
        for remote in preloaded.remotes.values():
            remote.close()
        _kill_all()
        return None
    memory = address_space.AddressSpaceBuilder(preloaded.spare_address, image, files, channel)
    now = {_content_of(each): at for at, each in enumerate(job.files) if isinstance(each, SystemFile)}
    files_now = {at: now[key] for at, key in enumerate(map(_content_of, preloaded.libraries)) if key in now}
    for (kin, state), (_, earlier) in zip(job.processes, preloaded.processes, strict=True):
        if isinstance(state, Program) and isinstance(earlier, Program):
            earlier = earlier._replace(memory=address_space.restricted(earlier.memory, files_now))
            memory.fill(preloaded.remotes[kin.pid], state, earlier, is_a_fork=False)
    return preloaded.remotes


def _preload(job: Job, image: ImageReader, channel: DescriptorChannel) -> Preloaded:
    # This also fills a cache, so that the hand-over need not wait for any library to be hashed.
    libraries = {
        position: each
        for position, each in enumerate(job.files)
        if isinstance(each, SystemFile) and provider.is_the_same_here(each)
    }
    positions = {position: new for new, position in enumerate(libraries)}

    def path_of(file: int) -> str:
        source = job.files[file]
        if file in libraries:
            return libraries[file].path
        if isinstance(source, NamedFile | ShareFile):
            return source.path
        raise Unloadable("its program is not here yet")

    # Clocks cannot be set once there are processes, so they are set to what the job's own show by now.
    since_saved_ns = max(0, time.time_ns() - job.clocks.time_of_day_ns)
    namespaces.continue_clocks(
        job.clocks.monotonic_ns, job.clocks.since_boot_ns, since_saved_ns + _CLOCK_MARGIN_NS
    )
    processes = tuple(
        Process(kin, state._replace(memory=address_space.restricted(state.memory, positions)))
        if isinstance(state, Program)
        else Process(kin, state)
        for kin, state in job.processes
    )
    spare_address = address_space.spare_address(job.processes)
    files = FileProvider(list(libraries.values()), (), image, (), copies="")
    memory = address_space.AddressSpaceBuilder(spare_address, image, files, channel)
    tree = TreeBuilder(processes, channel.far_end, path_of, memory.fill)
    tree.build()
    return Preloaded(processes, list(libraries.values()), tree.remotes, spare_address)


def _suits(preloaded: Preloaded, job: Job, files: FileProvider) -> bool:
    is_alike = list(map(_outline, job.processes)) == list(map(_outline, preloaded.processes))
    runs_the_same_files = (
        os.path.samefile(f"/proc/{kin.pid}/exe", files.path(state.executable))
        for kin, state in job.processes
        if isinstance(state, Program)
    )
    return (
        is_alike
        and 0 <= time.monotonic_ns() - job.clocks.monotonic_ns <= _CLOCK_JUMP_NS_MAX
        and address_space.spare_address(job.processes) == preloaded.spare_address
        and all(runs_the_same_files)
    )


def _content_of(file: SystemFile) -> tuple[str, bytes]:
    return file.path, file.digest


def _outline(process: Process) -> tuple[object, ...]:
    """Returns all that making the tree depends on."""
    kin, state = process
    if not isinstance(state, Program):
        return process
    return (
        kin,
        [thread.tid for thread in state.threads],
        state.attributes.personality,
        state.attributes.limits,
    )


def _kill_all() -> None:
    assert os.getpid() == INIT
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # From an init, this reaches only the other processes of its namespace.
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, ptrace.ANY_KIND_OF_CHILD)
