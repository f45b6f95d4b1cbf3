"""Starts the processes of a step's tasks, signals them, and learns how they end."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

assert sys.platform != "win32"


class Launch(NamedTuple):
    command: Sequence[str]
    variables: Mapping[str, str]
    streams: tuple[int, int, int]
    inherited: Sequence[int]
    """The task keeps these descriptors too, at their present numbers."""


class Tasks:
    """The tasks of one step. Each leads a process group, which sets it apart from the batch script."""

    def __init__(self, folder: str, search_path: str) -> None:
        self.ended: dict[int, int] = {}
        """This has the exit code of each task that has ended, or the negated signal that killed it."""
        self.running: dict[int, int] = {}
        """This has the process id of each of the others."""
        self._folder = folder
        self._search_path = search_path
        self._groups: set[int] = set()

    def start(self, rank: int, launch: Launch) -> None:
        """Forks a task, so no other thread may run yet. It closes the task's descriptors in this process."""
        if (pid := os.fork()) == 0:
            self._become(launch)
        with suppress(OSError):  # The task does the same, and may have been quicker.
            os.setpgid(pid, pid)
        self.running[rank] = pid
        self._groups.add(pid)
        for descriptor in (*launch.streams, *launch.inherited):
            os.close(descriptor)

    def reap(self) -> list[int]:
        """Returns the tasks that have ended since the last call."""
        ranks = []
        for rank, pid in list(self.running.items()):
            reaped, status = os.waitpid(pid, os.WNOHANG)
            if reaped:
                del self.running[rank]
                self.ended[rank] = os.waitstatus_to_exitcode(status)
                ranks.append(rank)
        if ranks:
            self.signal(0)
        return ranks

    def signal(self, number: int) -> None:
        """Signals the tasks and their children. An empty group is forgotten, since its id may be reused."""
        for group in list(self._groups):
            try:
                os.killpg(group, number)
            except (ProcessLookupError, PermissionError):
                self._groups.remove(group)

    def _become(self, launch: Launch) -> NoReturn:
        code = 1
        try:
            os.setpgid(0, 0)
            for number, descriptor in enumerate(launch.streams):
                os.dup2(descriptor, number)
            for descriptor in launch.inherited:
                os.set_inheritable(descriptor, True)
            for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            os.chdir(self._folder)
            variables = {**launch.variables, "SLURM_TASK_PID": str(os.getpid())}
            os.execve(self._locate(launch.command[0]), list(launch.command), variables)
        except OSError as error:
            message = f"slurmstepd: error: execve(): {launch.command[0]}: {error.strerror}\n"
            os.write(2, os.fsencode(message))
            code = error.errno or code
        finally:
            os._exit(code)

    def _locate(self, program: str) -> str:
        """Unlike a shell, Slurm also looks in the working folder, after those on PATH."""
        folders = () if "/" in program else self._search_path.split(os.pathsep)
        paths = (os.path.join(folder, program) for folder in folders)
        return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), program)
