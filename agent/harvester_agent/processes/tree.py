"""Defines the interface to a guest's processes, with the part that is the same on every system."""

import contextlib
import socket
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from harvester.model import Signal
from harvester_agent.core.events import Measured, ResourceUsage
from harvester_agent.isolation.sandbox import LaunchCommand
from harvester_agent.processes.memory import MemoryMeter
from harvester_agent.processes.paging import Pager
from harvester_agent.processes.pipes import readable
from harvester_agent.processes.usage_meter import UsageMeter

if TYPE_CHECKING and sys.platform == "linux":
    from harvester_agent.processes.exec_process import ExecProcess as ExecProcess
else:
    ExecProcess = Any  # Only Linux has that class, and only its annotations are needed here.

_EXEC_ENDS_S = 5.0
_FREEZE_AGAIN_S = 0.001
_EXIT_CODE_MAX = 255
_ENGINE_BYTES_MAX = 1 << 30


def exit_code(status: int) -> tuple[int, str]:
    """Returns the exit code that a shell would show, and a note of anything that the code hides."""
    if status < 0:
        return min(128 - status, _EXIT_CODE_MAX), f"killed by signal {-status}"
    return (status, "") if status <= _EXIT_CODE_MAX else (_EXIT_CODE_MAX, f"its exit code was {status:#x}")


