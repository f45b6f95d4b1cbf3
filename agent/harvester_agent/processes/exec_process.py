"""The agent's end of one command of `harvester exec`, which a guest's supervisor starts and kills."""

import contextlib
import marshal
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping

import psutil

from harvester_agent.processes.pipes import readable
from harvester_agent.supervisor import EXEC_STARTED, descendants, restrictions

assert sys.platform == "linux"

_MESSAGE_BYTES = 32
_SHELL_STOPS_S = 2.0
"""A shell that gets no core for this long has its children stopped all the same."""


class ExecProcess:
    """Holds the command's streams, and freezes its processes so that a shell among them notices nothing.

    One thread starts and closes it. The guest's `ProcessTree` does the rest, under its lock.
    """

    def __init__(self, order: Mapping[str, object]) -> None:
        self.entrant: int | None = None
        self.why_killed = ""
        self.terminal: int | None = None
        self.is_freezing = False
        self._has_terminal = order["window"] is not None
        self._was_stopped: dict[int, bool] = {}
        """For each frozen process, this says whether it had been stopped already."""
        self._waits_until = 0.0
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
        """Stops parents first. If that leaves `is_freezing` set, it must soon be called again.

        A shell that saw its child stop would put that in the background. So its children are stopped only
        once it has had a core to stop on, which usually takes a moment.
        """
        if not self._was_stopped:
            self._waits_until = time.monotonic() + _SHELL_STOPS_S
        may_wait = self._has_terminal and time.monotonic() < self._waits_until
        self.is_freezing = False
        pending = self._entrant_if_alive()
        while pending:
            pid = pending.pop()
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                if pid not in self._was_stopped:
                    self._was_stopped[pid] = pid != self.entrant and process.status() == psutil.STATUS_STOPPED
                os.kill(pid, signal.SIGSTOP)
                is_a_shell = may_wait and pid not in self.helpers() and _controls_jobs(pid)
                if is_a_shell and process.status() == psutil.STATUS_RUNNING:
                    self.is_freezing = True
                    continue
            pending += descendants.children(pid)

    def thaw(self) -> None:
        """Continues children first, except for those that were stopped before, as by Ctrl-Z."""
        pids = self._entrant_if_alive() if self._was_stopped and not self.why_killed else []
        for pid in pids:
            pids += descendants.children(pid)
        for pid in reversed(pids):
            if self._was_stopped.get(pid) is False:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGCONT)
        self._was_stopped = {}
        self.is_freezing = False

    def close(self) -> None:
        self._far_ends.close()
        self._own_ends.close()

    def _entrant_if_alive(self) -> list[int]:
        """Once the entrant has gone, another process may have its pid."""
        return [self.entrant] if self.entrant and not readable([self.lifeline], 0) else []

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


def _controls_jobs(pid: int) -> bool:
    return any(os.getpgid(child) != os.getpgid(pid) for child in descendants.children(pid))
