"""A guest's processes, handled as one."""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from harvester_agent.guests import warden
from harvester_agent.sensors.load import cpu_seconds
from harvester_checkpoint import control


class WardenDied(Exception):
    pass


class Launch(NamedTuple):
    command: Sequence[str]
    environment: dict[str, str]
    folder: Path
    bell: Path
    stdin: Path
    stdout: int
    stderr: int
    inherited: Sequence[int]


class Usage(NamedTuple):
    cpu_s: float = 0.0
    memory_bytes: int = 0


class ProcessTree:
    """It stands still for as long as anyone holds it. One thread launches and reaps; any may do the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holds: set[str] = set()
        self._warden: subprocess.Popen[bytes] | None = None
        self._line: socket.socket | None = None
        self._main: psutil.Process | None = None
        self._seen: list[psutil.Process] = []
        self._lowered_sessions: set[int] = set()

    def fileno(self) -> int:
        """Readable once the main process has ended."""
        assert self._line is not None
        return self._line.fileno()

    def launch(self, launch: Launch) -> None:
        line, far_end = socket.socketpair()
        with far_end, open(launch.stdin, "rb") as stdin:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", warden.__file__, str(far_end.fileno())],
                cwd=launch.folder,
                stdin=stdin,
                stdout=launch.stdout,
                stderr=launch.stderr,
                pass_fds=(far_end.fileno(), *launch.inherited),
                start_new_session=True,
            )
        with self._lock:
            self._warden, self._line = process, line
        command = [os.fsencode(word) for word in launch.command]
        line.sendall(marshal.dumps((command, launch.environment, control.VARIABLE, str(launch.bell))))
        pid = _read_number(line)
        with self._lock, contextlib.suppress(psutil.NoSuchProcess):
            if pid is not None:
                self._main = psutil.Process(pid)
                self._lowered_sessions = {pid}
            if self._holds:
                self._signal_all(signal.SIGSTOP)

    def hold(self, holder: str) -> None:
        with self._lock:
            self._holds.add(holder)
            self._signal_all(signal.SIGSTOP)
            self._signal_all(signal.SIGSTOP)  # For a child that was being born during the first pass.

    def release(self, holder: str) -> None:
        with self._lock:
            self._holds.discard(holder)
            if not self._holds:
                self._signal_all(signal.SIGCONT)

    def signal_main(self, number: int) -> None:
        with self._lock, contextlib.suppress(psutil.Error):
            if self._main:
                self._main.send_signal(number)

    def kill(self) -> None:
        """Returns at once; `reap` waits."""
        with self._lock:
            if self._line:
                self._line.shutdown(socket.SHUT_WR)

    def reap(self) -> int | None:
        """Waits for every process. The main one's exit code, or minus its signal; None if we killed it."""
        if not (self._warden and self._line):
            return None
        status = _read_number(self._line)
        os.waitid(os.P_PID, self._warden.pid, os.WEXITED | os.WNOWAIT)  # Its pid stays ours until below.
        with self._lock:
            died = self._warden.wait() != 0
            if died:
                self._kill_orphans()
            self._line.close()
            self._warden = self._line = self._main = None
            self._seen = []
        if died:
            raise WardenDied("the process that watched over it was killed")
        return status

    def tend(self, memory_limit_bytes: int) -> Usage:
        """Measures the tree, and deals with any process that has slipped its hold or its priority."""
        with self._lock:
            if not self._warden:
                return Usage()
            if self._holds:
                self._signal_all(signal.SIGSTOP)
            root = self._warden.pid
        processes = self._seen = list(_family(root))
        cpu_s, memory = 0.0, 0
        for process in processes:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                cpu_s += cpu_seconds(process)
                if process is not processes[0]:
                    memory += process.memory_info().rss
                    self._lower_session(process.pid)
        if 0 < memory_limit_bytes < memory:
            memory = sum(map(_proportional_size, processes[1:]))  # Slower, but counts shared pages once.
        return Usage(cpu_s, memory)

    def _signal_all(self, number: int) -> None:
        if self._warden:
            warden.signal_descendants(self._warden.pid, number)

    def _lower_session(self, pid: int) -> None:
        session = os.getsid(pid)
        if session not in self._lowered_sessions and warden.lower_autogroup(pid):
            self._lowered_sessions.add(session)

    def _kill_orphans(self) -> None:
        if self._main:
            with contextlib.suppress(OSError):
                os.killpg(self._main.pid, signal.SIGKILL)
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _family(root: int) -> Iterator[psutil.Process]:
    pending = [root]
    while pending:
        pid = pending.pop()
        with contextlib.suppress(psutil.Error):
            yield psutil.Process(pid)
        pending += warden.children(pid)


def _proportional_size(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().pss)
    except psutil.Error:
        return 0


def _read_number(line: socket.socket) -> int | None:
    with line.makefile("rb", buffering=0) as lines, contextlib.suppress(ConnectionResetError):
        if text := lines.readline():
            return int(text)
    return None
