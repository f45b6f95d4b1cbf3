"""Stops every thread of the job by ptrace, which the job cannot notice, and lets them go again."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

assert sys.platform == "linux"

from harvester_checkpoint.process.errors import Postponed, Refused, name_of
from harvester_checkpoint.process.kernel import procfs, ptrace
from harvester_checkpoint.process.kernel.calls import Shared, is_shared
from harvester_checkpoint.process.tasks.interrupted_calls import CallMender

INIT = 1
_LOOK_S = 0.002
_LOOKS_MAX = 2500
"""A thread stops only once its present call is over, which may be waiting for a disk.

Looks are counted, and not seconds, because the agent may freeze the engine meanwhile.
"""
_PASSES_MAX = 1000


class HaltedProcess(NamedTuple):
    pid: int
    parent: int
    parent_thread: int
    threads: list[int]
    """The first stands for the process. That is its main thread, unless that has ended. A zombie has none."""


class Halt:
    """Holds the job still from `begin` until `release`."""

    def __init__(self, note_end: Callable[[int, int], None], mender: CallMender) -> None:
        """`note_end` is given the id and the wait status of each process that is collected meanwhile."""
        self.processes: list[HaltedProcess] = []
        """Each comes after its parent."""
        self.stopped_by_signal: set[int] = set()
        self._note_end = note_end
        self._mender = mender
        self._looks = 0
        self._asked: set[int] = set()
        self._stopped: set[int] = set()
        self._has_changed = False

    def begin(self) -> None:
        for _ in range(_PASSES_MAX):
            self._has_changed = False
            self.processes = []
            try:
                self._halt_children(INIT, [INIT])
            except (FileNotFoundError, ProcessLookupError):
                self._has_changed = True
            self._collect()
            if not self._has_changed:
                return
        raise Postponed("its processes start and end too quickly to be stopped")

    def check_intact(self) -> None:
        """Postpones the save if a process has been killed since it was halted, as by a timer of its own."""
        try:
            for process in self.processes:
                for tid in process.threads[:1]:
                    ptrace.registers(tid)
        except ProcessLookupError:
            raise Postponed("one of its processes was killed while it was being saved") from None

    def release(self) -> None:
        """Lets the job go on. A thread that has yet to stop is let go by `let_go` when it does."""
        for tid in self._stopped:
            with contextlib.suppress(ProcessLookupError):
                ptrace.detach(tid)
        self._stopped.clear()

    def _halt_children(self, parent: int, parents_threads: list[int]) -> None:
        """Halts parents first, because one that has called `vfork` stops only once its child has run."""
        for parent_thread in parents_threads:
            for pid in procfs.children(parent, parent_thread):
                threads = self._halt_process(pid)
                self.processes.append(HaltedProcess(pid, parent, parent_thread, threads))
                self._halt_children(pid, threads)

    def _halt_process(self, pid: int) -> list[int]:
        while not self._stopped.issuperset(threads := self._live_threads(pid)):
            self._has_changed = True
            for tid in threads:
                self._ask(pid, tid)
            self._collect()
            if not self._stopped.issuperset(threads) and not signal.sigtimedwait([signal.SIGCHLD], _LOOK_S):
                self._check_progress(pid, threads)
        return threads

    def _live_threads(self, pid: int) -> list[int]:
        has_main = pid in self._stopped or not procfs.Stat(pid).has_ended
        return [tid for tid in procfs.threads(pid) if has_main or tid != pid]

    def _ask(self, pid: int, tid: int) -> None:
        if tid in self._asked:
            return
        try:
            ptrace.seize(tid)
        except ProcessLookupError:
            return
        except PermissionError:
            tracer = int(procfs.status(tid)["TracerPid"])
            if not tracer:
                return  # The thread is ending.
            if tracer != INIT:
                raise Refused(f"{name_of(pid)} is being traced by a debugger") from None
        self._asked.add(tid)

    def _collect(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | ptrace.ANY_KIND_OF_CHILD))[0]:
                with contextlib.suppress(ProcessLookupError):
                    self._note(*found)

    def _note(self, tid: int, wait_status: int) -> None:
        self._has_changed = True
        if not os.WIFSTOPPED(wait_status):
            self._asked.discard(tid)
            self._stopped.discard(tid)
            self._note_end(tid, wait_status)
        elif (stop := ptrace.Stop.of(wait_status)).is_an_interruption:
            self._asked.add(tid)
            self._stopped.add(tid)
            if stop.signal != signal.SIGTRAP:
                self.stopped_by_signal.add(tid)
            self._mender.mend(tid)
        else:
            ptrace.interrupt(tid)  # Any other stop uses up the request.
            ptrace.proceed(tid, stop.signal_on_its_way)

    def _check_progress(self, pid: int, threads: list[int]) -> None:
        for tid in set(threads) - self._stopped:
            for child in procfs.children(pid, tid):
                if is_shared(Shared.MEMORY, tid, child) and procfs.Stat(child).is_stopped:
                    raise Postponed(f"{name_of(pid)} is starting another program")
        self._looks += 1
        if self._looks > _LOOKS_MAX:
            raise Refused(f"{name_of(pid)} did not stop; it may be waiting for a disk or a server")


def let_go(tid: int, wait_status: int, mender: CallMender) -> None:
    """Lets go of a thread that has stopped for a halt which was given up."""
    with contextlib.suppress(ProcessLookupError):
        if (stop := ptrace.Stop.of(wait_status)).is_an_interruption:
            mender.mend(tid)
        ptrace.detach(tid, stop.signal_on_its_way)
