"""Runs a job's processes, from their launch until the last has gone, and answers the runtime inside them."""

import contextlib
import math
import time
from collections.abc import Callable

from msgspec import json
from msgspec.structs import replace

from harvester.formatting.text import clip, some_of
from harvester.host.inbox import Inbox
from harvester.model import (
    KILLED,
    LONG_TEXT_MAX,
    STREAMS,
    AttemptEnd,
    CheckpointMode,
    EndReason,
    Restart,
    Seconds,
    Snapshot,
    Stream,
)
from harvester.model.task_setup import TaskSetup
from harvester.protocol.messages import Assignment
from harvester_agent.checkpointing import methods
from harvester_agent.checkpointing.image_pipe import IS_A_PIPE, ImagePipe
from harvester_agent.checkpointing.methods.base import JobExit
from harvester_agent.core import events
from harvester_agent.core.actions import (
    AskToSave,
    AttemptAction,
    Kill,
    Proceed,
    SendSignal,
    StopSaving,
    Terminate,
)
from harvester_agent.core.events import Event
from harvester_agent.core.limits import out_of_memory
from harvester_agent.errors import AttemptAborted
from harvester_agent.isolation.sandbox import LaunchCommand
from harvester_agent.processes.pipes import Pipe, as_inherited, readable
from harvester_agent.processes.tree import (
    ExecSetting,
    ProcessIO,
    ProcessTree,
    ResourceLimits,
    TreeFault,
    exit_code,
)
from harvester_agent.runner import ranks
from harvester_agent.runner.attempt_store import AttemptStore
from harvester_agent.runner.checkpointer import Checkpointer, CheckpointMark
from harvester_agent.runner.output_spool import OUTPUT_PAUSE_S, OutputLimit, Spool
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.task_files import TaskFiles
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint import control
from harvester_checkpoint.store import images

_SALVAGE_BYTES = 16 << 20
"""A job that has broken a limit gets back only this much of its files.

The limit may have been the one on disk.
"""
_LEAVING = "the job is being saved in order to leave its machine"
_RESTARTING = "the job exits in order to save itself, as `--checkpoint files` asks"


