"""Runs an array's commands, one after another."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

from harvester.sandbox.workers import STDIN_FILE
from harvester.sandbox.workers.agent_pipe import AgentPipe

_PR_SET_CHILD_SUBREAPER = 36
_CANNOT_START = 127


def main() -> None:
    pipe = AgentPipe()
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        _keep_descriptors_from_commands()
    # SIGTERM is meant for the command. A handler, unlike SIG_IGN, is not inherited.
    signal.signal(signal.SIGTERM, lambda *_: None)
    place = {"PWD": os.environ["PWD"]} if "PWD" in os.environ else {}
    stdin_path = os.path.join(pipe.folder, STDIN_FILE)
    pipe.reply()
    while True:
        command, variables, folder, joins_streams = pipe.receive()
        if not folder:
            variables |= place
        if not (folder or joins_streams) and (pid := _spawn(command, variables, stdin_path)):
            status, used = _reap(pid)
        else:
            with open(stdin_path, "rb", buffering=0) as stdin:
                stderr = subprocess.STDOUT if joins_streams else None
                start = partial(
                    subprocess.Popen, env=variables, cwd=folder or None, stdin=stdin, stderr=stderr
                )
                status, used = _run(command, start)
        # What is left running is the supervisor's to wait for and to kill, which it does once we have gone.
        is_last = _may_have_left_processes()
        pipe.reply(status, is_last=is_last, used=used)
        if is_last:
            return


def _keep_descriptors_from_commands() -> None:
    """Does once what `subprocess` does for each command, and `_spawn` does not."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            with suppress(OSError):  # One of them was the listing's own.
                os.set_inheritable(descriptor, False)


def _spawn(command: list[str], variables: dict[str, str], stdin_path: str) -> int | None:
    """Starts a command at half the cost of `subprocess`. Returns None to leave an unusual case to that."""
    if sys.platform == "linux":
        name = command[0]
        folders = [""] if "/" in name else variables.get("PATH", os.defpath).split(":")
        for program in (f"{folder}/{name}" if folder else name for folder in folders):
            if os.access(program, os.X_OK):
                stdin = (os.POSIX_SPAWN_OPEN, 0, stdin_path, os.O_RDONLY, 0)
                ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
                with suppress(OSError):
                    return os.posix_spawn(
                        program, command, variables, file_actions=[stdin], setsigdef=ignored_by_python
                    )
                break
    return None


def _run(command: list[str], start: "partial[subprocess.Popen[str]]") -> tuple[int, tuple[int, int]]:
    try:
        return _wait_for(start(command))
    except OSError as error:
        # A shell runs a script that has no `#!`, and knows the usual exit codes. An image may have none.
        if sys.platform != "win32" and os.path.exists("/bin/sh"):
            in_a_shell = ["/bin/sh", "-c", 'exec "$@"', "harvester", *command]
            with suppress(OSError):  # Its folder may be what is missing.
                return _wait_for(start(in_a_shell))
        print(f"harvester: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr, flush=True)
        return _CANNOT_START, (0, 0)


def _wait_for(process: "subprocess.Popen[str]") -> tuple[int, tuple[int, int]]:
    if sys.platform == "win32":
        return process.wait(), (0, 0)
    process.returncode, used = _reap(process.pid)
    return process.returncode, used


def _reap(pid: int) -> tuple[int, tuple[int, int]]:
    """Returns a command's exit status, and what it has used in the form that a reply takes."""
    if sys.platform == "win32":
        raise NotImplementedError("Windows has no wait4")
    _, status, used = os.wait4(pid, 0)
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return os.waitstatus_to_exitcode(status), (round(1e6 * (used.ru_utime + used.ru_stime)), peak_bytes)


def _may_have_left_processes() -> bool:
    if sys.platform == "linux":
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
    return True
