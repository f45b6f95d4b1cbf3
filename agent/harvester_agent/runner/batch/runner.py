"""Runs item after item in one sandbox, until the home dismisses the worker or it is killed.

A command finds its folder as the job gave it, just as if it ran alone after the items before it, whose
downloads it finds. One that does anything unusual is handed back as UNSHARED, and then does run alone. An
executor's calls share their folder and their process.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial

from msgspec.structs import replace

from harvester.formatting.text import clip, some_of
from harvester.host.inbox import Inbox
from harvester.jobs.item_command import ItemCommands
from harvester.model import (
    BATCHED_RUN_S_MAX,
    KILLED,
    LONG_TEXT_MAX,
    TERMINATION_GRACE_S,
    AttemptEnd,
    Call,
    Calls,
    EndReason,
    FolderUpdate,
    ItemResult,
    ResultStream,
)
from harvester.model.task_setup import TaskSetup
from harvester.protocol.messages import Assignment
from harvester.protocol.transfer import Transfer
from harvester.protocol.transport import Endpoint
from harvester.sandbox import workers
from harvester_agent.core.actions import AttemptAction, Kill, Terminate
from harvester_agent.core.events import Measured
from harvester_agent.core.limits import out_of_memory, out_of_time
from harvester_agent.errors import AttemptAborted
from harvester_agent.processes.pipes import readable
from harvester_agent.processes.tree import ProcessTree, ResourceLimits, exit_code
from harvester_agent.runner import many_files
from harvester_agent.runner.attempt_store import AttemptStore
from harvester_agent.runner.batch.client import BatchClient, PendingResult
from harvester_agent.runner.batch.shared_arguments import SharedArgumentCache
from harvester_agent.runner.batch.workdir_diff import WorkdirDiffer
from harvester_agent.runner.batch.workdir_reset import WorkdirReset
from harvester_agent.runner.batch.worker_process import WorkerProcess
from harvester_agent.runner.cache.downloads import Downloads, leaves_whole_files
from harvester_agent.runner.host_config import HostConfig
from harvester_agent.runner.launch_spec import LaunchSpecBuilder
from harvester_agent.runner.output_spool import OutputLimit
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.task_files import TaskFiles
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint.store.blobs import StoreError, split

_START_S_MAX = 120.0
_GOING_ON_S = 0.02
"""A worker may go from call to call for this long without a new order."""
_SETTLED = (EndReason.EXIT, EndReason.TIME)
"""A call that ends in one of these ways is not made again, so its files count."""
_UNSHARED = AttemptEnd(EndReason.UNSHARED)


class BatchRunner:
    """Drives one batch worker. All of its methods run on the attempt's own thread."""

    def __init__(
        self,
        assignment: Assignment,
        endpoint: Endpoint,
        host_config: HostConfig,
        launch_spec: LaunchSpecBuilder,
        attempt_store: AttemptStore,
        workspace: Workspace,
        stager: Stager,
        downloads: Downloads,
        tree: ProcessTree,
        output_limit: OutputLimit,
        orders: Inbox[AttemptAction],
        check: Callable[[], None],
        check_disk: Callable[[], None],
        limits: Callable[[], ResourceLimits],
    ) -> None:
        self._spec = assignment.spec
        self._launch_spec = launch_spec
        self._stager = stager
        self._downloads = downloads
        self._tree = tree
        self._workspace = workspace
        self._orders = orders
        self._check = check
        self._assignment = assignment
        self._runs_calls = isinstance(assignment.spec.kind, Calls)
        self._check_disk = check_disk
        self._value_bytes_max = host_config.disk_bytes_max
        self._output_limit = output_limit
        self._worker = WorkerProcess(
            attempt_store.path,
            workspace,
            tree,
            output_limit,
            lambda pipes: (launch_spec.start_worker(pipes), limits()),
        )
        self._client = BatchClient(assignment.key, endpoint, stager, check, self._attach_changed_files)
        self._differ = WorkdirDiffer(workspace, stager.store, stager.inputs.entries)
        self._reset: WorkdirReset | None = None
        """Only commands have this, since calls share their folder."""
        self._item_commands = ItemCommands(self._spec, stager.inputs)
        self._task_files = TaskFiles(workspace, stager, self._spec.success_code)
        self._arguments = SharedArgumentCache(
            workspace.control / workers.PARTS_FOLDER, host_config.disk_bytes_max
        )
        self._may_run_ahead = not (self._spec.retries or self._spec.time_s)
        """A retry or a time limit needs the agent to know exactly when each call begins and ends."""
        self._following: deque[int] = deque()
        """The worker has been sent these calls too, and may go on to them."""
        self._update: FolderUpdate | None = None
        self._item: int | None = None
        self._measured: Measured | None = None
        """The last command has used this. Calls share a process, so they are not measured one by one."""
        self._kill: AttemptEnd | None = None
        self._cancellation: AttemptEnd | None = None
        self._termination: AttemptEnd | None = None
        """Once the present item has had SIGTERM, it ends with this whatever it exits with."""
        self._kill_after_s = math.inf
        """The present item is killed when it has run for this long."""

    def run(self) -> AttemptEnd:
        """Starts when told to proceed, and returns when no process of it is left."""
        with closing(self._client), closing(self._worker), ExitStack() as watching:
            with many_files.in_turn(len(self._differ.given)):
                if self._runs_calls:
                    self._differ.learn_given()
                else:
                    reset = WorkdirReset(self._workspace, self._differ, self._stager.read)
                    self._reset = watching.enter_context(closing(reset))
            readable([self._orders])
            try:
                self._work()
                self._client.return_results(None)
                return self._cancellation or AttemptEnd(EndReason.EXIT, 0)
            except AttemptAborted as stop:
                self._take_orders()
                ending = self._kill or stop.ending
            self._worker.stop()
            with suppress(OSError, StoreError):
                self._leave(ending)
            return ending

    def _take_orders(self) -> None:
        for order in self._orders.take_all() if self._orders.has_items else ():
            match order:
                case Kill(ending=ending):
                    self._kill = self._kill or ending
                case Terminate(ending=ending):
                    self._cancellation = ending

    def _leave(self, ending: AttemptEnd) -> None:
        """Returns what is cheap to send. The owner may be here, so the rest is left to be done again."""
        if self._runs_calls and self._differ.may_have_changed():
            self._client.drop_results()
        if self._item is not None:
            detail = clip(ending.detail, LONG_TEXT_MAX)
            self._client.add(PendingResult(ItemResult(self._item, ending.by, KILLED, detail)))
        self._client.return_small_results()

    def _work(self) -> None:
        self._start_worker()
        while not self._cancellation and (ending := self._run_next()):
            if self._worker.has_waited:
                self._check_disk()
            assert self._item is not None
            pending = self._pending_result(self._item, ending)
            self._item = None
            if self._reset:
                pending.files = self._stager.with_inherited(self._reset.take_and_undo())
            if not leaves_whole_files(ending):
                self._downloads.start_again()
            if self._differ.unreadable and not pending.result.detail:
                note = f"left out, as unreadable: {some_of(self._differ.unreadable)}"
                pending.result = replace(pending.result, detail=clip(note, LONG_TEXT_MAX))
            self._client.add(pending)
            self._take_orders()
            if self._reset and self._reset.has_failed:
                return

    def _run_next(self) -> AttemptEnd | None:
        """Returns how the next item has ended, or None if there is none."""
        if self._worker.goes_on and self._following:
            self._item = self._following.popleft()
            self._client.note_begun(self._item)
            return self._await_item()
        if not (next_item := self._client.next()):
            return None
        item, call = next_item
        order, setup = self._client.ask(partial(self._order_for, item, call))
        if not self._worker.is_running:
            self._start_worker()
        self._check()
        self._item = item
        return self._run_with_files(order, setup) if setup else self._run_item(order)

    def _order_for(self, item: int, call: Call | None, transfer: Transfer) -> tuple[object, TaskSetup | None]:
        if call:
            if call.update and call.update != self._update:
                self._differ.apply(transfer.read_manifest(call.update.manifest), transfer)
                self._update = call.update
            parts = self._arguments.provide(call.shared, transfer)
            following = self._client.following_calls(call) if self._may_run_ahead else []
            self._following = deque(item for item, _ in following)
            calls = [(call.pickles, parts), *((later.pickles, parts) for _, later in following)]
            return (time.monotonic() + _GOING_ON_S, calls), None
        item_command = self._item_commands.of(item, transfer)
        return tuple(self._launch_spec.order_for(item_command)), item_command.setup

    def _run_item(self, order: object) -> AttemptEnd:
        self._worker.give(order)
        return self._await_item()

    def _run_with_files(self, order: object, setup: TaskSetup) -> AttemptEnd:
        with closing(self._task_files) as files:
            if files.begin(setup):
                return _UNSHARED  # Alone, it fails and says why.
            for stream, spool in self._worker.spools.items():
                spool.copy_to = files.log_of(stream)
            try:
                return files.finish(setup, self._run_item(order))
            finally:
                for spool in self._worker.spools.values():
                    spool.copy_to = None

    def _start_worker(self) -> None:
        def is_worth_waiting() -> bool:
            self._check()
            return self._worker.ran_s < _START_S_MAX

        self._check()
        self._worker.launch()
        if self._worker.await_reply(is_worth_waiting, 0) is None:
            self._worker.stop()
            self._check()
            self._worker.spools["stderr"].finish()
            said = self._worker.spools["stderr"].take_if_short() or b""
            why = "".join(said.decode(errors="replace").strip().splitlines()[-1:])
            by = EndReason.ENVIRONMENT if self._runs_calls else EndReason.UNSHARED
            raise AttemptAborted(by, f"its worker did not start: {why}")
        if self._reset:
            self._reset.note_mount_points()

    def _await_item(self) -> AttemptEnd:
        def is_worth_waiting() -> bool:
            self._check()
            will_not_go_on = not self._following or self._worker.ran_s > 2 * _GOING_ON_S
            if self._client.is_overdue and will_not_go_on and not self._worker.value.length:
                self._client.return_results(self._item)
            self._terminate_if_due()
            must_leave = self._output_limit.breach or (self._asks_to_restart and not self._termination)
            return self._worker.ran_s < self._kill_after_s and not must_leave

        def is_within_any_grace() -> bool:
            self._check()
            return not self._termination or self._worker.ran_s < self._kill_after_s

        worker = self._worker
        self._termination = None
        self._kill_after_s = math.inf if self._runs_calls else BATCHED_RUN_S_MAX
        reply = worker.await_reply(is_worth_waiting, self._value_bytes_max)
        if reply and reply.is_last:
            worker.await_end(is_within_any_grace)
        self._measured = None if self._runs_calls else worker.measure_item(reply)
        ended = worker.stop() if reply is None or reply.is_last or self._termination else None
        if reply is None:
            self._check()
        for spool in () if worker.goes_on else worker.spools.values():
            spool.drain()
        if self._termination:
            return self._termination
        if ended and ended.stopped_at_bytes:
            raise AttemptAborted.with_ending(out_of_memory(self._assignment, ended.stopped_at_bytes))
        if breach := self._output_limit.breach:
            return breach if self._runs_calls else _UNSHARED
        if self._asks_to_restart:
            return _UNSHARED  # It will ask again when it runs alone, where its files can be kept for it.
        if reply and (self._runs_calls or exit_code(reply.status)[0] != KILLED):  # Was it for its memory?
            return AttemptEnd(EndReason.EXIT, *exit_code(reply.status))
        if not self._runs_calls:
            return _UNSHARED
        if ended is None:
            return AttemptEnd(
                EndReason.LIMIT, detail="its result is larger than this machine lets a guest keep"
            )
        code, how = exit_code(ended.status)
        return AttemptEnd(EndReason.EXIT, code or 1, f"its worker died: {how or f'it exited with {code}'}")

    @property
    def _asks_to_restart(self) -> bool:
        return self._spec.may_ask_to_restart and self._workspace.has_restart_file

    def _terminate_if_due(self) -> None:
        self._take_orders()
        is_late = self._worker.ran_s >= (self._spec.time_s or math.inf)
        if self._termination or not (self._cancellation or is_late):
            return
        self._termination = replace(self._cancellation or out_of_time(self._spec), exit_code=KILLED)
        self._kill_after_s = self._worker.ran_s + TERMINATION_GRACE_S
        self._tree.terminate()

    def _pending_result(self, item: int, ending: AttemptEnd) -> PendingResult:
        inline: dict[ResultStream, bytes] = {}
        enclosed = {}
        for spool in (*self._worker.spools.values(), self._worker.value):
            if (data := spool.take_if_short()) is None:
                with spool.take() as file:
                    enclosed[spool.name] = split(file, self._stager.store.put)
            elif data:
                inline[spool.name] = data
        self._output_limit.reset()
        code = KILLED if ending.exit_code is None else ending.exit_code
        detail = clip(ending.detail, LONG_TEXT_MAX)
        result = ItemResult(item, ending.by, code, detail, self._worker.ran_s, inline, tuple(enclosed))
        if measured := self._measured:
            result = replace(
                result, cpu_s=measured.cpu_s, peak_memory_bytes=measured.peak_memory_bytes or None
            )
        return PendingResult(result, attachments=dict(enclosed.items()))

    def _attach_changed_files(self, pending_results: list[PendingResult]) -> None:
        """Attaches the files that calls have written to one result.

        The executor fetches them before it reports any.
        """
        ended = (each for each in pending_results if each.result.by in _SETTLED and not each.was_sent)
        carrier = min(ended, key=lambda pending: pending.result.exit_code or 0, default=None)
        if carrier and self._runs_calls and self._differ.may_have_changed():
            may_be_dropped = bool(carrier.result.exit_code and self._spec.retries)
            self._tree.freeze("scanning files")
            try:
                carrier.files = self._differ.take(self._tree.list_pids(), for_good=not may_be_dropped)
            finally:
                self._tree.thaw("scanning files")
