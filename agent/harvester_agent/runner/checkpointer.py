"""Takes a guest's checkpoints, which `uploader.py` then sends to the coordinator.

The guest's files are read while it stands still, and its memory as that arrives through a pipe.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from harvester.formatting.text import clip
from harvester.model import LONG_TEXT_MAX, CheckpointMode, Stream
from harvester.protocol.messages import Assignment
from harvester_agent.checkpointing import methods
from harvester_agent.checkpointing.image_pipe import ImagePipe
from harvester_agent.checkpointing.methods.base import CheckpointMethod
from harvester_agent.core import events
from harvester_agent.core.events import Event
from harvester_agent.metrics import load
from harvester_agent.processes.tree import ProcessTree
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.workspace import Workspace
from harvester_checkpoint import control
from harvester_checkpoint.store.blobs import CHUNK_BYTES, StoreError
from harvester_checkpoint.store.images import ImageChunker
from harvester_checkpoint.store.manifest import Manifest, Part

_READS_PER_TURN = 16
_NO_FILES = Manifest()


class CheckpointMark(NamedTuple):
    """Describes a job at the instant at which it was saved."""

    output_bytes: dict[Stream, int]
    paused_s: float
    """The job had already stood still for this long."""
    dropped: str = ""
    memory_bytes: int = 0


class _PendingCheckpoint(Struct):
    """A checkpoint that is being taken.

    Its memory may arrive before the job says that it is saved, or after.
    """

    chunker: ImageChunker
    has_all_memory: bool = False
    trouble: str = ""
    mark: CheckpointMark | None = None
    files: Manifest = _NO_FILES
    paused_at: float = 0.0
    has_forked: bool = False


class Checkpointer:
    """Asks one job for checkpoints, one at a time, and packs each as a snapshot on the attempt's thread."""

    def __init__(
        self,
        assignment: Assignment,
        workspace: Workspace,
        stager: Stager,
        tree: ProcessTree,
        post: Callable[[Event], None],
        *,
        has_engine: bool,
    ) -> None:
        self.image_pipe = ImagePipe(workspace.image_pipe)
        self._has_engine = has_engine
        self._key = assignment.key
        self._spec = assignment.spec
        self._post = post
        self._workspace = workspace
        self._stager = stager
        self._tree = tree
        self._is_asked = False
        self._runs_on = False
        self._is_a_round = False
        self._forks_fail = False
        self._is_called_off = False
        self._pending: _PendingCheckpoint | None = None
        self._engines_parts: tuple[Part, ...] = ()
        """These are the parts of the engine's last image, which its next one may include."""
        self._engines_refusal = ""
        self._freezing_mark: int | None = None
        self.use(methods.initial(assignment, has_engine=has_engine))

    @property
    def may_have_stopped_job(self) -> bool:
        """Says whether the job has been frozen at any time since it began to be saved."""
        return self._freezing_mark is None or self._freezing_mark != self._tree.freezing_mark()

    def use(self, method: CheckpointMethod) -> None:
        """Sets the method of the next checkpoint."""
        self.method = method
        self._tree.engine_saves_alone = method.is_run_by_init

    def prefer_engine(self) -> None:
        """Goes back to the process method, after another has stood in for it."""
        self._engines_refusal = ""
        if self._has_engine:
            self.use(methods.PROCESS)

    def ask_runtime(self, *, runs_on: bool, is_a_round: bool = False, is_at_safe_point: bool = False) -> None:
        """Asks the runtime inside the sandbox to write the job's memory. One request is open at a time."""
        if not self._is_asked:
            self._is_asked = True
            self._runs_on = runs_on
            self._is_a_round = is_a_round
            self._stager.tidy()
            self.repeat_request(needs_signal=not is_at_safe_point)

    def repeat_request(self, *, needs_signal: bool = True) -> None:
        """Repeats an open request. A job that has replaced itself with another script has not heard of it."""
        if self._is_asked and not (self._pending and self._pending.mark):
            if self.method.is_run_by_init:
                self._workspace.raise_flag(self._request_to_engine(), control.ENGINES_FLAG)
            else:
                # At worst the job changes every page while its copy holds the old one.
                copy_bytes = self._tree.memory.own_bytes + self._tree.memory.residue_bytes
                may_fork = self._runs_on and not self._forks_fail and load.can_spare(copy_bytes)
                self._workspace.raise_flag(control.MAY_FORK if may_fork else control.SAVE_IN_PLACE)
            if needs_signal and (signal := self.method.signal_for(self._spec)):
                self._tree.signal_main(signal)

    def save_folder(self, mark: CheckpointMark, *, runs_on: bool) -> bool:
        """Does what `save` does, for a job that is not asked at all."""
        self._is_asked = True
        self._runs_on = runs_on
        self._stager.tidy()
        return self.save(mark)

    def begin(self) -> None:
        """The job has stopped its own work in order to save itself, or the engine is about to halt it."""
        self._freezing_mark = self._tree.freezing_mark()
        self._tree.begin_saving()
        self._post(events.SavingBegan(self._key))

    def call_off(self) -> None:
        """Tells a job that is in the middle of saving itself to give that up."""
        if self._is_asked and self._tree.memory.is_saving and not self.method.is_run_by_init:
            self._is_called_off = True
            self._workspace.raise_flag(control.GIVE_UP)

    def end(self, *, has_forked: bool = False) -> None:
        """The job has done its part, whether or not it is saved."""
        self._tree.end_saving(has_forked=has_forked)
        if self._is_called_off:
            self._is_called_off = False
            self._workspace.raise_flag(0)

    def withdraw_request(self) -> None:
        """A job that has already begun to save itself still finishes that."""
        self._is_asked = False
        self._workspace.raise_flag(0)
        self._workspace.raise_flag(0, control.ENGINES_FLAG)

    def read_image(self) -> None:
        """Reads some of the job's memory from the image pipe, which must be readable."""
        if not self._pending or self._pending.has_all_memory:
            self._pending = self._new_pending()
        self._read_memory(pending := self._pending)
        if pending.has_all_memory and pending.mark:
            self._finish(pending, pending.mark)

    def note_refusal(self, why: str) -> None:
        """Fails the checkpoint, unless the engine has refused a script that can still save its own state."""
        self.image_pipe.renew()
        may_fall_back = (
            self._is_asked and self.method.is_run_by_init and self._spec.saving is CheckpointMode.AUTO
        )
        if not (may_fall_back and self._workspace.is_flag_mapped_by(self._tree.list_pids())):
            self._fail("; ".join(filter(None, (self._engines_refusal, why))))
            return
        self._pending = None
        self._engines_parts = ()
        self._engines_refusal = why
        self.use(methods.STATE)
        self._tree.thaw_job_too()
        self.repeat_request()

    def save(self, mark: CheckpointMark, *, has_forked: bool = False) -> bool:
        """Stores the files of a job that stands still.

        Returns True if it must stay so until it is told to proceed.
        """
        pending = self._pending = self._pending or self._new_pending()
        pending.mark = mark
        pending.has_forked = has_forked
        pending.paused_at = time.monotonic() - mark.paused_s
        try:
            pending.files = self._stager.stage(
                self._tree.list_pids(), with_compiled=self.method.is_run_by_init
            )
        except (OSError, StoreError) as error:
            pending.trouble = str(error)
        if has_forked and not pending.has_all_memory:
            self._post(events.Forked(self._key))
            return False
        while self.method.saves_memory and not pending.has_all_memory and self._read_memory(pending):
            pass
        return self._finish(pending, mark)

    def close(self) -> None:
        self.image_pipe.close()

    def _request_to_engine(self) -> int:
        chunks = Manifest(memory=self._engines_parts).chunks()
        if not all(digest in self._stager.store for digest in chunks):
            self._engines_parts = ()  # A chunk was found damaged.
        wishes = {
            control.RUNS_ON: self._runs_on,
            control.IS_A_ROUND: self._is_a_round,
            control.HAS_EARLIER_IMAGE: bool(self._engines_parts),
        }
        return control.ASKED + sum(bit for bit, is_set in wishes.items() if is_set)

    def _new_pending(self) -> _PendingCheckpoint:
        is_leaving = self._is_asked and not self._runs_on
        return _PendingCheckpoint(self._stager.new_chunker(self._engines_parts, is_leaving=is_leaving))

    def _read_memory(self, pending: _PendingCheckpoint) -> bool:
        """Reads a bounded amount. Returns True if there may be more at once."""
        for _ in range(_READS_PER_TURN):
            if (count := self._read(pending)) == 0:
                self.image_pipe.renew()
                pending.has_all_memory = True
            if not count:
                return False
        return True

    def _read(self, pending: _PendingCheckpoint) -> int | None:
        """Reads once.

        After any trouble the rest is read and dropped, since a closed pipe could kill the job.
        """
        if not pending.trouble:
            try:
                return pending.chunker.take(self.image_pipe.read_into)
            except (OSError, StoreError) as error:
                pending.trouble = str(error)
        return self.image_pipe.read_into(memoryview(bytearray(CHUNK_BYTES)))

    def _finish(self, pending: _PendingCheckpoint, mark: CheckpointMark) -> bool:
        self._pending = None
        runs_on = pending.has_forked or (self._is_asked and self._runs_on)
        if pending.has_forked:
            self._tree.end_copy()
        if pending.has_forked and not (
            pending.trouble or pending.chunker.is_whole or self.method.is_run_by_init
        ):
            self._forks_fail = True  # The copy was killed, or could not reach some memory.
            self.repeat_request()
            return False
        try:
            if pending.trouble:
                raise StoreError(pending.trouble)
            memory = pending.chunker.parts() if self.method.saves_memory else ()
            snapshot, stats = self._stager.pack(replace(pending.files, memory=memory), mark.output_bytes)
        except (OSError, StoreError) as error:
            self._fail(str(error))
            return False
        self._is_asked = False
        snapshot = replace(
            snapshot,
            method=self.method.name,
            requires=self.method.requirements(self._spec, snapshot),
            is_transparent=self.method.is_transparent,
            dropped=clip(mark.dropped, LONG_TEXT_MAX),
            memory_bytes=mark.memory_bytes,
        )
        self._engines_parts = memory if self.method.is_run_by_init else ()
        self.prefer_engine()
        self._post(
            events.Saved(
                self._key, snapshot, replace(stats, took_s=time.monotonic() - pending.paused_at), runs_on
            )
        )
        return not runs_on

    def _fail(self, why: str) -> None:
        self._is_asked = False
        self._pending = None
        self._engines_parts = ()
        self.prefer_engine()
        with contextlib.suppress(OSError):
            self._stager.tidy()
        self._post(events.SaveFailed(self._key, why))
