"""Carries out the core's actions for one attempt. Slow work goes to the attempt's own threads."""

import contextlib
import logging
import socket
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.host.inbox import Inbox
from harvester.model import AttemptEnd, EndReason, MachineInfo
from harvester.protocol.messages import Assignment
from harvester.protocol.transport import Endpoint
from harvester_agent.checkpointing import methods
from harvester_agent.core import actions, events
from harvester_agent.core.actions import AttemptAction
from harvester_agent.core.events import Event, ResourceUsage
from harvester_agent.core.limits import DISK_WAS_FULL
from harvester_agent.environments import providers
from harvester_agent.environments.base import ProvidedEnvironment, SetupContext
from harvester_agent.environments.setup_commands import SetupRunner
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import SYSTEM_PATH, inherited_variables
from harvester_agent.metrics.disk_space import FolderMeter
from harvester_agent.metrics.full_disk import FullDiskWatch
from harvester_agent.processes import cpu_affinity, new_tree, priority
from harvester_agent.processes.tree import ProcessTree, ResourceLimits, TreeFault
from harvester_agent.runner import locales, login_environment, programs
from harvester_agent.runner.attempt_store import AttemptStore
from harvester_agent.runner.cache.data_cache import DataCache
from harvester_agent.runner.cache.downloads import Downloads, leaves_whole_files
from harvester_agent.runner.cache.user_cache import UserCache
from harvester_agent.runner.host_config import HostConfig
from harvester_agent.runner.launch_spec import LaunchSpecBuilder, public_mounts
from harvester_agent.runner.output_spool import OutputLimit
from harvester_agent.runner.prefetch import Prefetcher
from harvester_agent.runner.process_runner import ProcessRunner
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.transfer_gate import TransferGate
from harvester_agent.runner.uploader import Uploader
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store.blobs import StoreError

if TYPE_CHECKING:
    from harvester_agent.processes.guest_ports import GuestPorts

_FROZEN_LOOK_S = 0.05
_UNWANTED = AttemptEnd(EndReason.WITHDRAWN)

_log = logging.getLogger(__name__)


class AgentContext(NamedTuple):
    """What an attempt's runner needs of its agent."""

    machine: MachineInfo
    host_config: HostConfig
    homes: dict[str, Endpoint]
    post: Callable[[Event], None]
    cache: DataCache


