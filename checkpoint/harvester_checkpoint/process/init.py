"""Runs as the job's init: starts or resumes the job, reaps its orphans, and saves it when the agent asks.

Every job waits for this module's imports, so it has only the few that it cannot do without.
"""

import _signal
import os
import sys

assert sys.platform == "linux"

from harvester_checkpoint import control, image_root
from harvester_checkpoint.process import namespaces, plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from harvester_checkpoint.process.saver import Saver

_REQUEST = getattr(_signal, control.SIGNAL)
_ANY_KIND_OF_CHILD = 0x40000000
_KILLED_BY_SIGNAL = 128
_CANNOT_RUN = 126
_AWAIT_EXIT_CODE = 'read code && exit "$code"; printf "%s" "$0"; read answer <&3'
"""This script passes on the job's exit code. If none comes, it tells the agent and waits to be killed."""


def main(channel: str) -> None:
    """Takes the control pipes and folder, as `IN:OUT:FOLDER`."""
    answers, messages, folder = channel.split(":", 2)
    pipes = int(answers), int(messages)
    with open(os.path.join(folder, plan.FILE_NAME), "rb") as file:
        job_plan = plan.Plan.decode(file.read())
    _signal.pthread_sigmask(_signal.SIG_BLOCK, (_signal.SIGCHLD, _REQUEST))
    # An init does not get signals that it has no handler for.
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
    try:
        namespaces.enter(with_own_network=not job_plan.has_network)
        exit_codes, report = os.pipe()
        if os.fork():
            _await_exit_code(exit_codes, *pipes)
        os.close(exit_codes)
        machines_root = _enter_image() if job_plan.has_image else None
        namespaces.mount_proc()
        namespaces.call_this_process(b"init")
        namespaces.bind(job_plan.mounts)
    except OSError as error:
        os.write(pipes[1], control.message(control.BROKEN, str(error)))
        os.read(pipes[0], 1)
        return
    Init(job_plan, pipes, folder, report, machines_root).run()
    os._exit(0)


def _enter_image() -> int:
    """Returns a descriptor of the root that init has left."""
    machines_root = os.open("/", os.O_PATH)
    image_root.enter()
    return machines_root


def _import_saver_from(machines_root: int) -> None:
    """Leaves the image, which lacks this Python, for as long as it takes to import the rest of the engine."""
    images_root = os.open("/", os.O_PATH)
    try:
        os.chroot(f"/proc/self/fd/{machines_root}")
        __import__("harvester_checkpoint.process.saver")
    finally:
        os.chroot(f"/proc/self/fd/{images_root}")
        os.close(images_root)
    sys.path.clear()  # No later import may find a module of the image's.


def _await_exit_code(exit_codes: int, answers: int, messages: int) -> None:
    """Replaces this process, which is outside the new namespaces, by a shell that takes far less memory.

    The sandbox reports the job's end when this process ends. Init goes on while any process is left.
    """
    for number in _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGCHLD}:
        _signal.signal(number, _signal.SIG_IGN)  # The job may signal its whole process group.
    os.dup2(exit_codes, 0)
    os.dup2(messages, 1)
    os.dup2(answers, 3)
    last_words = control.message(control.BROKEN, "it was killed").decode()
    os.execve("/bin/sh", ["sh", "-c", _AWAIT_EXIT_CODE, last_words], {})


class Init:
    def __init__(
        self, job_plan: plan.Plan, pipes: tuple[int, int], folder: str, report: int, machines_root: int | None
    ) -> None:
        self._plan = job_plan
        self._pipes = pipes
        self._folder = folder
        self._report = report
        self._machines_root = machines_root
        self._saver: Saver | None = None
        self._has_main = True

    def run(self) -> None:
        """Returns when no process is left."""
        if self._plan.is_trial:
            self._get_saver()
        if self._plan.is_resuming:
            self._get_saver().resume()
        elif os.fork() == 0:
            self._become_job()
        elif self._plan.is_trial:
            os.write(self._pipes[1], control.message(control.STARTED))
        woken_by = _REQUEST  # The agent may have asked before there was an init to be signalled.
        while self._reap():
            if woken_by == _REQUEST and (request := self._take_request()):
                self._get_saver().serve(request)
                woken_by = _signal.SIGCHLD  # Halting the job has used up any such signal.
            else:
                woken_by = _signal.sigwait((_signal.SIGCHLD, _REQUEST))

    def _take_request(self) -> int:
        with open(os.path.join(self._folder, control.FLAG_FILE), "r+b", buffering=0) as flag:
            if request := os.pread(flag.fileno(), 1, control.ENGINES_FLAG)[0]:
                os.pwrite(flag.fileno(), b"\0", control.ENGINES_FLAG)
        return request

    def _become_job(self) -> None:
        try:
            namespaces.drop_capabilities()
            for number in (_signal.SIGPIPE, _signal.SIGXFSZ):  # Python ignores these.
                _signal.signal(number, _signal.SIG_DFL)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
            os.chdir(self._plan.folder or ".")
            if self._plan.has_image:
                os._exit(image_root.execute(self._plan.command, self._plan.variables))
            os.execve(self._plan.command[0], self._plan.command, self._plan.variables)
        except OSError as error:
            os.write(2, f"harvester: cannot run the job: {error.strerror}\n".encode())
        finally:
            os._exit(_CANNOT_RUN)

    def _get_saver(self) -> "Saver":
        if self._saver is None:
            if self._machines_root is not None:
                _import_saver_from(self._machines_root)
            from harvester_checkpoint.process.saver import Saver

            self._saver = Saver(self._plan, self._pipes, self._folder, self._note_end)
        return self._saver

    def _reap(self) -> bool:
        """Collects the processes that have ended, and returns whether any is left."""
        try:
            while (found := os.waitpid(-1, os.WNOHANG | _ANY_KIND_OF_CHILD))[0]:
                if os.WIFSTOPPED(found[1]):
                    self._get_saver().let_go(*found)
                else:
                    self._note_end(*found)
        except ChildProcessError:
            return False
        return True

    def _note_end(self, pid: int, wait_status: int) -> None:
        if pid == plan.MAIN_PID and self._has_main:
            self._has_main = False
            code = os.waitstatus_to_exitcode(wait_status)
            os.write(self._report, b"%d\n" % (code if code >= 0 else _KILLED_BY_SIGNAL - code))
