"""A guest's time on this machine, from its launch to the last of its processes."""

import json
import math
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from harvester.inbox import Inbox
from harvester.messages import Assignment
from harvester.model import SENTENCE_LENGTH_MAX, STREAMS, EndedBy, Ending, Parcel, Saving
from harvester.text import clip, some_of
from harvester_agent.core import events
from harvester_agent.core.events import AskToSave, Event, Kill, Proceed, RunAction
from harvester_agent.core.limits import out_of_memory
from harvester_agent.guests.locker import Locker
from harvester_agent.guests.luggage import CannotGoOn, Luggage
from harvester_agent.guests.processes.pipes import Pipe, as_inherited, readable
from harvester_agent.guests.processes.tree import Bounds, Plumbing, ProcessTree
from harvester_agent.guests.spool import Spool
from harvester_agent.guests.workspace import Workspace
from harvester_agent.isolation.cell import Start
from harvester_checkpoint import control
from harvester_checkpoint.blobs import StoreError
from harvester_checkpoint.trees import Found

SAVED_EXIT_CODE = 85
_KILLED = 128 + 9
_EXIT_CODE_MAX = 255
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL)
_SALVAGE_BYTES = 16 << 20
"""Of the files of a job that broke a limit. It may have been the one on disk."""
_OUTPUT_PAUSE_S = 0.002
"""After each read. It bounds the CPU time that a guest's printing can take from the owner."""


