"""Keeps the page savers of all the job's processes from one checkpoint to the next."""

import contextlib
import sys
from collections.abc import Iterable, Sequence

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import blaming
from harvester_checkpoint.process.image.parts import ImageWriter
from harvester_checkpoint.process.image.records import Process, Program
from harvester_checkpoint.process.kernel import procfs
from harvester_checkpoint.process.memory import write_tracking
from harvester_checkpoint.process.memory.page_buffer import PageBuffer
from harvester_checkpoint.process.memory.page_saver import PageSaver

_WORTH_SENDING_IN_ADVANCE_BYTES = 16 << 20
_KEPT_UNTIL_RELEASE_BYTES = 32 << 20
"""Up to this much is only copied while the job is halted, and is hashed and sent once it runs again."""


class JobMemory:
    def __init__(self) -> None:
        self._savers: dict[int, PageSaver] = {}
        self._buffer: PageBuffer | None = None
        self._changes_fast = False
        """At the last checkpoint, most of the memory had to be read again while the job stood still."""

    def of(self, pid: int) -> PageSaver:
        if pid not in self._savers:
            self._savers[pid] = PageSaver()
        return self._savers[pid]

    def forget(self) -> None:
        """Forgets what has been stored, because the agent no longer has it."""
        for saver in self._savers.values():
            saver.forget()

    def fold(self) -> None:
        for saver in self._savers.values():
            saver.fold()

    def free_buffer(self) -> None:
        self._buffer = None

    def is_worth_sending_in_advance(self, pids: Iterable[int]) -> bool:
        size = 0
        for pid in pids:
            with contextlib.suppress(OSError, KeyError):
                size += int(procfs.status(pid)["RssAnon"].split()[0]) << 10
        return (
            size >= _WORTH_SENDING_IN_ADVANCE_BYTES
            and write_tracking.is_available()
            and not self._changes_fast
        )

    def store_in_advance(self, writer: ImageWriter, pids: Iterable[int]) -> None:
        for pid in pids:
            self._savers[pid].store_in_advance(writer, self._get_buffer())

    def copy(self, processes: Sequence[Process], writer: ImageWriter, *, runs_on: bool) -> None:
        """Copies the changed pages of these halted processes."""
        live = [kin.pid for kin, state in processes if isinstance(state, Program)]
        for pid in self._savers.keys() - live:
            self._savers.pop(pid).close()
        for pid in live:
            with blaming(pid):
                self._savers[pid].copy(writer, self._get_buffer(), runs_on=runs_on)

    def add_pages(self, processes: Sequence[Process], writer: ImageWriter) -> tuple[Process, ...]:
        """Returns the processes with all of their pages, as they were at `copy`."""
        complete = []
        all_pages = 0
        for kin, state in processes:
            if isinstance(state, Program):
                saver = self._savers[kin.pid]
                memory = state.memory._replace(pages=saver.finish(writer), guards=saver.guards)
                all_pages += sum(pages.current.bit_count() for pages in memory.pages)
                state = state._replace(memory=memory)
            complete.append(Process(kin, state))
        self._changes_fast = 2 * sum(saver.changed_again for saver in self._savers.values()) > all_pages
        return tuple(complete)

    def _get_buffer(self) -> PageBuffer:
        self._buffer = self._buffer or PageBuffer(_KEPT_UNTIL_RELEASE_BYTES)
        return self._buffer
