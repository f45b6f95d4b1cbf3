"""The agent's end of one command of `harvester exec`, which a guest's supervisor starts and kills."""

import contextlib
import marshal
import os
import socket
import sys
from collections.abc import Mapping

from harvester_agent.processes.pipes import readable
from harvester_agent.supervisor import EXEC_STARTED, descendants, restrictions

assert sys.platform == "linux"

from harvester_agent.processes.exec_freezer import ExecFreezer

_MESSAGE_BYTES = 32


class ExecProcess:
    """Holds the command's streams, and its two sockets to the supervisor's side.

    `channel` carries the messages that `supervisor/exec_start.py` describes. Shutting `lifeline` down has the
    command killed, and it becomes readable when no process is left.

    One thread starts and closes it. The guest's `ProcessTree` does the rest, under its lock.
    """

    def __init__(self, order: Mapping[str, object]) -> None:
        self.entrant: int | None = None
        """This is the pid of the supervisor's child from which all of the command's processes descend."""
        self.why_killed = ""
        self.terminal: int | None = None
        self._freezer = ExecFreezer(has_terminal=order["window"] is not None)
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

    @property
    def is_freezing(self) -> bool:
        """Says whether `freeze` has left something undone, and must soon be called again."""
        return self._freezer.is_unfinished

    def freeze(self) -> None:
        self._freezer.freeze(self._entrant_if_alive())

    def thaw(self) -> None:
        self._freezer.thaw(None if self.why_killed else self._entrant_if_alive())

    def close(self) -> None:
        self._far_ends.close()
        self._own_ends.close()

    def _entrant_if_alive(self) -> int | None:
        """Once the entrant has gone, another process may have its pid."""
        return None if readable([self.lifeline], 0) else self.entrant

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