class Stay:
    """All of this runs on the guest's own thread."""

    def __init__(
        self,
        assignment: Assignment,
        locker: Locker,
        workspace: Workspace,
        luggage: Luggage,
        tree: ProcessTree,
        orders: Inbox[RunAction],
        post: Callable[[Event], None],
        on_output: Callable[[], None],
    ) -> None:
        self._key, self._spec = assignment.key, assignment.spec
        self._workspace, self._luggage, self._tree = workspace, luggage, tree
        self._orders, self._post, self._on_output = orders, post, on_output
        self._resuming = bool(assignment.checkpoint and assignment.checkpoint.python)
        self._by_frames = bool(assignment.checkpoint and assignment.checkpoint.frames)
        self._raised = ""
        self._spools = {
            stream: Spool(
                locker.path,
                stream,
                assignment.earlier_output_bytes.get(stream, 0),
                withholding=self._resuming,
            )
            for stream in STREAMS
        }
        self._answers, self._words = Pipe(to_guest=True), Pipe()
        self._is_running = False
        self._was_signalled = False
        self._kill: Ending | None = None

    def run(self, prepare: Callable[[str], tuple[Start, Bounds]]) -> Ending:
        """Starts the job when told to proceed, and returns when no process of it is left."""
        stdout, stderr = (spool.pipe.guests_end for spool in self._spools.values())
        control_ends = [self._answers.guests_end, self._words.guests_end]
        inherited = control_ends if self._spec.saving.has_runtime else []
        plumbing = Plumbing(self._workspace.bell, self._workspace.stdin, stdout, stderr, inherited)

        def launch() -> None:
            start, bounds = prepare(":".join(str(as_inherited(end)) for end in control_ends))
            self._tree.launch(start, plumbing, bounds)

        try:
            while (ending := self._step(launch)) is None:
                pass
            return self._with_result(ending) if ending.by.has_result else ending
        finally:
            self._tree.kill()
            for pipe in (self._answers, self._words, *(spool.pipe for spool in self._spools.values())):
                pipe.close()
            self._tree.reap()

    def _step(self, launch: Callable[[], None]) -> Ending | None:
        outputs = [spool.pipe for spool in self._spools.values()]
        sources: list[Inbox[RunAction] | Pipe | ProcessTree] = [self._orders, self._words, *outputs]
        ready = readable(sources + [self._tree] * self._is_running)
        for order in self._orders.take_all():
            self._obey(order, launch)
        if self._tree in ready or self._kill:
            return self._process_ended()
        if self._words in ready:
            for line in self._words.read(65536).splitlines():
                self._hear(line)
        if any(pipe in ready for pipe in outputs):
            self._drain()
            time.sleep(_OUTPUT_PAUSE_S)
        return None

    def _obey(self, order: RunAction, launch: Callable[[], None]) -> None:
        match order:
            case Kill(ending=ending):
                self._kill = self._kill or ending
                self._tree.kill()
            case Proceed() if self._is_running:
                self._tree.release("saving")
                self._answer()
            case Proceed():
                launch()
                self._is_running, self._was_signalled = True, False
            case AskToSave() if self._spec.saving is Saving.FILES:
                self._was_signalled = self._tree.signal_main(self._spec.checkpoint_signal)
                if not self._was_signalled:
                    self._post(events.SaveFailed(self._key, "this system has no signals to ask it with"))
            case AskToSave():
                self._workspace.raise_flag()
                if self._by_frames:
                    self._tree.signal_main(control.SIGNAL)

    def _process_ended(self) -> Ending | None:
        """None if it has saved itself, and may be started again."""
        ended = self._tree.reap()
        self._is_running = False
        if ended and ended.stopped_at_bytes:
            self._kill, ended = self._kill or out_of_memory(self._spec, ended.stopped_at_bytes), None
        if ended is None:
            if self._kill is None:
                raise CannotGoOn(EndedBy.FAULT, "a later attempt on the same host took over its folder")
            return replace(self._kill, exit_code=_KILLED if self._kill.by.has_result else None)
        code, how = _exit_code(ended.status)
        if self._spec.saving is Saving.FILES and code == SAVED_EXIT_CODE:
            if not self._save(with_memory=False) and not self._kill:
                self._orders.put(Proceed(self._key))
            return self._kill
        if self._resuming and self._by_frames:
            return self._kill or Ending(EndedBy.UNLOADABLE, detail=how or f"Python exited with {code}")
        if self._was_signalled:
            detail = f"after {self._spec.checkpoint_signal} it exited with {code}, not {SAVED_EXIT_CODE}"
            return self._kill or Ending(EndedBy.UNSAVED, detail=detail)
        raised = self._raised or (f"signal {-ended.status}" if -ended.status in _CRASHES else "")
        return Ending(EndedBy.EXIT, code, how, raised=raised if self._by_frames and code else "")

    def _hear(self, message: bytes) -> None:
        try:
            word, why = map(str, json.loads(message))
        except (ValueError, TypeError, RecursionError):
            return  # A program has written to a descriptor that was not its own.
        match word:
            case control.HELLO if self._resuming:
                self._luggage.put_files_back()
                self._answer(True)
            case control.WATCHING | control.HELLO | control.RESUMED:
                self._by_frames = self._by_frames if word == control.RESUMED else word == control.WATCHING
                self._stop_resuming()
                self._post(events.Attached(self._key, self._by_frames))
                self._answer()
            case control.RAISED:
                self._raised = clip(why, SENTENCE_LENGTH_MAX)
                self._answer()
            case control.UNLOADABLE:
                raise CannotGoOn(EndedBy.UNLOADABLE, why)
            case control.REFUSED:
                self._workspace.drop_memory()
                self._post(events.SaveFailed(self._key, why))
                self._answer()
            case control.SAVED:
                self._tree.hold("saving")  # Its other threads and processes must not touch the files.
                if not self._save(with_memory=True, dropped=why):
                    self._tree.release("saving")
                    self._answer()

    def _answer(self, yes: bool = False) -> None:
        self._answers.write(json.dumps(yes).encode() + b"\n")

    def _stop_resuming(self) -> None:
        self._resuming = False
        self._workspace.drop_memory()
        for spool in self._spools.values():
            spool.drop_withheld()

    def _save(self, *, with_memory: bool, dropped: str = "") -> bool:
        def insist(found: Found) -> bool:
            if not found.is_readable:
                raise StoreError(f"{found.path} cannot be read")
            return True

        self._drain()
        try:
            parcel = self._pack(insist, with_memory=with_memory)
            parcel = replace(parcel, frames=self._by_frames, dropped=clip(dropped, SENTENCE_LENGTH_MAX))
            self._post(events.Saved(self._key, parcel))
        except (OSError, StoreError) as error:
            self._post(events.SaveFailed(self._key, str(error)))
            return False
        finally:
            self._workspace.drop_memory()
        return True

    def _with_result(self, ending: Ending) -> Ending:
        if self._resuming:  # It never got its state back, so its files are those of the checkpoint.
            self._luggage.put_files_back()
            if ending.by is not EndedBy.EXIT:
                self._stop_resuming()
        for spool in self._spools.values():
            spool.finish()
        left_out: list[str] = []
        room_bytes = _SALVAGE_BYTES if ending.by is EndedBy.LIMIT else math.inf

        def wanted(found: Found) -> bool:
            nonlocal room_bytes
            if not found.is_readable or found.status.st_size > room_bytes:
                left_out.append(found.path)
                return False
            room_bytes -= found.status.st_size
            return True

        result = self._pack(wanted, with_memory=False)
        if left_out:
            note = f"left out, as unreadable or too large: {some_of(left_out)}"
            ending = replace(ending, detail="; ".join(filter(None, (ending.detail, note))))
        return replace(ending, result=result)

    def _pack(self, wanted: Callable[[Found], bool], *, with_memory: bool) -> Parcel:
        lengths = {stream: spool.length for stream, spool in self._spools.items()}
        return self._luggage.pack(lengths, wanted, with_memory=with_memory)

    def _drain(self) -> None:
        for spool in self._spools.values():
            spool.drain()
        self._on_output()


def _exit_code(status: int) -> tuple[int, str]:
    if status < 0:
        return 128 - status, f"killed by signal {-status}"
    return (status, "") if status <= _EXIT_CODE_MAX else (_EXIT_CODE_MAX, f"its exit code was {status:#x}")
