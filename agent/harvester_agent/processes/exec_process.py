"""The agent's end of one command of `harvester exec`, which a guest's supervisor starts and kills."""

import contextlib
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping

import psutil

from harvester_agent.supervisor import EXEC_STARTED, descendants, restrictions

assert sys.platform == "linux"

_MESSAGE_BYTES = 32
_SHELL_STOPS_S = 0.01
"""Freezing waits at most this long for a shell to stop before it stops the shell's children."""
_SHELL_LOOK_S = 0.0003


class ExecProcess:
    """Holds the command's streams, and freezes its processes so that a shell among them notices nothing.

    One thread starts and closes it. The guest's `ProcessTree` does the rest, under its lock.
    """

    def __init__(self, order: Mapping[str, object]) -> None:
        self.entrant: int | None = None
        self.why_killed = ""
        self.terminal: int | None = None
        self._has_terminal = order["window"] is not None
        self._stopped_by_user: set[int] | None = None
        """This is None unless the processes are frozen."""
        self._far_ends = contextlib.ExitStack()
        self._own_ends = contextlib.ExitStack()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.lifeline, lifelines_end = self._socket_pair()
            self.channel, channels_end = self._socket_pair()
            order_file = self._sent(restrictions.file_in_memory(marshal.dumps(order)))  # type: ignore[arg-type]
            stdins_end, stdin = os.pipe()
            self._sent(stdins_end)
            self.stdin = self._own_ends.enter_context(open(stdin, "wb", buffering=0))
            os.set_blocking(stdin, False)
            self.stdout, stdouts_end = self._output_pipe()
            self.stderr, stderrs_end = self._output_pipe()
            self._first_descriptors = lifelines_end, channels_end, order_file
            self._streams = stdins_end, stdouts_end, stderrs_end
            on_failure.pop_all()

    def request(self, supervisor: socket.socket, guest: int) -> None:
        """Asks the supervisor for the command. `guest` is the folder in /proc of the process to be joined."""
        descriptors = [*self._first_descriptors, guest, *self._streams]
        socket.send_fds(supervisor, [b"!"], descriptors)
        self._far_ends.close()

    def read_entrant(self) -> int | None:
        message = self._receive()[0]
        return int(message) if message else None

    def let_start(self) -> None:
        with contextlib.suppress(OSError):
            self.channel.send(b"!")

    def read_news(self) -> bytes:
        """Returns `EXEC_STARTED`, the exit code in digits, or nothing if no process is left to say more."""
        message, descriptors = self._receive()
        if message == EXEC_STARTED and descriptors:
            self.terminal = self._kept(descriptors[0])
        return message

    def kill(self, why: str) -> None:
        """Returns at once. `lifeline` becomes readable when no process is left."""
        self.why_killed = self.why_killed or why
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)
            self.channel.shutdown(socket.SHUT_WR)  # An entrant that awaits leave to start now ends.

    def helpers(self) -> list[int]:
        """Returns the entrant and the reaper."""
        return [self.entrant, *descendants.children(self.entrant)] if self.entrant else []

    def freeze(self) -> None:
        """Stops parents first. A shell that saw its child stop would put that in the background."""
        is_first_pass = self._stopped_by_user is None
        stopped_by_user = self._stopped_by_user or set()
        self._stopped_by_user = stopped_by_user
        deadline = time.monotonic() + _SHELL_STOPS_S
        for pid, depth in self._walk():
            with contextlib.suppress(OSError, psutil.Error):
                is_the_users = is_first_pass and depth >= 2
                if is_the_users and _is_stopped(pid):
                    stopped_by_user.add(pid)
                os.kill(pid, signal.SIGSTOP)
                if is_the_users and self._has_terminal and _controls_jobs(pid):
                    while not _is_stopped(pid) and time.monotonic() < deadline:
                        time.sleep(_SHELL_LOOK_S)

    def thaw(self) -> None:
        """Continues children first, except for those that were stopped before, as by Ctrl-Z."""
        if self._stopped_by_user is None or self.why_killed:
            return
        for pid, _ in reversed(list(self._walk())):
            if pid not in self._stopped_by_user:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGCONT)
        self._stopped_by_user = None

    def close(self) -> None:
        self._far_ends.close()
        self._own_ends.close()

    def _walk(self) -> Iterator[tuple[int, int]]:
        """Yields each process with its depth, and only afterwards looks for its children."""
        with contextlib.suppress(BlockingIOError):
            if not self.lifeline.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                return  # The entrant has gone, and another process may have its pid.
        pending = [(self.entrant, 0)] if self.entrant else []
        while pending:
            pid, depth = pending.pop()
            yield pid, depth
            pending += ((child, depth + 1) for child in descendants.children(pid))

    def _receive(self) -> tuple[bytes, list[int]]:
        try:
            return socket.recv_fds(self.channel, _MESSAGE_BYTES, 1)[:2]
        except ConnectionResetError:
            return b"", []

    def _socket_pair(self) -> tuple[socket.socket, int]:
        own, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return self._own_ends.enter_context(own), self._far_ends.enter_context(far).fileno()

    def _output_pipe(self) -> tuple[int, int]:
        reader, writer = os.pipe()
        return self._kept(reader), self._sent(writer)

    def _kept(self, descriptor: int) -> int:
        os.set_blocking(descriptor, False)
        os.set_inheritable(descriptor, False)
        self._own_ends.callback(os.close, descriptor)
        return descriptor

    def _sent(self, descriptor: int) -> int:
        self._far_ends.callback(os.close, descriptor)
        return descriptor


def _is_stopped(pid: int) -> bool:
    return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)


def _controls_jobs(pid: int) -> bool:
    return any(os.getpgid(child) != os.getpgid(pid) for child in descendants.children(pid))
