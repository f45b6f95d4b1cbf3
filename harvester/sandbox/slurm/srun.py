"""`srun` inside a job. It runs one job step, and stays until the step's last task has ended."""

import os
import signal
import sys
from collections.abc import Mapping
from contextlib import ExitStack, closing
from itertools import groupby

from harvester.sandbox.slurm import SHELL_VARIABLE, CommandError, options, reservation, task_variables
from harvester.sandbox.slurm.pmi import PmiServer
from harvester.sandbox.slurm.step import Step, plan

assert sys.platform != "win32"

from harvester.sandbox.slurm.open_mpi import OpenMpiServer
from harvester.sandbox.slurm.streams import Streams
from harvester.sandbox.slurm.tasks import Launch, Tasks

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = {*_FORWARDED, signal.SIGCHLD, signal.SIGALRM}
_KILL_AFTER_S = 30
"""Tasks have this long between SIGTERM and SIGKILL, as they do by default in Slurm."""


def run(arguments: list[str], variables: Mapping[str, str]) -> int:
    """Returns the step's exit code."""
    given, command = options.parse(arguments)
    if given.keys() & {"help", "version"} or given.get("mpi") == "list":
        print("This is Harvester's srun. It starts job steps, and serves MPI by pmix and pmi.")
        return 0
    step = plan(given, command, variables)
    if not os.path.isdir(folder := given.get("chdir", ".")):
        raise CommandError(f"couldn't chdir to `{folder}': it is not a folder")
    try:
        return run_step(step, variables)
    except OSError as error:
        raise CommandError(f"Unable to run the step: {error}") from None


def run_step(step: Step, variables: Mapping[str, str]) -> int:
    reserved = reservation.reserve(step, variables)
    shared = task_variables.of_step(step, reserved.step_id, variables)
    search_path = variables.get("PATH", os.defpath)
    tasks = Tasks(step.options.get("chdir", "."), search_path)
    streams = Streams(step)
    # mpirun inherits this mask, so a signal to the whole job does not end it before the tasks.
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # An ignored signal could not be waited for.
    with ExitStack() as cleanup:
        mpi = cleanup.enter_context(closing(_Mpi(len(step.commands), shared | {"PATH": search_path})))
        cleanup.callback(tasks.signal, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        launches = []
        for rank, command in enumerate(step.commands):
            inherited, of_mpi = mpi.connect(rank)
            own = shared | of_mpi | task_variables.of_task(step, reserved.gpus, rank, variables)
            launches.append(Launch(command, own, streams.for_task(rank, own), inherited))
        for rank, launch in enumerate(launches):
            tasks.start(rank, launch)
        streams.start()
        mpi.start()
        watch = _Watch(step, tasks, mpi, is_batch_script=variables[SHELL_VARIABLE] == str(os.getpid()))
        watch.until_all_have_ended()
    streams.finish()
    if watch.cause:
        _report(f"step {shared.get('SLURM_JOB_ID')}.{reserved.step_id} was cancelled: {watch.cause}")
    _report_failures(tasks.ended, variables.get("SLURMD_NODENAME", ""))
    if streams.failure:
        raise CommandError(f"the tasks' output could not be written: {streams.failure.strerror}")
    return watch.exit_code


class _Mpi:
    """Offers a step's tasks both ways of joining their ranks, since nothing tells which they will use."""

    def __init__(self, tasks: int, variables: Mapping[str, str]) -> None:
        self._is_alone = tasks == 1
        self._open_mpi = OpenMpiServer(tasks, variables)
        self._pmi = PmiServer(tasks, on_change=lambda: os.kill(os.getpid(), signal.SIGCHLD))
        self.start = self._pmi.start
        self.task_has_ended = self._open_mpi.task_has_ended
        self.close = self._open_mpi.close

    def connect(self, rank: int) -> tuple[tuple[int, ...], dict[str, str]]:
        """Returns the descriptors and the variables that a task needs."""
        if self._is_alone:  # MPICH needs no server then.
            return (), self._open_mpi.variables[rank]
        descriptor, variables = self._pmi.connect(rank)
        return (descriptor,), variables | self._open_mpi.variables[rank]

    def failure(self, ended: Mapping[int, int]) -> tuple[str, int] | None:
        return self._pmi.failure(ended) or self._open_mpi.failure()


class _Watch:
    """Passes signals on to a step's tasks, and cancels them when one of the step's rules says so."""

    def __init__(self, step: Step, tasks: Tasks, mpi: _Mpi, *, is_batch_script: bool) -> None:
        self.cause = ""
        """This says why the step was cancelled, if it was."""
        self._step = step
        self._tasks = tasks
        self._mpi = mpi
        self._is_batch_script = is_batch_script
        self._elapsed_s = 0
        """This counts a timer's signals. A clock would also count the time for which the job was frozen."""
        self._first_end_s: int | None = None
        self._cancelled_s = 0
        self._mpi_exit_code: int | None = None

    @property
    def exit_code(self) -> int:
        return _worst(self._tasks.ended) if self._mpi_exit_code is None else self._mpi_exit_code

    def until_all_have_ended(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 1, 1)
        while self._tasks.running:
            number, is_from_agent = _next_signal()
            if number == signal.SIGALRM:
                self._elapsed_s += 1
            # The agent signals the tasks itself, unless its signal is meant for the batch script alone.
            elif number in _FORWARDED and (self._is_batch_script or not is_from_agent):
                self._tasks.signal(number)
            self._reap()
            if not self.cause and self._tasks.running and (cause := self._cause_to_cancel()):
                self.cause = cause
                self._cancelled_s = self._elapsed_s
                self._tasks.signal(signal.SIGTERM)
            elif self.cause and self._elapsed_s > self._cancelled_s + _KILL_AFTER_S:
                self._tasks.signal(signal.SIGKILL)

    def _reap(self) -> None:
        for rank in self._tasks.reap():
            if self._first_end_s is None:
                self._first_end_s = self._elapsed_s
            self._mpi.task_has_ended(rank)

    def _cause_to_cancel(self) -> str | None:
        step = self._step
        ended = self._tasks.ended
        if failure := self._mpi.failure(ended):
            cause, code = failure
            self._mpi_exit_code = _worst(ended) or code
            return cause
        if step.has("kill-on-bad-exit") and any(ended.values()):
            return "a task has failed"
        if step.time_limit_s and self._elapsed_s >= step.time_limit_s:
            return "DUE TO TIME LIMIT"
        if (
            step.wait_s
            and self._first_end_s is not None
            and self._elapsed_s > self._first_end_s + step.wait_s
        ):
            return f"the first task ended {step.wait_s} s ago"
        return None


def _next_signal() -> tuple[int, bool]:
    """Waits for a signal. Returns it, and whether it came from outside the job's pid namespace."""
    if sys.platform == "linux":
        received = signal.sigwaitinfo(_AWAITED)
        return received.si_signo, received.si_pid == 0
    return signal.sigwait(_AWAITED), False


def _worst(ended: Mapping[int, int]) -> int:
    """As in Slurm, a death by a signal outranks any exit code."""
    signals = [-code for code in ended.values() if code < 0]
    return 128 + max(signals) if signals else max(ended.values(), default=0)


def _report_failures(ended: Mapping[int, int], node: str) -> None:
    for code, group in groupby(sorted(ended), key=ended.__getitem__):
        first, *others = group
        which = f"tasks {first}-{others[-1]}" if others else f"task {first}"
        if code:
            how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
            _report(f"{node}: {which}: {how}")


def _report(problem: str) -> None:
    print(f"srun: error: {problem}", file=sys.stderr)
