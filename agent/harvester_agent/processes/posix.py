"""Controls a guest's processes on Linux and macOS, where they are the descendants of a supervisor."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import psutil

from harvester.model import Signal, SignalTarget
from harvester_agent.isolation.sandbox import LaunchCommand
from harvester_agent.metrics.load import cpu_seconds
from harvester_agent.processes.tree import (
    ExecProcess,
    Exit,
    ProcessIO,
    ProcessTree,
    ResourceLimits,
    TreeFault,
)
from harvester_agent.supervisor import cgroup, descendants
from harvester_checkpoint import control
from harvester_checkpoint.process.plan import MAIN_PID

assert sys.platform != "win32"

from harvester_agent.processes.supervisor_launch import WaitingSupervisor

_FIND_MAIN_TRIES = 200
_DYING_S_MAX = 10.0
_DYING_STEP_S = 0.02
_PF_FORKNOEXEC = 0x40
_ONLY_TO_ENTER = getattr(os, "O_PATH", os.O_RDONLY)


class SupervisedTree(ProcessTree):
    """Starts a supervisor for the guest, and freezes, thaws and measures its descendants by signals and
    /proc.
    """

    def __init__(self) -> None:
        super().__init__()
        self._supervisor: subprocess.Popen[bytes] | None = None
        self._waiting: WaitingSupervisor | None = None
        self._start: LaunchCommand | None = None
        self._first: psutil.Process | None = None
        self._engine: tuple[psutil.Process, psutil.Process] | None = None
        self._lowered_sessions: set[int] = set()
        self._exec_socket: socket.socket | None = None

    @contextlib.contextmanager
    def expecting_launch(self) -> Iterator[None]:
        self._waiting = WaitingSupervisor()
        try:
            yield
        finally:
            self._dismiss_waiting()

    def launch(self, launch_command: LaunchCommand, process_io: ProcessIO, limits: ResourceLimits) -> None:
        exec_socket, execs_end = socket.socketpair()
        self._start = launch_command
        self._note_launch(limits)
        plan = launch_command.confinement() | limits._asdict()
        plan |= {
            "command": list(launch_command.command),
            "environment": launch_command.environment,
            "control": control.VARIABLE,
            "exec_socket": execs_end.fileno(),
            "takeover_pipe": str(process_io.takeover_pipe),
        }
        with execs_end, open(process_io.stdin, "rb") as stdin, _opened(launch_command.folder) as folder:
            supervisor = self._take_supervisor()
            if sys.platform == "linux" and limits.cores:
                with contextlib.suppress(OSError):  # A core may have been taken offline.
                    _pin(supervisor.process.pid, limits.cores)
            kept = (execs_end.fileno(), *process_io.inherited, *launch_command.descriptors)
            descriptors = {0: stdin.fileno(), 1: process_io.stdout, 2: process_io.stderr}
            descriptors |= {number: number for number in kept}
            with self._lock:
                self._supervisor = supervisor.process
                self._end_socket = supervisor.socket
                self._exec_socket = exec_socket
            supervisor.send_plan(plan, folder, descriptors)
            announced = _read_numbers(supervisor.socket)
        with self._lock, contextlib.suppress(psutil.NoSuchProcess):
            if announced:
                self._first = psutil.Process(announced[0])
                self._lowered_sessions = set(announced)
            if self._frozen_by:
                self._stop_all()

    def move_to(self, cores: Collection[int]) -> None:
        if sys.platform == "linux" and (supervisor := self._supervisor):
            for pid in (supervisor.pid, *self.pids()):
                with contextlib.suppress(OSError):
                    _pin(pid, cores)

    def ready_threads(self) -> int:
        if sys.platform != "linux":
            return super().ready_threads()
        supervisor = self._supervisor
        pids = [supervisor.pid, *self.pids()] if supervisor else []
        return sum(state == b"R" for pid in pids for state in _thread_states(pid))

    def signal_main(self, name: str) -> bool:
        if main := self._await_process(self._find_main_or_engine):
            with contextlib.suppress(psutil.Error, OSError):
                main.send_signal(signal.Signals[name])
        return True

    def signal_job(self, wanted: Signal) -> None:
        main = self._await_process(self._find_the_jobs_main)
        if main is None:
            return
        pids = [main.pid]
        if wanted.target is not SignalTarget.MAIN:
            entrants = [process.entrant for process in list(self._execs) if process.entrant]
            visitors = {*entrants, *(each.pid for entrant in entrants for each in _descendants(entrant))}
            pids = [pid for pid in self._list_the_jobs_own() if pid not in visitors]
        if wanted.target is SignalTarget.STEPS:
            main_group = _group_of(main.pid)
            pids = [pid for pid in pids if main_group and _group_of(pid) != main_group]
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.Signals[wanted.name])

    def start_exec(self, process: ExecProcess) -> bool:
        if (guest := self._open_process_to_join()) is None:
            return False
        try:
            with self._lock:
                if self.are_execs_frozen or not (self.exec_setting and self._exec_socket):
                    return False
                process.request(self._exec_socket, guest)
                self._execs.append(process)
        except ConnectionError:
            return False  # The job has just ended.
        finally:
            os.close(guest)
        entrant = process.read_entrant()
        with self._lock:
            process.entrant = entrant
            self._settle_execs()
        process.let_start()
        return True

    def terminate(self) -> None:
        self.end_execs("the job is being ended")
        # While they stand still none is born unseen, and none that a handler starts gets the signal.
        self.freeze("terminating")
        try:
            pids = self._list_the_jobs_own()
            if not any(map(_would_notice_sigterm, pids)):
                self.kill()
            elif self._supervisor:
                # From then on the supervisor waits for all of them, and not only for the main one.
                os.kill(self._supervisor.pid, signal.SIGTERM)
                for pid in pids:
                    with contextlib.suppress(OSError):
                        os.kill(pid, signal.SIGTERM)
        finally:
            self.thaw("terminating")

    def kill(self) -> None:
        with self._lock:
            if self._end_socket:
                with contextlib.suppress(OSError):  # macOS complains if the supervisor has gone.
                    self._end_socket.shutdown(socket.SHUT_WR)

    def reap(self) -> Exit | None:
        launch_command = self._start
        self._start = None
        try:
            ending = self._await_supervisor()
            is_plain = ending and not ending.stopped_at_bytes
            if (
                is_plain
                and launch_command
                and launch_command.receipt
                and b"exit-code" not in os.pread(launch_command.receipt, 4096, 0)
            ):
                raise TreeFault("its sandbox could not be set up, or was killed")
            return ending
        finally:
            for descriptor in launch_command.descriptors if launch_command else ():
                os.close(descriptor)

    def _take_supervisor(self) -> WaitingSupervisor:
        """Returns the one that waits, unless it has been killed while the guest's files were fetched."""
        if self._waiting and self._waiting.process.poll() is not None:
            self._dismiss_waiting()
        supervisor = self._waiting or WaitingSupervisor()
        self._waiting = None
        return supervisor

    def _dismiss_waiting(self) -> None:
        if self._waiting:
            self._waiting.dismiss()
            self._waiting = None

    def _limit_memory(self, memory_bytes: int) -> None:
        cgroup.limit_memory(list(self._limits.cgroups), memory_bytes)

    def _stop_all(self) -> None:
        self._signal_all(signal.SIGSTOP)
        self._settle_execs()

    def _continue_all(self) -> None:
        self._signal_all(signal.SIGCONT)

    def _list_processes(self) -> tuple[float, list[psutil.Process]]:
        if supervisor := self._supervisor:
            with contextlib.suppress(psutil.Error):
                cpu_s = cpu_seconds(psutil.Process(supervisor.pid))
                processes = list(_descendants(supervisor.pid))
                # These are our own, and hidden even from the agent. Their time includes their children's.
                helpers = {pid for process in list(self._execs) for pid in process.helpers()}
                for helper in (process for process in processes if process.pid in helpers):
                    with contextlib.suppress(psutil.Error):
                        cpu_s += cpu_seconds(helper)
                return cpu_s, [process for process in processes if process.pid not in helpers]
        return 0.0, []

    def _inspect(self, process: psutil.Process, cores: Collection[int]) -> float:
        cpu_s = cpu_seconds(process)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._lower_session(process.pid)
                if cores and not os.sched_getaffinity(process.pid) <= set(cores):  # It may choose among them.
                    _pin(process.pid, cores)
        return cpu_s

    def _await_supervisor(self) -> Exit | None:
        if not (self._supervisor and self._end_socket and self._exec_socket):
            return None
        # The supervisor says how the guest ended, unless it was killed, and then what it has used.
        lines = list(iter(partial(_read_numbers, self._end_socket), []))
        with self._lock:
            died = self._supervisor.wait() != 0
            if died:
                self._kill_orphans()
            self._end_socket.close()
            self._exec_socket.close()
            self._exec_socket = None
            self.exec_setting = None
            self._are_execs_held = False
            self._supervisor = None
            self._end_socket = None
            self._first = None
            self._engine = None
            self._seen = []
        if died:
            self._remove_cgroups()
            raise TreeFault("the process that watched over it was killed")
        cpu_us, largest_bytes = lines.pop() if lines else (0, 0)
        ended = Exit(*lines[0]) if lines else None
        self._note_gone(cpu_us / 1e6, largest_bytes, ended)
        return ended

    def _engines_pids(self) -> Sequence[int]:
        return [process.pid for process in self._find_engine() or ()]

    def _continue_engine(self) -> bool:
        with contextlib.suppress(psutil.Error):
            if found := self._find_engine():
                found[1].resume()
                return True
        return False

    @property
    def _has_engine(self) -> bool:
        start = self._start  # Another thread clears the field when the guest ends.
        return start is not None and start.has_engine

    def _find_engine(self) -> tuple[psutil.Process, psutil.Process] | None:
        if self._engine is None and self._has_engine:
            with contextlib.suppress(psutil.Error):
                if (main := self._find_main()) and (children := descendants.children(main.pid)):
                    self._engine = main, psutil.Process(children[0])
        return self._engine

    def _await_process(self, find: Callable[[], psutil.Process | None]) -> psutil.Process | None:
        for _ in range(_FIND_MAIN_TRIES):
            with contextlib.suppress(psutil.Error, OSError):
                if process := find():
                    return process
            if not ((first := self._first) and first.is_running()):
                break
            time.sleep(0.005)  # Its sandbox is still being built.
        return None

    def _find_the_jobs_main(self) -> psutil.Process | None:
        """Finds the process that the job's command started, which is the engine's child if there is one."""
        found = self._find_main_or_engine()
        if not (found and self._has_engine):
            return found
        for pid in descendants.children(found.pid):
            if _read_status(pid).get("NSpid", "").split()[-1:] == [str(MAIN_PID)]:
                return psutil.Process(pid)
        return None

    def _find_main_or_engine(self) -> psutil.Process | None:
        if self._has_engine:
            found = self._find_engine()
            return found[1] if found else None
        return self._find_main()

    def _find_main(self) -> psutil.Process | None:
        first, start = self._first, self._start  # Another thread clears both when the guest ends.
        if not (first and start and start.pid_inside):
            return first
        for child in descendants.children(first.pid):
            for pid in descendants.children(child):
                if _pid_inside(pid) == start.pid_inside:
                    return psutil.Process(pid)
        return None

    def _open_process_to_join(self) -> int | None:
        """Opens the folder in /proc of a process whose sandbox is complete, or else returns None.

        A sandbox that is still being built shows the machine's own files.
        """
        start = self._start
        with contextlib.suppress(psutil.Error, OSError):
            if start and (process := self._find_main_or_engine()):
                if start.has_engine:
                    is_ready = bool(descendants.children(process.pid))
                else:
                    is_ready = _has_become_the_job(process.pid, has_own_pids=bool(start.pid_inside))
                folder = os.open(f"/proc/{process.pid}", os.O_RDONLY | os.O_DIRECTORY)
                if is_ready and process.is_running():  # So the pid had not gone to another process.
                    return folder
                os.close(folder)
        return None

    def _list_the_jobs_own(self) -> list[int]:
        """Lists the job's pids, without the processes that keep its sandbox up: those outside it, and its
        init.
        """
        engines = self._engines_pids()
        pids = [pid for pid in self.list_pids() if pid not in engines]
        if (start := self._start) and start.pid_inside:
            return [pid for pid in pids if _pid_inside(pid) not in (None, 1)]
        return pids

    def _signal_all(self, number: int) -> None:
        if self._supervisor:
            first = self._first.pid if self._first else 0
            entrants = tuple(process.entrant for process in self._execs if process.entrant)
            descendants.signal_descendants(self._supervisor.pid, number, first, entrants)

    def _lower_session(self, pid: int) -> None:
        session = os.getsid(pid)
        if session not in self._lowered_sessions and descendants.set_autogroup(pid):
            self._lowered_sessions.add(session)

    def _kill_orphans(self) -> None:
        if self._first:
            with contextlib.suppress(OSError):
                os.killpg(self._first.pid, signal.SIGKILL)
        for process in self._seen:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _remove_cgroups(self) -> None:
        """Does what a killed supervisor could not, once the guest's processes have died."""
        deadline = time.monotonic() + _DYING_S_MAX
        while not cgroup.remove(list(self._limits.cgroups), self._limits.shared_cgroup):
            if time.monotonic() > deadline:
                return
            time.sleep(_DYING_STEP_S)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, _ONLY_TO_ENTER | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _descendants(root: int) -> Iterator[psutil.Process]:
    pending = descendants.children(root)
    while pending:
        pid = pending.pop()
        with contextlib.suppress(psutil.Error):
            yield psutil.Process(pid)
        pending += descendants.children(pid)