class ProcessRunner:
    """Drives one job's processes. All of its methods run on the attempt's own thread."""

    def __init__(
        self,
        assignment: Assignment,
        attempt_store: AttemptStore,
        workspace: Workspace,
        stager: Stager,
        tree: ProcessTree,
        output_limit: OutputLimit,
        orders: Inbox[AttemptAction],
        post: Callable[[Event], None],
        on_output: Callable[[], None],
        check_disk: Callable[[], None],
        prepare: Callable[[str], tuple[LaunchCommand, ResourceLimits]],
        *,
        has_engine: bool,
        exec_setting: ExecSetting | None = None,
    ) -> None:
        self._key = assignment.key
        self._spec = assignment.spec
        self._workspace = workspace
        self._stager = stager
        self._tree = tree
        self._orders = orders
        self._post = post
        self._on_output = on_output
        self._prepare = prepare
        self._exec_setting = exec_setting
        self._assignment = assignment
        self._resuming = assignment.checkpoint is not None and assignment.checkpoint.has_memory
        self._saved_bytes = assignment.checkpoint.memory_bytes if assignment.checkpoint else 0
        self._check_disk = check_disk
        self._raised = ""
        self._checkpointer = Checkpointer(assignment, workspace, stager, tree, post, has_engine=has_engine)
        self._output_limit = output_limit
        is_a_service = self._spec.copies > 0
        self._spools = {
            stream: Spool(
                attempt_store.path, stream, output_limit, withholding=self._resuming, rotates=is_a_service
            )
            for stream in STREAMS
        }
        self._setup = stager.item_command.setup if stager.item_command else None
        self._task_files = TaskFiles(workspace, stager, self._spec.success_code)
        self._end_before_start = self._begin_task(self._setup) if self._setup else None
        self._answers = Pipe(to_guest=True)
        self._messages = Pipe()
        self._is_running = False
        self._may_resume = False
        self._awaits_files = False
        self._signalled_at: float | None = None
        self._kill: AttemptEnd | None = None
        self._termination: AttemptEnd | None = None
        """Once the job has had SIGTERM, it ends with this whatever it exits with."""
        self.on_safe_points_counted: Callable[[str], bool] = lambda _: False
        """`harvester verify` sets this, and returns True from it to have the job saved at that safe point."""
        self.on_started: Callable[[], None] = lambda: None
        """`harvester verify` sets this, to hear when a job that has no safe points is at work."""
        self._awaits_proceed = False
        """The job has been saved, and stands still until it is answered."""
        self._saves = 0
        self._is_being_saved = False

    def running_mark(self) -> tuple[int, int] | None:
        """Returns a value that stays the same until the job next stands still, or None while it does.

        Unlike the other methods, this may be called on any thread.
        """
        is_at_work = self._is_running and not (self._resuming or self._is_being_saved)
        mark = self._tree.freezing_mark()
        return (mark, self._saves) if is_at_work and mark is not None else None

    @property
    def is_warm(self) -> bool:
        return self._awaits_files and self._is_running and not readable([self._tree], 0)

    @property
    def is_resuming(self) -> bool:
        return self._resuming

    def warm_up(self) -> bool:
        """Lets a resuming process get as far as asking for its files.

        Any failure is met again at the real start.
        """
        with contextlib.suppress(AttemptAborted, TreeFault):
            self._launch()
            while not self._awaits_files and self._step() is None:
                pass
        return self.is_warm

    def run(self) -> AttemptEnd:
        """Starts the job when told to proceed, and returns when no process of it is left."""
        ending = self._end_before_start
        while ending is None:
            ending = self._step()
        return self._with_result(ending) if ending.by.has_result else ending

    def close(self) -> None:
        self._tree.kill()
        self._checkpointer.close()
        self._task_files.close()
        for pipe in (self._answers, self._messages, *(each.pipe for each in self._spools.values())):
            pipe.close()
        self._tree.reap()

    def _begin_task(self, setup: TaskSetup) -> AttemptEnd | None:
        base = self._assignment.checkpoint
        if not ranks.is_first(self._assignment):  # Each rank would bring back its own version of a log.
            setup = replace(setup, stdout="", stderr="")
        needs_inputs = base is None or methods.of_snapshot(base).starts_among_inputs
        ending = self._task_files.begin(setup, is_new=base is None, needs_inputs=needs_inputs)
        for stream, spool in self._spools.items():
            spool.copy_to = self._task_files.log_of(stream)
        return ending

    def _launch(self) -> None:
        stdout, stderr = (spool.pipe.guests_end for spool in self._spools.values())
        if self._setup and self._setup.joins_streams:
            stderr = stdout
        control_ends = [self._answers.guests_end, self._messages.guests_end]
        inherited = control_ends if self._spec.saving.has_runtime else []
        start, limits = self._prepare(":".join(str(as_inherited(end)) for end in control_ends))
        process_io = ProcessIO(
            self._workspace.takeover_pipe, self._workspace.stdin, stdout, stderr, inherited
        )
        self._tree.launch(start, process_io, limits)
        self._is_running = True
        self._signalled_at = None
        self._allow_execs()
        if self._resuming:
            self._tree.begin_loading(self._saved_bytes)
        elif self._checkpointer.method.is_run_by_init:
            self._announce_ready()
        elif not self._checkpointer.method.saves_memory:
            self.on_started()

    def _allow_execs(self) -> None:
        """A job that is resuming is not entered, since its processes must get the ids that they had."""
        self._tree.hold_execs(False)
        if not (self._resuming or self._termination):
            self._tree.exec_setting = self._exec_setting

    def _step(self) -> AttemptEnd | None:
        outputs = [spool.pipe for spool in self._spools.values()]
        sources: list[Inbox[AttemptAction] | Pipe | ProcessTree | ImagePipe] = [
            self._orders,
            self._messages,
            *outputs,
        ]
        if self._is_running:
            sources.append(self._tree)
        if IS_A_PIPE:
            sources.append(self._checkpointer.image_pipe)
        ready = readable(sources)
        for order in self._orders.take_all():
            self._obey(order)
        if self._tree in ready or self._kill:
            return self._process_ended()
        if self._checkpointer.image_pipe in ready:
            self._checkpointer.read_image()
        if self._messages in ready:
            for line in self._messages.read(65536).splitlines():
                self._handle_message(line)
        if any(pipe in ready for pipe in outputs):
            self._drain()
            time.sleep(OUTPUT_PAUSE_S)
        return None

    def _obey(self, order: AttemptAction) -> None:
        match order:
            case Kill(ending=ending):
                self._kill = self._kill or ending
                self._tree.kill()
            case StopSaving():
                self._checkpointer.call_off()
            case Terminate(ending=ending):
                self._terminate(ending)
            case SendSignal(signal=signal) if self._is_running:
                self._tree.signal_job(signal)
            case Proceed() if self._awaits_files:
                self._give_files()
            case Proceed() if self._is_running:
                self._let_go_on()
            case Proceed():
                self._may_resume = True
                self._launch()
            case AskToSave():
                self._ask_to_save(order)

    def _ask_to_save(self, order: AskToSave) -> None:
        method = self._checkpointer.method
        if not order.runs_on:
            # A command could keep the job from being saved, as by a connection to it or with a debugger.
            saves_by_exiting = self._spec.saving is CheckpointMode.FILES
            self._tree.end_execs(_RESTARTING if saves_by_exiting else _LEAVING)
            if not method.is_run_by_init:  # Only the engine is sure to answer, so others bar no new command.
                self._allow_execs()
        if method.saves_memory:
            self._checkpointer.ask_runtime(runs_on=order.runs_on, is_a_round=order.is_a_round)
        elif signal := method.signal_for(self._spec):
            self._tree.begin_saving()
            if self._tree.signal_main(signal):
                self._signalled_at = time.monotonic()
            else:
                self._tree.end_saving()
                self._post(events.SaveFailed(self._key, "this system has no signals to ask it with"))
        elif self._is_running:
            self._save_folder(runs_on=order.runs_on)

    def _save_folder(self, *, runs_on: bool) -> None:
        self._check_disk()
        self._tree.freeze("saving")
        self._post(events.SavingBegan(self._key))
        mark = self._mark_now(0)
        if not self._output_limit.breach:
            self._awaits_proceed = self._checkpointer.save_folder(mark, runs_on=runs_on)
        self._post(events.SavingEnded(self._key))
        if not self._awaits_proceed:
            self._let_go_on()

    def _terminate(self, ending: AttemptEnd) -> None:
        if not self._is_running or self._resuming:  # It has nothing to write.
            self._obey(Kill(self._key, ending))
        elif not readable([self._tree], 0):
            self._termination = ending
            self._checkpointer.withdraw_request()
            self._tree.thaw_job_too()
            self._tree.terminate()
            if self._awaits_proceed:
                self._let_go_on()

    def _let_go_on(self) -> None:
        """Answers a job that has said that it is saved."""
        self._is_being_saved = False
        self._awaits_proceed = False
        self._tree.thaw("saving")
        self._allow_execs()
        if self._spec.saving.has_runtime:
            self._answer()

    def _process_ended(self) -> AttemptEnd | None:
        """Returns how the attempt has ended, or None if the job has saved itself and may be started again."""
        ended = self._tree.reap()
        self._is_running = False
        if self._termination:
            self._kill = self._kill or self._termination
            ended = None
        if ended and ended.stopped_at_bytes:
            self._kill = self._kill or out_of_memory(self._assignment, ended.stopped_at_bytes)
            ended = None
        if ended is None:
            if self._kill is None:
                raise AttemptAborted(EndReason.FAULT, "a later attempt on the same host took over its folder")
            return replace(self._kill, exit_code=KILLED if self._kill.by.has_result else None)
        self._check_disk()
        code, _ = exit_code(ended.status)
        method = self._checkpointer.method
        if method.has_saved_itself(code):
            self._stager.tidy()
            paused_s = time.monotonic() - self._signalled_at if self._signalled_at else 0
            mark = self._mark_now(paused_s)
            if breach := self._output_limit.breach:
                return breach
            self._post(events.SavingBegan(self._key))
            is_saved = self._checkpointer.save(mark)
            self._post(events.SavingEnded(self._key))
            if not is_saved and not self._kill:
                self._orders.put(Proceed(self._key))
            return self._kill
        was_signalled = self._signalled_at is not None
        job_exit = JobExit(ended.status, self._resuming, was_signalled, self._raised)
        ending = method.explain_exit(self._spec, job_exit)
        return ending if ending.by is EndReason.EXIT else self._kill or ending

    def _handle_message(self, message: bytes) -> None:
        try:
            kind, why, paused_s = json.decode(message, type=tuple[str, str, Seconds])
        except (ValueError, RecursionError):
            return  # A program has written to a descriptor that was not its own.
        match kind:
            case control.HELLO if self._resuming:
                self._awaits_files = True
                if self._may_resume:
                    self._give_files()
            case control.WATCHING | control.HELLO:
                self._checkpointer.use(methods.ANNOUNCED_BY[kind])
                self._checkpointer.repeat_request()
                self._note_ready()
            case control.STARTED:
                self.on_started()
            case control.BROKEN:
                reason = EndReason.UNLOADABLE if self._may_resume and self._resuming else EndReason.FAULT
                raise AttemptAborted(reason, f"the job's init failed: {why}")
            case control.RESUMED:
                self._checkpointer.prefer_engine()
                self._note_ready()
                self.on_started()
            case control.RAISED:
                self._raised = clip(why, LONG_TEXT_MAX)
                self._answer()
            case control.COUNTED:
                if self.on_safe_points_counted(why):
                    self._checkpointer.ask_runtime(runs_on=False, is_at_safe_point=True)
                self._answer()
            case control.UNLOADABLE:
                raise AttemptAborted(EndReason.UNLOADABLE, why)
            case _:
                self._follow_save(kind, why, paused_s)

    def _note_ready(self) -> None:
        self._stop_resuming()
        self._allow_execs()
        self._checkpointer.end()
        self._answer()
        self._announce_ready()
        images.clear(self._workspace.image)

    def _announce_ready(self) -> None:
        method = self._checkpointer.method
        self._post(events.RuntimeReady(self._key, method.is_transparent, not method.is_run_by_init))

    def _follow_save(self, kind: str, why: str, paused_s: float) -> None:
        match kind:
            case control.SAVING:
                self._check_disk()  # A file that was cut short must not get into a checkpoint.
                self._tree.hold_execs(self._checkpointer.method.is_run_by_init)
                self._saves += 1
                self._is_being_saved = True
                self._checkpointer.begin()
                self._answer()
            case control.IS_FROZEN:
                self._answer(self._checkpointer.may_have_stopped_job)
            case control.POSTPONED | control.REFUSED:
                self._checkpointer.end()
                self._post(events.SavingEnded(self._key))
                self._is_being_saved = False
                if kind == control.REFUSED:
                    self._checkpointer.note_refusal(why)
                    self._allow_execs()
                else:
                    self._tree.hold_execs(False)
                    self._tree.thaw_job_too()
                self._answer()
            case control.SAVED | control.FORKED:
                has_forked = kind == control.FORKED
                is_halted = self._checkpointer.method.is_run_by_init
                if not is_halted:
                    self._tree.freeze("saving")  # Its other threads and processes must not touch the files.
                self._checkpointer.end(has_forked=has_forked and not is_halted)
                mark = self._mark_now(paused_s)._replace(
                    dropped=why, memory_bytes=self._tree.memory.own_bytes
                )
                if self._output_limit.breach:
                    return  # The job is being killed, and a checkpoint would hide that its output was cut.
                self._awaits_proceed = self._checkpointer.save(mark, has_forked=has_forked)
                self._post(events.SavingEnded(self._key))
                if self._termination or not self._awaits_proceed:
                    self._let_go_on()

    def _give_files(self) -> None:
        self._awaits_files = False
        self._may_resume = True
        self._stager.put_files_back()
        self._answer(True)

    def _answer(self, yes: bool = False) -> None:
        self._answers.write(json.encode(yes) + b"\n")

    def _stop_resuming(self) -> None:
        self._resuming = False
        for spool in self._spools.values():
            spool.drop_withheld()

    def _mark_now(self, paused_s: float) -> CheckpointMark:
        self._drain()
        return CheckpointMark(self._output_bytes, paused_s)

    def _with_result(self, ending: AttemptEnd) -> AttemptEnd:
        if self._resuming:  # It never got its state back, so its files are those of the checkpoint.
            self._stager.put_files_back()
            if ending.by is not EndReason.EXIT:
                self._stop_resuming()
        for spool in self._spools.values():
            spool.finish()
        if ending.by in (EndReason.EXIT, EndReason.LIMIT) and (breach := self._output_limit.breach):
            ending = replace(breach, exit_code=KILLED)
        if not self._end_before_start and (restart := ending.restart or self._restart_after(ending)):
            return replace(ending, result=self._pack_for_restart(), restart=restart)
        if self._setup and not self._end_before_start:
            ending = self._task_files.finish(self._setup, ending)
        room_bytes = _SALVAGE_BYTES if ending.by is EndReason.LIMIT else math.inf
        result, left_out = self._stager.pack_result(self._key.job, room_bytes, self._output_bytes)
        if left_out:
            note = f"left out, as unreadable or too large: {some_of(left_out)}"
            ending = replace(ending, detail="; ".join(filter(None, (ending.detail, note))))
        return replace(ending, result=result)

    def _restart_after(self, ending: AttemptEnd) -> Restart | None:
        has_asked = self._spec.may_ask_to_restart and self._workspace.has_restart_file
        if has_asked and ending.by in (EndReason.EXIT, EndReason.TIME):
            return Restart.ASKED
        is_its_code = ending.by is EndReason.EXIT and ending.exit_code == self._spec.restart_code
        return Restart.BY_EXIT_CODE if is_its_code else None

    def _pack_for_restart(self) -> Snapshot:
        """Packs all of the files, among which the command runs again whichever method has saved it so far."""
        self._workspace.remove_restart_file()
        self._stager.tidy()
        snapshot, _ = self._stager.pack(self._stager.stage((), with_compiled=False), self._output_bytes)
        return replace(snapshot, method=methods.FOLDER.name)

    @property
    def _output_bytes(self) -> dict[Stream, int]:
        return {stream: spool.length for stream, spool in self._spools.items()}

    def _drain(self) -> None:
        for spool in self._spools.values():
            spool.drain()
        self._on_output()
        if breach := self._output_limit.breach:
            self._obey(Kill(self._key, breach))
