"""A guest's processes, handled as one."""

import contextlib
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from harvester_agent.core.events import Usage
from harvester_agent.guests.warden import family
from harvester_agent.isolation.cell import Start
from harvester_agent.sensors.load import cpu_seconds
from harvester_checkpoint import control

_WARDEN = "import sys; sys.path.append(sys.argv[1]); from warden.main import main; main(int(sys.argv[2]))"
_FIND_MAIN_TRIES = 200


class TreeFault(Exception):
    """The machine's fault, and not the job's."""


class Bounds(NamedTuple):
    threads_max: int
    cgroups: dict[str, dict[str, str]]


class Plumbing(NamedTuple):
    bell: Path
    stdin: Path
    stdout: int
    stderr: int
    inherited: Sequence[int] = ()


class Exit(NamedTuple):
    status: int
    """The main process's exit code, or minus its signal."""
    stopped_at_bytes: int
    """The memory at which the kernel killed something in the tree, or 0."""


class ProcessTree:
    """It stands still for as long as anyone holds it. One thread launches and reaps; any may do the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holds: set[str] = set()
        self._warden: subprocess.Popen[bytes] | None = None
        self._line: socket.socket | None = None
        self._start: Start | None = None
        self._first: psutil.Process | None = None
        self._seen: list[psutil.Process] = []
        self._lowered_sessions: set[int] = set()

    @property
    def is_held(self) -> bool:
        return bool(self._holds)

    def fileno(self) -> int:
        """Readable once the main process has ended."""
        assert self._line is not None
        return self._line.fileno()

    def launch(self, start: Start, plumbing: Plumbing, bounds: Bounds) -> None:
        line, far_end = socket.socketpair()
        self._start = start
        with far_end, open(plumbing.stdin, "rb") as stdin:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _WARDEN,
                    str(Path(__file__).parent),
                    str(far_end.fileno()),
                ],
                cwd=start.folder,
                stdin=stdin,
                stdout=plumbing.stdout,
                stderr=plumbing.stderr,
                pass_fds=(far_end.fileno(), *plumbing.inherited, *start.descriptors),
                start_new_session=True,
            )
        with self._lock:
            self._warden, self._line = process, line
        plan = {name: getattr(start, name) for name in ("environment", "account", "landlock", "slirp4netns")}
        plan |= {"command": list(start.command), "control": control.VARIABLE, "bell": str(plumbing.bell)}
        line.sendall(marshal.dumps(plan | bounds._asdict()))
        announced = _read_numbers(line)
        with self._lock, contextlib.suppress(psutil.NoSuchProcess):
            if announced:
                self._first = psutil.Process(announced[0])
                self._lowered_sessions = set(announced)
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
        for _ in range(_FIND_MAIN_TRIES):
            with contextlib.suppress(psutil.Error, OSError):
                if main := self._find_main():
                    return main.send_signal(number)
            if not (self._first and self._first.is_running()):
                break
            time.sleep(0.005)  # Its sandbox is still being built.
        return None

    def kill(self) -> None:
        """Returns at once; `reap` waits."""
        with self._lock:
            if self._line:
                self._line.shutdown(socket.SHUT_WR)

    def reap(self) -> Exit | None:
        """Waits until no process is left. None if we killed it."""
        start, self._start = self._start, None
        try:
            ending = self._await_warden()
            is_plain = ending and not ending.stopped_at_bytes
            if is_plain and start and start.receipt and b"exit-code" not in os.pread(start.receipt, 4096, 0):
                raise TreeFault("its sandbox could not be set up, or was killed")
            return ending
        finally:
            for descriptor in start.descriptors if start else ():
                os.close(descriptor)

    def tend(self, memory_limit_bytes: int) -> tuple[float, Usage]:
        """CPU seconds and usage. It also deals with any process that has slipped its hold or its priority."""
        with self._lock:
            if not self._warden:
                return 0.0, Usage()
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
        if memory > memory_limit_bytes:
            memory = sum(map(_proportional_size, processes[1:]))  # Slower, but counts shared pages once.
        return cpu_s, Usage(memory, len(processes) - 1)

    def pids(self) -> list[int]:
        """As of the last `tend`."""
        return [process.pid for process in self._seen]

    def _await_warden(self) -> Exit | None:
        if not (self._warden and self._line):
            return None
        reported = _read_numbers(self._line)
        os.waitid(os.P_PID, self._warden.pid, os.WEXITED | os.WNOWAIT)  # Its pid stays ours until below.
        with self._lock:
            died = self._warden.wait() != 0
            if died:
                self._kill_orphans()
            self._line.close()
            self._warden = self._line = self._first = None
            self._seen = []
        if died:
            raise TreeFault("the process that watched over it was killed")
        return Exit(*reported) if reported else None

    def _find_main(self) -> psutil.Process | None:
        if not (self._first and self._start and self._start.pid_inside):
            return self._first
        for child in family.children(self._first.pid):
            for pid in family.children(child):
                pids = (
                    Path(f"/proc/{pid}/status")
                    .read_text()
                    .partition("\nNSpid:")[2]
                    .partition("\n")[0]
                    .split()
                )
                if pids[1:] and pids[-1] == str(self._start.pid_inside):
                    return psutil.Process(pid)
        return None

    def _signal_all(self, number: int) -> None:
        if self._warden:
            family.signal_descendants(self._warden.pid, number)

    def _lower_session(self, pid: int) -> None:
        session = os.getsid(pid)
        if session not in self._lowered_sessions and family.lower_autogroup(pid):
            self._lowered_sessions.add(session)

    def _kill_orphans(self) -> None:
        if self._first:
            with contextlib.suppress(OSError):
                os.killpg(self._first.pid, signal.SIGKILL)
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _family(root: int) -> Iterator[psutil.Process]:
    pending = [root]
    while pending:
        pid = pending.pop()
        with contextlib.suppress(psutil.Error):
            yield psutil.Process(pid)
        pending += family.children(pid)


def _proportional_size(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        try:
            return int(process.memory_full_info().pss)
        except psutil.AccessDenied:
            return int(process.memory_info().rss)
    return 0


def _read_numbers(line: socket.socket) -> list[int]:
    with line.makefile("rb", buffering=0) as lines, contextlib.suppress(ConnectionResetError):
        return list(map(int, lines.readline().split()))
    return []
