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
    # SIGTERM is meant for the command. A handler, unlike SIG_IGN, is not inherited.
    signal.signal(signal.SIGTERM, lambda *_: None)
    place = {"PWD": os.environ["PWD"]} if "PWD" in os.environ else {}
    pipe.reply()
    while True:
        command, variables, folder, joins_streams = pipe.receive()
        with open(os.path.join(pipe.folder, STDIN_FILE), "rb", buffering=0) as stdin:
            start = partial(
                subprocess.Popen,
                env=variables if folder else variables | place,
                cwd=folder or None,
                stdin=stdin,
                stderr=subprocess.STDOUT if joins_streams else None,
            )
            status, used = _run(command, start)
        # What is left running is the supervisor's to wait for and to kill, which it does once we have gone.
        is_last = _may_have_left_processes()
        pipe.reply(status, is_last=is_last, used=used)
        if is_last:
            return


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
    """Returns a command's exit status, and what it has used in the form that a reply takes."""
    if sys.platform == "win32":
        return process.wait(), (0, 0)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return process.returncode, (round(1e6 * (used.ru_utime + used.ru_stime)), peak_bytes)


def _may_have_left_processes() -> bool:
    if sys.platform == "linux":
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return False
    return True