def _is_swollen(engine: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(engine.memory_info().rss > _ENGINE_BYTES_MAX)
    return False


class TreeFault(Exception):
    """Processes could not be started or controlled. That is the machine's fault, and not the job's."""


class ResourceLimits(NamedTuple):
    """The limits that the kernel enforces. They are a backstop, set above those that sampling enforces."""

    threads_max: int
    memory_bytes: int
    cgroups: dict[str, dict[str, str]]
    cores: tuple[int, ...] = ()
    """The processes start pinned to these, if there are any."""
    umask: int = 0o022
    stack_bytes: int = 0
    """On Linux the limit on the stack is raised to this, as far as the agent's hard limit allows."""
    has_low_priority: bool = True
    """Only `harvester verify` turns this off, and on Windows that has no effect."""
    saving_bytes: int = 0
    """While the job is being saved or loaded, its bound on memory is higher by this much."""
    shared_cgroup: tuple[str, dict[str, str]] | None = None
    """One of `cgroups` lies in this group, which all of the agent's guests share. It has these settings."""


class ProcessIO(NamedTuple):
    takeover_pipe: Path
    stdin: Path
    stdout: int
    stderr: int
    inherited: Sequence[int] = ()


class ExecSetting(NamedTuple):
    """What a command of `harvester exec` is given of the job."""

    folder: Path
    variables: Mapping[str, str]
    enter_image: Sequence[str] = ()
    """If the job has a container image, this command enters it. A descriptor's number is added to it."""


class Exit(NamedTuple):
    status: int
    """This is the main process's exit code, or minus its signal."""
    stopped_at_bytes: int
    """If the kernel has stopped a process for its memory, this is how much was in use. Otherwise it is 0."""


class ProcessTree(ABC):
    """All of one guest's processes. They stay frozen until every reason for freezing them has been thawed.

    One thread launches and reaps them, and any thread may do the rest.

    The commands of `harvester exec` are among them, so they are frozen, measured and killed with the job.
    """

    def __init__(self) -> None:
        self.memory = MemoryMeter()
        self.usage = UsageMeter()
        self._has_saved_in_place = False
        """Since the launch, the job's own processes have taken memory in order to save or load it."""
        self._limits = ResourceLimits(0, 0, {})
        self._pager = Pager(())
        self._has_a_copy = False
        self._lock = threading.Lock()
        self._frozen_by: set[str] = set()
        self._changes = 0
        """This counts the freezes and the thaws."""
        self.engine_saves_alone = False
        """The next checkpoint is the engine's, which needs none of the job's processes to run."""
        self._thawed_to_save_from: str | None = None
        """While this is set, the engine runs although the job is frozen for this reason."""
        self._end_socket: socket.socket | None = None
        self._seen: list[psutil.Process] = []
        self.exec_setting: ExecSetting | None = None
        """Commands of `harvester exec` may start only while this is set."""
        self._execs: list[ExecProcess] = []
        self._are_execs_held = False
        self.is_owner_there = False
        """This stays set while the job is thawed for its turn to be saved. The commands get no such turn."""

    @property
    def is_frozen(self) -> bool:
        return bool(self._frozen_by)

    @property
    def are_execs_frozen(self) -> bool:
        return self.is_frozen or self.is_owner_there or self._are_execs_held

    def fileno(self) -> int:
        """Returns a descriptor that becomes readable once the main process has ended."""
        assert self._end_socket is not None
        return self._end_socket.fileno()

    def freeze(self, reason: str) -> None:
        with self._lock:
            self._frozen_by.add(reason)
            self.is_owner_there |= reason == "owner"
            self._stop_all()
            self._stop_all()  # This catches a child that was being born during the first pass.
            self._changes += 1
            self._thawed_to_save_from = None
            is_unfinished = any(process.is_freezing for process in self._execs)
        if is_unfinished and reason == "owner":  # The agent's main thread has other guests to freeze.
            threading.Thread(target=self._finish_freezing_execs, name="freezing", daemon=True).start()
        elif is_unfinished:
            self._finish_freezing_execs()

    def thaw(self, reason: str, *, for_a_turn: bool = False) -> None:
        with self._lock:
            if reason == "owner" and not for_a_turn:
                self.is_owner_there = False
            self._thaw(reason)
            self._settle_execs()

    def thaw_to_save(self, reason: str) -> None:
        """Thaws only the engine if that can save the job by itself, and otherwise all processes."""
        with self._lock:
            if self.engine_saves_alone and self._continue_engine():
                self._thawed_to_save_from = reason
            else:
                self._thaw(reason)

    def thaw_job_too(self) -> None:
        """Completes a `thaw_to_save`, if that still holds, because the job has to run after all."""
        with self._lock:
            if self._thawed_to_save_from:
                self._thaw(self._thawed_to_save_from)

    def freezing_mark(self) -> int | None:
        """Returns a number that stays the same for as long as the processes are left to run, or else None."""
        with self._lock:
            return None if self._frozen_by else self._changes

    def _thaw(self, reason: str) -> None:
        if reason in self._frozen_by:
            self._frozen_by.remove(reason)
            self._changes += 1
            self._thawed_to_save_from = None
            if not self._frozen_by:
                self._continue_all()

    def start_exec(self, process: ExecProcess) -> bool:
        """Starts a command in the sandbox. Returns False if the job is not ready for that just now."""
        return False

    def hold_execs(self, are_held: bool) -> None:
        """Freezes or thaws only the commands. The engine halts the job itself, and knows nothing of them."""
        with self._lock:
            self._are_execs_held = are_held
            self._settle_execs()
        self._finish_freezing_execs()

    def end_execs(self, why: str) -> None:
        """Kills all commands, waits for them, and lets none start until `exec_setting` is set again."""
        with self._lock:
            self.exec_setting = None
            for process in self._execs:
                process.kill(why)
            lifelines = [process.lifeline.dup() for process in self._execs]
        for lifeline in lifelines:
            with lifeline:
                readable([lifeline], _EXEC_ENDS_S)

    def end_exec(self, process: ExecProcess) -> None:
        """Kills one command, waits for it, and forgets it."""
        if process in self._execs:
            process.kill("")
            readable([process.lifeline], _EXEC_ENDS_S)
            with self._lock:
                self._execs.remove(process)

    def _finish_freezing_execs(self) -> None:
        while True:
            with self._lock:
                self._settle_execs()  # This also catches a child that was being born during the last pass.
                if not any(process.is_freezing for process in self._execs):
                    return
            time.sleep(_FREEZE_AGAIN_S)

    def _settle_execs(self) -> None:
        for process in self._execs:
            if self.are_execs_frozen:
                process.freeze()
            else:
                process.thaw()

    def sample(self, memory_limit_bytes: int, cores: Collection[int]) -> tuple[float, ResourceUsage]:
        """Returns cpu seconds and usage. It also freezes or confines any process that has escaped that."""
        with self._lock:
            stands_still = self.is_frozen and not self._thawed_to_save_from
            if stands_still:
                self._stop_all()
        self._pager.review(may_leave=stands_still and self.is_owner_there)
        period = self.usage.period
        cpu_s, processes = self._list_processes()
        self._seen = processes
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                cpu_s += self._inspect(process, cores)
        counted = self._without_engine(processes)
        memory = self.memory.read(counted, memory_limit_bytes)
        self.usage.note_sample(period, cpu_s, memory.used_bytes)
        self.usage.count_ready_threads(self.ready_threads)
        return cpu_s, ResourceUsage(
            memory.own_bytes,
            len(counted),
            saving_bytes=memory.saving_bytes,
            used_bytes=memory.used_bytes,
            measured=self.usage.total,
        )

    def ready_threads(self) -> int:
        """Counts the threads that run or wait only for a core. A system that does not say has many."""
        return 0 if self.is_frozen else psutil.cpu_count() or 1

    def exact_cpu_s(self) -> float | None:
        """Returns the cpu time since the launch, on a system that keeps a running total of it."""
        return None

    def begin_saving(self) -> None:
        """Until `end_saving`, what the processes take does not count against the job."""
        self._has_saved_in_place |= not self.engine_saves_alone
        self.memory.begin_saving(self._without_engine(self._list_processes()[1]))
        self._update_memory_bound()

    def begin_loading(self, saved_bytes: int) -> None:
        """This is `begin_saving` for a job that resumes, and that used this much when it was saved."""
        self._has_saved_in_place = True
        self.memory.begin_loading(saved_bytes)
        self._update_memory_bound()

    def end_saving(self, *, has_forked: bool = False) -> None:
        """Counts the processes' memory against the job again.

        If a copy of the job has been forked, the kernel allows for that until `end_copy`.
        """
        self._has_a_copy |= has_forked
        self.memory.end_saving(self._without_engine(self._list_processes()[1]), has_forked=has_forked)
        self._update_memory_bound()

    def end_copy(self) -> None:
        self._has_a_copy = False
        self._update_memory_bound()

    def _note_launch(self, limits: ResourceLimits) -> None:
        self.memory = MemoryMeter()
        self._limits = limits
        self._pager = Pager(limits.cgroups)
        self._has_a_copy = False
        self._has_saved_in_place = False

    def _note_gone(self, cpu_s: float, largest_bytes: int, ended: Exit | None) -> None:
        """Takes the kernel's account of the cpu time, and of the most that any one process has held."""
        own_bytes = 0 if self._has_saved_in_place else largest_bytes
        self.usage.end_launch(Measured(cpu_s, max(own_bytes, ended.stopped_at_bytes if ended else 0)))

    def _update_memory_bound(self) -> None:
        extra_bytes = self._limits.saving_bytes if self.memory.is_saving or self._has_a_copy else 0
        self._limit_memory(self._limits.memory_bytes + self.memory.residue_bytes + extra_bytes)

    def _without_engine(self, processes: list[psutil.Process]) -> list[psutil.Process]:
        """Leaves out the engine, unless an image has made it take more than it should ever need."""
        engines = self._engines_pids()
        return [process for process in processes if process.pid not in engines or _is_swollen(process)]

    def _engines_pids(self) -> Sequence[int]:
        """Returns the process that stands for the job and then the engine, once there is an engine."""
        return ()

    def _continue_engine(self) -> bool:
        """Returns whether there is an engine to be continued."""
        return False

    def list_pids(self) -> list[int]:
        return [process.pid for process in self._list_processes()[1]]

    def pids(self) -> list[int]:
        """Returns the processes that the last `sample` saw."""
        return [process.pid for process in self._seen]

    @abstractmethod
    def move_to(self, cores: Collection[int]) -> None:
        """Pins every process that the last `sample` saw to these cores, and to all of them."""

    def expecting_launch(self) -> contextlib.AbstractContextManager[None]:
        """Gets ready for a launch, which the body may make on this same thread, so that it is quicker."""
        return contextlib.nullcontext()

    @abstractmethod
    def launch(
        self, launch_command: LaunchCommand, process_io: ProcessIO, limits: ResourceLimits
    ) -> None: ...

    @abstractmethod
    def signal_main(self, name: str) -> bool:
        """Signals the main process, or its engine. Returns False if this system has no signals."""

    @abstractmethod
    def signal_job(self, wanted: Signal) -> None:
        """Sends a user's signal to the job's own processes. It does nothing on a system with no signals."""

    @abstractmethod
    def terminate(self) -> None:
        """Sends SIGTERM to each of the job's processes. If none of them would notice, this is `kill`."""

    @abstractmethod
    def kill(self) -> None:
        """Kills every process, and returns at once. `reap` waits for them."""

    @abstractmethod
    def reap(self) -> Exit | None:
        """Waits until no process is left. Returns None if the agent killed them."""

    @abstractmethod
    def _limit_memory(self, memory_bytes: int) -> None:
        """Sets the bound that the kernel enforces, where there is one."""

    @abstractmethod
    def _stop_all(self) -> None: ...

    @abstractmethod
    def _continue_all(self) -> None: ...

    @abstractmethod
    def _list_processes(self) -> tuple[float, list[psutil.Process]]:
        """Returns the cpu seconds that `_inspect` will not count, and the processes."""

    @abstractmethod
    def _inspect(self, process: psutil.Process, cores: Collection[int]) -> float:
        """Keeps a process to its priority and its cores, and returns its CPU seconds."""