class AttemptRunner:
    """Takes one attempt from fetching to its end, on a thread of its own, and then posts exactly one `Ended`.

    Freezing and killing happen at once on the caller's thread, so they never wait for that thread's work.
    """

    def __init__(self, assignment: Assignment, context: AgentContext, gpus: tuple[int, ...] = ()) -> None:
        self.gpus = gpus
        self.is_batch_worker = assignment.is_batch_worker
        self._spec = assignment.spec
        self._context = context
        self._host_config = context.host_config
        self._key = assignment.key
        self._memory_limit_bytes = assignment.memory_limit_bytes
        self._endpoint = context.homes[self._key.home]
        self._attempt_store = AttemptStore(
            context.host_config.attempts_folder, self._key, lambda: self._tree.is_owner_there
        )
        self._workspace = Workspace(self._key, aside=assignment.prepared)
        self._tree = new_tree()
        self._pinning = cpu_affinity.Pinning(cpu_affinity.of_this_machine())
        self._disk = FolderMeter(self._workspace.path, context.host_config.disk_bytes_max)
        self._full_disk = FullDiskWatch(self._workspace.path.parent, self._stands_still)
        self._is_disk_short = False
        self._has_ended = False
        self._orders: Inbox[AttemptAction] = Inbox()
        self._killed = threading.Event()
        self._gate = TransferGate(self._key, context.post)
        self._uploader = Uploader(self._attempt_store, self._endpoint, context.post, self._gate)
        self._prefetcher = Prefetcher(
            assignment, self._endpoint, context.post, self._check_wanted, self._gate
        )
        self._cache = UserCache(context.cache, assignment, self._endpoint.server_key, self._check_wanted)
        self._downloads = Downloads(
            self._cache, self._workspace, assignment, context.host_config.disk_bytes_max
        )
        self._predecessors: Collection[threading.Thread] = ()
        self._stager: Stager | None = None
        self._has_its_files: Callable[[], bool] = lambda: False
        self.folder_as_seen = ""
        """Once its files are unpacked, the job sees its folder at this path."""
        self._process_runner: ProcessRunner | None = None
        self._ports: GuestPorts | None = None
        self._locales = locales.Locales()
        self._umask = login_environment.umask(assignment)
        self._thread = threading.Thread(target=self._run, name=f"guest-{self._key}", daemon=True)

    @property
    def tree(self) -> ProcessTree:
        return self._tree

    @property
    def workspace(self) -> Workspace:
        return self._workspace

    @property
    def has_its_files(self) -> bool:
        """Says whether the workspace holds the job's present files. A script resumes among its inputs."""
        return self._has_its_files()

    @property
    def is_killed(self) -> bool:
        return self._killed.is_set()

    def is_over(self) -> bool:
        return self.is_killed or not self._thread.is_alive()

    def fetch(self, after: Collection[threading.Thread] = ()) -> None:
        """Starts the attempt's thread, which first waits for these."""
        self._predecessors = after
        self._full_disk.start_thread()
        self._thread.start()

    def await_deletion(self, timeout_s: float) -> None:
        """Waits until the workspace is gone, if the attempt has ended."""
        if self._has_ended:
            self._thread.join(timeout_s)

    def carry_out(self, action: AttemptAction) -> None:
        match action:
            case actions.Freeze():
                self._tree.freeze("owner")
            case actions.Thaw(only_to_save=True):
                self._tree.thaw_to_save("owner")
            case actions.Thaw(for_a_turn=for_a_turn):
                self._tree.thaw("owner", for_a_turn=for_a_turn)
            case actions.UpdateAssignment(assignment=assignment):
                self._prefetcher.follow(assignment)
            case actions.SetUploadRate(bytes_per_s=bytes_per_s):
                self._uploader.bytes_per_s = bytes_per_s
            case actions.PauseTransfer(is_paused=is_paused):
                self._gate.set_paused(is_paused)
                self._uploader.wake()
            case actions.Upload():
                self._uploader.upload(action)
            case actions.Persist(recovery_record=recovery_record):
                with contextlib.suppress(OSError):  # Without the record, a crash costs only a rerun.
                    self._attempt_store.persist(recovery_record)
            case actions.Kill():
                self._orders.put(action)
                self._killed.set()
                self._prefetcher.wake()
                self._tree.kill()
            case _:
                self._orders.put(action)

    def sample(
        self, machine: MachineInfo, lent_cores: Collection[int], *, disk_is_short: bool
    ) -> tuple[float, ResourceUsage]:
        """Returns the guest's cpu seconds and usage.

        Memory is counted precisely only past the guest's share.
        """
        self._is_disk_short = disk_is_short
        spec = self._spec
        share_bytes = spec.memory_bytes or machine.memory_bytes * spec.cpus // machine.cpus
        cpu_s, usage = self._tree.sample(share_bytes, self._pinning.cores or lent_cores)
        if self._pinning.review(cpu_s, lambda: self._tree.ready_threads() > 0):
            self._tree.move_to(self._pinning.cores)
        disk_bytes = self._disk.read(self._tree.pids(), exactly=disk_is_short)
        asks_to_restart = (
            spec.may_ask_to_restart and bool(self._running_mark()) and self._workspace.has_restart_file
        )
        return cpu_s, replace(
            usage,
            disk_bytes=disk_bytes,
            disk_was_full=self._full_disk.was_full,
            asks_to_restart=asks_to_restart,
        )

    def connect(self, port: int) -> socket.socket:
        """Returns a connection to a port in the job, or raises with the reason. Any thread may call it."""
        from harvester_agent.processes.guest_ports import GuestPorts  # An idle agent has no need of it.

        if self._running_mark() is None:
            raise RequestError("the job is not at work just now", ErrorCode.TOO_EARLY)
        self._ports = self._ports or GuestPorts(self._tree)
        return self._ports.connect(port)

    def discard(self, *, but_its_chunks: bool) -> Callable[[], None]:
        """Kills the attempt, and returns a function that does the slow part of clearing it away."""

        def clear_up() -> None:
            priority.lower_this_thread()
            if self._thread.is_alive():
                self._thread.join()
            self._uploader.dismiss()
            self._orders.close()
            if self._ports:
                self._ports.close()
            if but_its_chunks:
                with contextlib.suppress(OSError):
                    self._cache.keep_checkpoint(self._attempt_store.open_store())
            self._attempt_store.remove()
            self._cache.close()

        self.carry_out(actions.Kill(self._key, _UNWANTED))
        return clear_up

    def _run(self) -> None:
        priority.lower_this_thread()
        for thread in self._predecessors:
            thread.join()
        try:
            with self._tree.expecting_launch():
                ending = self._prepare_and_run()
        except AttemptAborted as stop:
            ending = stop.ending
        except (OSError, StoreError, HarvesterError, TreeFault) as error:
            ending = AttemptEnd(EndReason.FAULT, detail=str(error))
        except Exception as error:  # The core must hear of the end, or the slot would never be free again.
            _log.exception("job %s met a fault in the agent", self._key)
            ending = AttemptEnd(EndReason.FAULT, detail=f"a fault in the agent: {error!r}")
        self._has_its_files = lambda: False
        self._pinning.free()
        self._full_disk.stop()
        if ending.by.has_result and self._locales.note:
            ending = replace(ending, detail="; ".join(filter(None, (ending.detail, self._locales.note))))
        if self._stager:
            self._stager.give_files_back()
        if leaves_whole_files(ending):
            # The result must not wait for an owner to leave.
            self._downloads.keep(lambda: self._tree.is_frozen or self._killed.is_set())
        self._report_and_clear_up(ending)

    def _report_and_clear_up(self, ending: AttemptEnd) -> None:
        """Reports the end, and deletes the workspace. The report comes first unless the disk is short."""
        self._has_ended = True
        with contextlib.suppress(OSError):
            self._workspace.set_aside()  # Deleting it may take long, and the next attempt may need its path.
        ended = events.Ended(self._key, ending, self._tree.usage.total)
        if self._is_disk_short or self._full_disk.was_full:
            # If the disk were still short once this guest has gone, the core would send another one away.
            self._remove_workspace()
            self._context.post(ended)
            return
        # Only a sandbox with a file system of its own makes sure that nothing else can reach the files.
        may_pass_on = ending.by is EndReason.EXIT and self._host_config.isolation.has_own_paths
        with self._stager.offer_folder() if self._stager and may_pass_on else contextlib.nullcontext():
            self._context.post(ended)
        self._remove_workspace()

    def _remove_workspace(self) -> None:
        try:
            self._workspace.remove()
        except OSError as error:
            _log.warning("could not remove %s: %s", self._workspace.path, error)

    def _prepare_and_run(self) -> AttemptEnd:
        host_config = self._host_config
        workspace = self._workspace
        stager = Stager(self._attempt_store.open_store(), workspace, host_config.disk_bytes_max, self._cache)
        self._stager = stager
        stager.repair = partial(self._prefetcher.fetch_damaged, stager)
        stager.send_early = self._uploader.send_early
        self._prefetcher.fetch_files(stager)
        self._cache.announce_inputs()
        workspace.create()
        if self._spec.login:
            self._locales = locales.provide(
                self._spec.login.locales, host_config.runtime, self._setup_runner()
            )
        setup = SetupContext(
            host_config.environments,
            host_config.isolation,
            self._setup_runner(),
            workspace.path,
            partial(self._prefetcher.fetch_attachment, stager),
            stager.inputs.attachments,
        )
        with providers.provide(self._spec.environment, setup) as environment:
            programs.check_machine(self._spec, environment)
            stager.local_mounts = public_mounts(environment)
            assignment, early = self._prefetcher.await_hand_over(
                stager, partial(self._start_early, stager, environment)
            )
            if not early:
                self._take_place(by_force=True)
            if assignment.is_batch_worker:
                return self._run_batches(stager, environment, assignment)
            with contextlib.closing(
                early or self._make_process_runner(stager, environment, assignment)
            ) as runner:
                self._has_its_files = lambda: not runner.is_resuming
                return self._run_processes(runner)

    def _run_processes(self, runner: ProcessRunner) -> AttemptEnd:
        self._process_runner = runner
        self._context.post(events.Fetched(self._key))
        if self._spec.probe is None:
            return runner.run()
        from harvester_agent.runner.prober import Prober

        prober = Prober(self._key, self._spec.probe, self.connect, self._running_mark, self._context.post)
        with contextlib.closing(prober):
            return runner.run()

    def _running_mark(self) -> object | None:
        return self._process_runner.running_mark() if self._process_runner else None

    def _start_early(
        self, stager: Stager, environment: ProvidedEnvironment, assignment: Assignment
    ) -> ProcessRunner | None:
        """Starts the destination's process before the hand-over, but only if it can have no side effects."""
        base = assignment.checkpoint
        host_config = self._host_config
        reaches_out = self._spec.network or any(share.writable for share in host_config.shares)
        is_contained = host_config.isolation.has_own_paths and not reaches_out
        is_harmless = base is not None and methods.of_snapshot(base).may_start_early(
            is_contained=is_contained
        )
        if is_harmless and self._take_place(by_force=False):
            return self._make_process_runner(stager, environment, assignment)
        return None

    def _take_place(self, *, by_force: bool) -> bool:
        """Moves the workspace to its usual path if that is needed.

        Returns whether the guest will see it there.
        """
        if self._host_config.isolation.has_own_paths:
            return True
        is_there = self._workspace.take_usual_place(by_force=by_force)
        self._disk = FolderMeter(self._workspace.path, self._host_config.disk_bytes_max)
        return is_there

    def _unpack(
        self, stager: Stager, environment: ProvidedEnvironment, assignment: Assignment
    ) -> LaunchSpecBuilder:
        host_config = self._host_config
        workspace = self._workspace
        machine = self._context.machine
        gpus = [host_config.gpus.all[index] for index in self.gpus]
        launch_spec = LaunchSpecBuilder(
            assignment, host_config, workspace, machine.name, environment, gpus, self._locales
        )
        known = environment.python_version if launch_spec.python == environment.interpreter else None
        version = known or _ask_version(launch_spec, self._setup_runner())
        stager.unpack(str(launch_spec.folder), version, launch_spec.python_prefixes)
        launch_spec.programs.link()
        self.folder_as_seen = launch_spec.folder.as_posix()
        if assignment.checkpoint is None:  # A job that resumes must find exactly the files that it had.
            self._downloads.provide()
        return launch_spec

    def _prepare_launch(self) -> ResourceLimits:
        """This is called just before each start of the job's own processes."""
        self._full_disk.begin()
        self._tree.usage.begin_launch()
        limits = self._host_config.limits(self._memory_limit_bytes or self._context.machine.memory_bytes)
        return limits._replace(
            cores=self._pinning.take(self._spec.cpus),
            umask=self._umask,
            stack_bytes=self._spec.login.stack_bytes if self._spec.login else 0,
            saving_bytes=self._context.machine.memory_bytes,
        )

    def _run_batches(
        self, stager: Stager, environment: ProvidedEnvironment, assignment: Assignment
    ) -> AttemptEnd:
        from harvester_agent.runner.batch.runner import BatchRunner  # An idle agent has no need of it.

        worker = BatchRunner(
            assignment,
            self._endpoint,
            self._host_config,
            self._unpack(stager, environment, assignment),
            self._attempt_store,
            self._workspace,
            stager,
            self._downloads,
            self._tree,
            self._output_limit(assignment),
            self._orders,
            self._check_wanted,
            self._check_disk,
            self._prepare_launch,
        )
        self._has_its_files = lambda: True
        self._context.post(events.Fetched(self._key))
        return worker.run()

    def _make_process_runner(
        self, stager: Stager, environment: ProvidedEnvironment, assignment: Assignment
    ) -> ProcessRunner:
        launch_spec = self._unpack(stager, environment, assignment)
        item_command = stager.item_command
        assert item_command is not None
        return ProcessRunner(
            assignment,
            self._attempt_store,
            self._workspace,
            stager,
            self._tree,
            self._output_limit(assignment),
            self._orders,
            self._context.post,
            self._uploader.wake,
            self._check_disk,
            lambda control_pipes: (launch_spec.start(item_command, control_pipes), self._prepare_launch()),
            has_engine=launch_spec.has_engine,
            exec_setting=launch_spec.exec_setting(item_command),
        )

    def _output_limit(self, assignment: Assignment) -> OutputLimit:
        return OutputLimit(assignment, self._attempt_store.path, self._host_config.disk_bytes_max)

    def _setup_runner(self) -> SetupRunner:
        limits = partial(self._host_config.limits, self._context.machine.memory_bytes)
        return SetupRunner(self._tree, self._workspace.takeover_pipe, limits, self._check_wanted)

    def _stands_still(self) -> bool:
        """Says whether the job is frozen or being saved.

        If the disk fills meanwhile, no write of the job has failed.
        """
        return self._tree.is_frozen or (self._tree.memory.is_saving and self._spec.saving.has_runtime)

    def _check_disk(self) -> None:
        """Raises unless the job's files can be trusted. Many programs take no notice of a failed write."""
        if self._full_disk.has_been_full():
            raise AttemptAborted.with_ending(DISK_WAS_FULL)

    def _check_wanted(self, *_: object) -> None:
        """Waits while the guest is frozen, and raises if the attempt is no longer wanted."""
        while self._tree.is_frozen and not self._killed.wait(_FROZEN_LOOK_S):
            pass
        if self._killed.is_set():
            raise AttemptAborted(EndReason.WITHDRAWN, "")


def _ask_version(launch_spec: LaunchSpecBuilder, setup_runner: SetupRunner) -> str:
    question = [launch_spec.python, "-I", "-S", "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    answer = setup_runner.run(launch_spec.confine(question, inherited_variables(1) | {"PATH": SYSTEM_PATH}))
    return "none" if answer.code else answer.output.strip()[:16] or "none"
