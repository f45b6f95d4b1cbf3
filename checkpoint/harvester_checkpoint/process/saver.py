"""Answers the agent's requests for a checkpoint, and remembers what makes the next one small.

A job that is to run on stands still only briefly. Its libraries and most of its memory are sent while it
runs. It is then halted while its state is described and the pages that it has written meanwhile are copied.
"""

import contextlib
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator

assert sys.platform == "linux"

from harvester_checkpoint import control
from harvester_checkpoint.process import namespaces, preloading, restorer
from harvester_checkpoint.process.descriptors import events
from harvester_checkpoint.process.descriptors.passing import DescriptorChannel
from harvester_checkpoint.process.descriptors.table_saver import TableSaver
from harvester_checkpoint.process.errors import Postponed, Refused, Unloadable, blaming
from harvester_checkpoint.process.files import attributes, system_v
from harvester_checkpoint.process.files.catalogue import Catalogue, is_a_system_file
from harvester_checkpoint.process.files.folders import OwnFolders
from harvester_checkpoint.process.files.system_files import SystemFileStore
from harvester_checkpoint.process.image import codec
from harvester_checkpoint.process.image.parts import ImageWriter
from harvester_checkpoint.process.image.records import VERSION, Clocks, Job, Process, Program, Zombie
from harvester_checkpoint.process.kernel import procfs, xstate
from harvester_checkpoint.process.memory.huge_pages import Rejoiner
from harvester_checkpoint.process.memory.job_memory import JobMemory
from harvester_checkpoint.process.memory.page_saver import Tracking
from harvester_checkpoint.process.plan import MAIN_PID, Plan
from harvester_checkpoint.process.shims.registry import ShimRegistry
from harvester_checkpoint.process.tasks import halt, programs, tree
from harvester_checkpoint.process.tasks.halt import Halt
from harvester_checkpoint.process.tasks.interrupted_calls import CallMender
from harvester_checkpoint.runtime.agent_channel import AgentChannel

_PAUSES_BETWEEN_TRIES_S = tuple(0.001 * 1.25**count for count in range(30))
"""These add up to about three seconds."""
_HELD_BACK_BYTES = 16 << 20
_KNOWN_FILES_MAX = 2000
"""Besides the files that are open or mapped, this many of the job's own keep their identities."""


class _JobHasEnded(Exception):
    pass


