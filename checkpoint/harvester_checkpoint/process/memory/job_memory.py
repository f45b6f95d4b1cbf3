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
from harvester_checkpoint.process.memory.page_saver import PageBuffer, PageSaver

_WORTH_SENDING_IN_ADVANCE_BYTES = 16 << 20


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

    def add_pages(
        self, processes: Sequence[Process], writer: ImageWriter, *, runs_on: bool
    ) -> tuple[Process, ...]:
        """Stores the changed pages of these halted processes, and returns them with all of their pages."""
        complete = []
        new_pages = 0
        all_pages = 0
        for kin, state in processes:
            if isinstance(state, Program):
                saver = self._savers[kin.pid]
                with blaming(kin.pid):
                    new_pages += saver.store(writer, self._get_buffer(), runs_on=runs_on)
                memory = state.memory._replace(pages=saver.records(writer), guards=saver.guards)
                all_pages += sum(pages.current.bit_count() for pages in memory.pages)
                state = state._replace(memory=memory)
            complete.append(Process(kin, state))
        self._changes_fast = 2 * new_pages > all_pages
        for pid in self._savers.keys() - {kin.pid for kin, state in processes if isinstance(state, Program)}:
            self._savers.pop(pid).close()
        return tuple(complete)

    def _get_buffer(self) -> PageBuffer:
        self._buffer = self._buffer or PageBuffer()
        return self._buffer
