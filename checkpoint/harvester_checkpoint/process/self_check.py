"""Tries each feature of the kernel and of the sandbox that the engine cannot do without."""

import os
import signal
import socket
import sys

assert sys.platform == "linux"

from harvester_checkpoint.process import namespaces
from harvester_checkpoint.process.kernel import ptrace
from harvester_checkpoint.process.kernel.calls import Shared, is_shared

_CHOSEN_PID = 100
_SO_BUF_LOCK = 72
"""This came with Linux 5.14, and is the newest feature that the engine needs."""


def main() -> None:
    """Exits with 0 if all is well, and otherwise with a traceback whose last line names the cause."""
    namespaces.enter(with_own_network=True)
    if init := os.fork():
        os._exit(os.waitstatus_to_exitcode(os.waitpid(init, 0)[1]))
    namespaces.mount_proc()
    namespaces.continue_clocks(0, 0)
    namespaces.choose_next_pid(_CHOSEN_PID)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    if os.fork() == 0:
        signal.pause()
    ptrace.seize(_CHOSEN_PID)
    ptrace.await_stop(_CHOSEN_PID)
    ptrace.rseq_registration(_CHOSEN_PID)
    ptrace.xstate(_CHOSEN_PID)
    is_shared(Shared.FILE, os.getpid(), _CHOSEN_PID, 1, 1)
    os.stat(f"/proc/{_CHOSEN_PID}/timers")
    socket.socket(socket.AF_UNIX).getsockopt(socket.SOL_SOCKET, _SO_BUF_LOCK)
    os._exit(0)
