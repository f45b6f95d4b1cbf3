"""Controls a guest's processes on Windows, where they are the members of a Job Object."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection
from pathlib import Path

import psutil

from harvester.host.paths import behind_launcher
from harvester.model import Signal
from harvester_agent.isolation.sandbox import LaunchCommand
from harvester_agent.processes import pipes
from harvester_agent.processes.tree import Exit, ProcessIO, ProcessTree, ResourceLimits, TreeFault
from harvester_checkpoint import control

assert sys.platform == "win32"

from harvester_agent.processes.job_object import JobObject

_CREATE_SUSPENDED = 4
_ENDED_BY_WINDOWS = (0xC000013A, 0x40010004, 0xC000026B)
"""A process exits with one of these when its console is closed, or its session ends."""
_CANNOT_RUN = 126
_NOT_FOUND = 127
_LINGER_S = 3.0
_LINGER_STEP_S = 0.01


class JobTree(ProcessTree):
    def __init__(self) -> None:
        super().__init__()
        self._job: JobObject | None = None
        self._suspended: dict[int, psutil.Process] = {}
        """Suspensions add up, so each process gets only one."""
        self._was_killed = False
        self._exit = Exit(0, 0)

    def launch(self, launch_command: LaunchCommand, process_io: ProcessIO, limits: ResourceLimits) -> None:
        self._note_launch(limits)
        job = JobObject(limits.threads_max, limits.memory_bytes)
        end_socket, far_end = socket.socketpair()
        with self._lock:
            self._job = job
            self._end_socket = end_socket
            self._was_killed = False
        try:
            process = _create_suspended(launch_command, process_io)
        except OSError as error:
            os.write(
                process_io.stderr,
                f"harvester: cannot run {launch_command.command[0]!r}: {error.strerror}\n".encode(),
            )
            self._exit = Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN, 0)
            far_end.close()
            return
        threading.Thread(target=self._await_end, args=(process, job, limits, far_end), daemon=True).start()
        with self._lock:
            try:
                job.add(process.pid)
            except OSError:
                process.kill()
                raise
            self._suspended = {process.pid: psutil.Process(process.pid)}
            if limits.cores:
                _pin(self._suspended[process.pid], limits.cores)
            if self._was_killed:
                job.kill()
            elif not self._frozen_by:
                self._continue_all()

    def move_to(self, cores: Collection[int]) -> None:
        for process in self._seen:
            _pin(process, cores)

    def exact_cpu_s(self) -> float | None:
        with self._lock:
            return self._job.cpu_seconds() if self._job else None

    def signal_main(self, name: str) -> bool:
        return False

    def signal_job(self, wanted: Signal) -> None:
        pass

    def terminate(self) -> None:
        self.kill()

    def kill(self) -> None:
        with self._lock:
            if self._job:
                self._was_killed = True
                self._job.kill()

    def reap(self) -> Exit | None:
        if not (self._job and self._end_socket):
            return None
        self._end_socket.recv(1)
        self._note_gone(self._job.cpu_seconds(), 0, self._exit)
        with self._lock:
            self._job.close()
            self._end_socket.close()
            self._job = None
            self._end_socket = None
            self._seen = []
            self._suspended = {}
        if self._exit.status in _ENDED_BY_WINDOWS:
            raise TreeFault("Windows ended it")
        return None if self._exit.status < 0 else self._exit

    def _await_end(
        self,
        process: "subprocess.Popen[bytes]",
        job: JobObject,
        limits: ResourceLimits,
        far_end: socket.socket,
    ) -> None:
        with far_end:
            status = process.wait()
            waited_s = 0.0
            while job.pids() and waited_s < _LINGER_S:  # What outlives the main process gets time to finish.
                time.sleep(_LINGER_STEP_S)
                waited_s += 0 if self._frozen_by else _LINGER_STEP_S
            was_starved = status and job.was_denied_memory()
            self._exit = Exit(-1 if self._was_killed else status, limits.memory_bytes if was_starved else 0)
            job.kill()
            while job.pids():
                time.sleep(_LINGER_STEP_S)

    def _limit_memory(self, memory_bytes: int) -> None:
        with self._lock:
            if self._job:
                self._job.limit_memory(memory_bytes)

    def _stop_all(self) -> None:
        for pid in self._job.pids() if self._job else ():
            if pid not in self._suspended:
                with contextlib.suppress(psutil.Error):
                    (process := psutil.Process(pid)).suspend()
                    self._suspended[pid] = process

    def _continue_all(self) -> None:
        while self._suspended:
            with contextlib.suppress(psutil.Error):
                self._suspended.popitem()[1].resume()

    def _list_processes(self) -> tuple[float, list[psutil.Process]]:
        with self._lock:
            cpu_s, pids = (self._job.cpu_seconds(), self._job.pids()) if self._job else (0.0, [])
        processes = []
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                processes.append(psutil.Process(pid))
        return cpu_s, processes

    def _inspect(self, process: psutil.Process, cores: Collection[int]) -> float:
        if cores and not set(process.cpu_affinity()) <= set(cores):
            _pin(process, cores)
        process.ionice(psutil.IOPRIO_VERYLOW)
        return 0.0


def _pin(process: psutil.Process, cores: Collection[int]) -> None:
    with contextlib.suppress(psutil.Error, OSError, ValueError):  # A mask holds only the first 64 cores.
        process.cpu_affinity(list(cores))


def _create_suspended(launch_command: LaunchCommand, process_io: ProcessIO) -> "subprocess.Popen[bytes]":
    environment = dict(launch_command.environment)
    if control.VARIABLE in environment:
        environment[control.VARIABLE] = (
            f"{control.CHILD_OF}{os.getpid()}:{environment[control.VARIABLE].partition(':')[2]}"
        )
    first, *rest = launch_command.command
    program = launch_command.folder / first if os.path.dirname(first) else first
    if not (found := shutil.which(program, path=environment.get("PATH"))):
        raise FileNotFoundError(2, "there is no such program")
    if base := behind_launcher(Path(found)):
        environment["__PYVENV_LAUNCHER__"] = str(found)
        found = base
    handles = [pipes.as_inherited(descriptor) for descriptor in process_io.inherited]
    for handle in handles:
        os.set_handle_inheritable(handle, True)
    with open(process_io.stdin, "rb") as stdin:
        return subprocess.Popen(
            [found, *rest],
            cwd=launch_command.folder,
            env=environment,
            stdin=stdin,
            stdout=process_io.stdout,
            stderr=process_io.stderr,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
            creationflags=_CREATE_SUSPENDED | subprocess.IDLE_PRIORITY_CLASS | subprocess.CREATE_NO_WINDOW,
        )