def _read_status(pid: int) -> dict[str, str]:
    """Returns Linux's account of a process, which is empty if the process has gone."""
    try:
        text = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return {}
    fields = (line.partition(":") for line in text.split("\n"))
    return {name: value for name, _, value in fields}


def _group_of(pid: int) -> int | None:
    try:
        return os.getpgid(pid)
    except OSError:
        return None


def _thread_states(pid: int) -> Iterator[bytes]:
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):  # It may have just ended.
                yield Path(f"/proc/{pid}/task/{thread}/stat").read_bytes().rpartition(b") ")[2][:1]


def _pid_inside(pid: int) -> int | None:
    """Returns a process's number in its sandbox's pid namespace, or None if it is outside."""
    own_depth = len(_read_status(os.getpid())["NSpid"].split())
    inner = _read_status(pid).get("NSpid", "").split()[own_depth:]
    return int(inner[0]) if inner else None


def _has_become_the_job(pid: int, *, has_own_pids: bool) -> bool:
    """Says whether a main process has run its first program, and has entered its image if it has one."""
    flags = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    has_capabilities = int(_read_status(pid).get("CapPrm", "1"), 16) != 0
    return not flags & _PF_FORKNOEXEC and not (has_own_pids and has_capabilities)


def _would_notice_sigterm(pid: int) -> bool:
    """Tells whether a process catches, blocks or ignores SIGTERM. Only Linux can say that it does not."""
    if sys.platform != "linux":
        return True
    status = _read_status(pid)
    masks = (int(status.get(name, "0"), 16) for name in ("SigCgt", "SigBlk", "SigIgn"))
    return any(mask & (1 << signal.SIGTERM - 1) for mask in masks)


if sys.platform == "linux":

    def _pin(pid: int, cores: Collection[int]) -> None:
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)


def _read_numbers(end_socket: socket.socket) -> list[int]:
    with end_socket.makefile("rb", buffering=0) as lines, contextlib.suppress(ConnectionResetError):
        return list(map(int, lines.readline().split()))
    return []