class Saver:
    def __init__(
        self, plan: Plan, pipes: tuple[int, int], folder: str, note_end: Callable[[int, int], None]
    ) -> None:
        self._plan = plan
        self._channel = AgentChannel(*pipes, folder)
        self._agent_streams = (0, 1, 2, *pipes)
        self._note_end = note_end
        self._mender = CallMender()
        self._registry = ShimRegistry()
        self._system_files = SystemFileStore(plan.environment)
        self._memory = JobMemory()
        self._earlier_parts = 0
        self._was_refused = False

    def resume(self) -> None:
        _allow_most_descriptors()
        channel = DescriptorChannel()
        preloaded = preloading.preload(self._channel.image, channel) if self._plan.is_early else None
        self._channel.say(control.HELLO)
        try:
            programs_by_pid = restorer.restore(
                self._plan, self._channel.image, self._agent_streams, self._registry, channel, preloaded
            )
        except Exception as error:
            self._channel.say(control.UNLOADABLE, _explain(error))
            os._exit(1)
        self._channel.say(control.RESUMED)  # The agent drops whatever is printed before this.
        restorer.let_run(programs_by_pid, self._mender)

    def let_go(self, tid: int, wait_status: int) -> None:
        halt.let_go(tid, wait_status, self._mender)

    def serve(self, request: int) -> None:
        _allow_most_descriptors()
        if not (request & control.HAS_EARLIER_IMAGE and self._earlier_parts):
            self._earlier_parts = 0
            self._system_files.forget_parts()
            self._memory.forget()
        earlier_parts = self._earlier_parts
        self._earlier_parts = 0  # Unless this save succeeds, the agent keeps nothing of it.
        try:
            with contextlib.closing(ImageWriter(self._channel.image_pipe, earlier_parts)) as writer:
                self._save_with_patience(request, writer)
        except _JobHasEnded:
            self._channel.say(control.POSTPONED)
        except Exception as error:
            self._channel.say(control.REFUSED, _explain(error))
        finally:
            self._was_refused = not self._earlier_parts
            self._memory.free_buffer()

    def _save_with_patience(self, request: int, writer: ImageWriter) -> None:
        began = time.monotonic()
        if request & control.RUNS_ON and not request & control.IS_A_ROUND:
            self._memory.fold()  # During a move, that would only add to what must be sent.
        if request & control.RUNS_ON and not self._was_refused:
            with contextlib.suppress(Refused):  # The save itself will meet any cause that lasts.
                self._send_in_advance(writer)
        for pause_s in _PAUSES_BETWEEN_TRIES_S:
            try:
                return self._save(request, writer, began)
            except Postponed:
                self._channel.say(control.POSTPONED)
                time.sleep(pause_s)
        return self._save(request, writer, began)

    def _send_in_advance(self, writer: ImageWriter) -> None:
        pids = procfs.descendants(halt.INIT)  # The commands of `harvester exec` are not among them.
        mapped: set[str] = set()
        for pid in pids:
            with contextlib.suppress(OSError):
                mapped.update(region.path for region in procfs.regions(pid) if region.inode)
        for path in sorted(mapped):
            if is_a_system_file(path, self._plan):
                self._system_files.store(path, writer)
        if self._memory.is_worth_sending_in_advance(pids):
            with self._halted() as halted:
                for process in halted.processes:
                    if process.threads:
                        with blaming(process.pid), programs.inspect(process) as (remote, _, regions):
                            self._memory.of(process.pid).survey(
                                remote, programs.own_regions(regions), Tracking.BRIEF
                            )
            self._memory.store_in_advance(
                writer, [process.pid for process in halted.processes if process.threads]
            )

    def _save(self, request: int, writer: ImageWriter, began: float) -> None:
        runs_on = bool(request & control.RUNS_ON)
        tracking = Tracking.BRIEF if request & control.IS_A_ROUND else Tracking.LASTING
        self._channel.say(control.SAVING)
        rejoiners: list[Rejoiner] = []
        with self._halted() as halted, events.unnoticed_by_inotify(halted.processes):
            writer.hold_back(_HELD_BACK_BYTES if runs_on else 0)
            try:
                job = self._describe(halted, writer, tracking if runs_on else Tracking.NONE)
                self._memory.copy(job.processes, writer, runs_on=runs_on)
            finally:
                halted.check_intact()
            if not runs_on:
                self._finish(job, writer)
                self._channel.say(control.SAVED, "", time.monotonic() - began)
                return
            self._channel.say(control.FORKED, "", time.monotonic() - began)
            for process in halted.processes:
                if process.threads and (split := self._memory.of(process.pid).split_huge_pages):
                    with contextlib.suppress(OSError):
                        rejoiners.append(Rejoiner(process.threads[0], split))
        for rejoiner in rejoiners:
            rejoiner.run()
        self._finish(job, writer)

    def _finish(self, job: Job, writer: ImageWriter) -> None:
        writer.hold_back(0)
        job = job._replace(processes=self._memory.add_pages(job.processes, writer))
        self._system_files.keep_only_included(writer)
        self._earlier_parts = writer.finish(codec.encode(job))

    @contextlib.contextmanager
    def _halted(self) -> Iterator[Halt]:
        halted = Halt(self._note_end, self._mender)
        try:
            halted.begin()
            if not any(process.pid == MAIN_PID and process.threads for process in halted.processes):
                raise _JobHasEnded
            yield halted
        finally:
            halted.release()

    def _describe(self, halted: Halt, writer: ImageWriter, tracking: Tracking) -> Job:
        """Returns the job without its pages. Nothing is written until all has been found acceptable."""
        system_v.check_no_other_objects()
        folders = OwnFolders(self._plan.own_folders)
        catalogue = Catalogue(self._plan, folders, self._channel.flag)
        table = TableSaver(self._agent_streams, catalogue, folders, has_network=self._plan.has_network)
        with contextlib.closing(table):
            processes = tuple(self._describe_processes(halted, catalogue, table, tracking))
            descriptions = table.describe_all()
            numbers = sorted({state.shims.generation for _, state in processes if isinstance(state, Program)})
            generations, known_files = self._registry.describe_generations(
                numbers, _paths_to_know(folders, catalogue), catalogue.deleted_files()
            )
            files = catalogue.save(writer, self._system_files)
        return Job(
            version=VERSION,
            processes=processes,
            last_pid=int(procfs.read(namespaces.LAST_PID)),
            clocks=Clocks(time.monotonic_ns(), time.clock_gettime_ns(time.CLOCK_BOOTTIME), time.time_ns()),
            files=files,
            special_files=tuple(folders.special_files),
            descriptions=descriptions,
            pipes=tuple(table.pipes),
            moves=self._registry.moves,
            generations=generations,
            known_files=known_files,
            vdsos=self._registry.vdsos,
            xsave_bytes=xstate.area_bytes(),
            file_attributes=tuple(attributes.save(folders.paths)),
        )

    def _describe_processes(
        self, halted: Halt, catalogue: Catalogue, table: TableSaver, tracking: Tracking
    ) -> Iterator[Process]:
        stopped = halted.stopped_by_signal
        if stopped and self._channel.say(control.IS_FROZEN):
            stopped = set()
        sessions = {halt.INIT: 0}
        for process in halted.processes:
            with blaming(process.pid):
                stat = procfs.Stat(process.pid)
                sessions[process.pid] = stat.session
                kin = tree.save_kin(process, stat, sessions[process.parent])
                if not process.threads:
                    yield Process(kin, Zombie(stat.wait_status))
                    continue
                with programs.inspect(process) as inspection:
                    program = programs.describe(inspection, catalogue, table, self._registry)
                    regions = programs.own_regions(inspection.regions)
                    self._memory.of(process.pid).survey(inspection.remote, regions, tracking)
            yield Process(kin, program._replace(is_stopped=process.threads[0] in stopped))


def _allow_most_descriptors() -> None:
    """The engine holds a copy of every descriptor of every process."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _paths_to_know(folders: OwnFolders, catalogue: Catalogue) -> list[str]:
    """The job's own files come first, since the first file on a device decides what that device is called."""
    above = (
        folder for path in {os.path.dirname(path) for path in catalogue.paths} for folder in _way_to(path)
    )
    return list(dict.fromkeys((*folders.paths[:_KNOWN_FILES_MAX], *catalogue.paths, *above)))


def _way_to(folder: str) -> Iterator[str]:
    while folder != "/":
        yield folder
        folder = os.path.dirname(folder)
    yield folder


def _explain(error: Exception) -> str:
    """Says why a save or a resume has failed, and for an unforeseen error also where."""
    if isinstance(error, Refused | Unloadable):
        return str(error)
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    where = (
        f" in {os.path.basename(place.tb_frame.f_code.co_filename)} line {place.tb_lineno}" if place else ""
    )
    return f"the engine met {error!r}{where}"
