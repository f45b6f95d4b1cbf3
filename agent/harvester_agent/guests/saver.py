"""Takes a guest's checkpoints: its files while it stands still, and its memory as that comes."""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from harvester.model import SENTENCE_LENGTH_MAX, RunKey, Stream
from harvester.text import clip
from harvester_agent.core import events
from harvester_agent.core.events import Event
from harvester_agent.guests.luggage import Luggage
from harvester_agent.guests.outlet import Outlet
from harvester_agent.guests.processes.tree import ProcessTree
from harvester_agent.guests.workspace import Workspace
from harvester_agent.sensors import load
from harvester_checkpoint import control
from harvester_checkpoint.blobs import CHUNK_BYTES, StoreError
from harvester_checkpoint.images import Intake
from harvester_checkpoint.manifest import Entry
from harvester_checkpoint.trees import Found

_READS_PER_TURN = 16


class Moment(NamedTuple):
    """When a job was saved."""

    output_bytes: dict[Stream, int]
    paused_s: float
    """By then."""
    has_memory: bool = False
    by_frames: bool = False
    dropped: str = ""


class _Staged(NamedTuple):
    moment: Moment
    entries: tuple[Entry, ...]
    paused_at: float


class Saver:
    def __init__(
        self,
        key: RunKey,
        workspace: Workspace,
        luggage: Luggage,
        tree: ProcessTree,
        post: Callable[[Event], None],
    ) -> None:
        self.outlet = Outlet(workspace.outlet)
        self._key, self._workspace, self._luggage, self._tree, self._post = (
            key,
            workspace,
            luggage,
            tree,
            post,
        )
        self._is_asked = self._runs_on = self._by_signal = False
        self._forks_fail = False
        self._intake: Intake | None = None
        self._is_pouring = False
        self._trouble = ""
        self._staged: _Staged | None = None
        """While a copy of the job is writing its memory."""

    def ask(self, *, runs_on: bool, by_signal: bool) -> None:
        """One request is open at a time."""
        if not self._is_asked:
            self._is_asked, self._runs_on = True, runs_on
            self._luggage.tidy()
            self.remind(by_signal=by_signal)

    def remind(self, *, by_signal: bool) -> None:
        """A job that has replaced itself with another script has not heard of an open request."""
        self._by_signal = by_signal
        if self._is_asked and not self._staged:
            # At worst the job changes every page while its copy holds the old one.
            may_fork = self._runs_on and not self._forks_fail and load.can_spare(self._tree.memory_bytes)
            self._workspace.raise_flag(control.MAY_FORK if may_fork else control.STAND_STILL)
            if by_signal:
                self._tree.signal_main(control.SIGNAL)

    def pump(self) -> bool:
        """Takes some memory from the outlet. True if there may be more at once."""
        if not self._is_pouring:
            self._intake, self._is_pouring, self._trouble = self._luggage.new_intake(), True, ""
        for _ in range(_READS_PER_TURN):
            if (count := self._read()) == 0:
                self.outlet.renew()
                self._is_pouring = False
                if self._staged:
                    self._end_copy(self._staged)
            if not count:
                return False
        return True

    def note_refusal(self, why: str) -> None:
        self.outlet.renew()
        self._is_pouring = False
        self._fail(why)

    def save(self, moment: Moment, *, has_forked: bool = False) -> bool:
        """While the job stands still. True if it must stay so until it is told to proceed."""
        paused_at, runs_on = time.monotonic() - moment.paused_s, self._runs_on and self._is_asked
        try:
            staged = _Staged(moment, self._luggage.stage(_insist, self._tree.list_pids()), paused_at)
        except (OSError, StoreError) as error:
            staged, self._trouble = _Staged(moment, (), paused_at), str(error)
            if not moment.has_memory:
                self._fail(self._trouble)
                return False
            self._intake, self._is_pouring = None, self._is_pouring or not self._intake
        if has_forked and (self._is_pouring or not (self._intake or self._trouble)):
            self._staged = staged
            self._tree.allow_for_a_copy(True)
            self._post(events.Forked(self._key))
            return False
        while moment.has_memory and (self._is_pouring or not (self._intake or self._trouble)) and self.pump():
            pass
        return self._conclude(staged, runs_on=runs_on) and not runs_on

    def close(self) -> None:
        self.outlet.close()

    def _read(self) -> int | None:
        """After any trouble the rest is dropped, since a closed pipe could kill the job."""
        if self._intake:
            try:
                return self._intake.take(self.outlet.read_into)
            except (OSError, StoreError) as error:
                self._intake, self._trouble = None, str(error)
        return self.outlet.read_into(memoryview(bytearray(CHUNK_BYTES)))

    def _end_copy(self, staged: _Staged) -> None:
        self._staged = None
        self._tree.allow_for_a_copy(False)
        if self._intake and not self._intake.is_whole:  # It was killed, or could not reach some memory.
            self._intake, self._forks_fail = None, True
            self.remind(by_signal=self._by_signal)
        else:
            self._conclude(staged, runs_on=True)

    def _conclude(self, staged: _Staged, *, runs_on: bool) -> bool:
        moment = staged.moment
        try:
            if moment.has_memory and not self._intake:
                raise StoreError(self._trouble)
            memory = self._intake.parts() if self._intake and moment.has_memory else ()
            parcel, bill = self._luggage.pack(staged.entries, memory, moment.output_bytes)
        except (OSError, StoreError) as error:
            self._fail(str(error))
            return False
        self._is_asked, self._intake = False, None
        parcel = replace(parcel, frames=moment.by_frames, dropped=clip(moment.dropped, SENTENCE_LENGTH_MAX))
        bill = replace(bill, took_s=time.monotonic() - staged.paused_at)
        self._post(events.Saved(self._key, parcel, bill, runs_on))
        return True

    def _fail(self, why: str) -> None:
        self._is_asked, self._intake, self._trouble = False, None, ""
        with contextlib.suppress(OSError):
            self._luggage.tidy()
        self._post(events.SaveFailed(self._key, why))


def _insist(found: Found) -> bool:
    if not found.is_readable:
        raise StoreError(f"{found.path} cannot be read")
    return True
