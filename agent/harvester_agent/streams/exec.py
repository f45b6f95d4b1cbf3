"""Serves `harvester exec`: runs a command in a job's sandbox, and carries its input and output."""

import contextlib
import os
import select
import socket
import sys
import termios
import threading
import time
from collections.abc import Callable

from harvester.errors import HarvesterError
from harvester.model.streams import Exec
from harvester.protocol.exec_frames import (
    DATA_BYTES_MAX,
    INPUT_BYTES_AHEAD,
    NUMBER,
    WINDOW,
    FrameSocket,
    Kind,
    unpack,
)
from harvester_agent.processes import priority
from harvester_agent.processes.tree import ProcessTree
from harvester_agent.runner import exec_launch
from harvester_agent.supervisor import EXEC_STARTED

assert sys.platform == "linux"

from harvester_agent.processes.exec_process import ExecProcess

_LOOK_S = 0.1
_TRY_AGAIN_S = 0.02
_SILENT_WAIT_S = 1.0
_LAST_OUTPUT_S = 0.5
"""What the command leaves running, such as a `tee`, has this long to close the output before it is killed."""
_LAST_READS_MAX = 32
_FROZEN = "the job is frozen for its machine's owner, so the command waits until it is thawed"
_GONE = "the job has ended or left its machine"
_NOT_READY = "the job is starting, being saved or leaving, so the command waits"


def connect(target: Exec, tree: ProcessTree, is_over: Callable[[], bool]) -> socket.socket:
    """Returns a socket that carries the command's frames. `is_over` says whether the attempt has ended."""
    near, far = socket.socketpair()

    def serve() -> None:
        priority.lower_this_thread()
        with far, contextlib.suppress(OSError):
            user = FrameSocket(far)
            try:
                _Session(target, tree, is_over, user).run()
            except ConnectionError:
                return
            except (HarvesterError, OSError) as error:
                user.send(Kind.FAILED, str(error).encode(errors="replace"))
            far.shutdown(socket.SHUT_WR)
            while far.recv(DATA_BYTES_MAX):  # Closing with input unread would reset the socket.
                pass

    threading.Thread(target=serve, name="exec", daemon=True).start()
    return near


class _Session:
    """Takes one command from waiting for the job until its last frame."""

    def __init__(
        self, target: Exec, tree: ProcessTree, is_over: Callable[[], bool], user: FrameSocket
    ) -> None:
        self._target = target
        self._tree = tree
        self._is_over = is_over
        self._user = user
        self._window = target.terminal.window if target.terminal else None
        self._input = bytearray()
        self._has_all_input = False
        self._input_to: int | None = None
        self._outputs: dict[int, Kind] = {}
        self._terminal: int | None = None
        self._told: str | None = None

    def run(self) -> None:
        process = self._start()
        try:
            self._outputs = {process.stdout: Kind.STDOUT, process.stderr: Kind.STDERR}
            code = self._await_exit_code(process)
            deadline = time.monotonic() + _LAST_OUTPUT_S
            while code is not None and self._outputs and time.monotonic() < deadline:
                self._carry(_LOOK_S)
            self._tree.end_exec(process)
            for _ in range(_LAST_READS_MAX):
                for output in list(self._outputs):
                    self._pass_output(output)
        finally:
            self._tree.end_exec(process)
            process.close()
        if code is None:
            raise HarvesterError(f"the command was killed, because {process.why_killed or _GONE}")
        self._user.send(Kind.EXITED, NUMBER.pack(code))

    def _start(self) -> ExecProcess:
        tell_at = time.monotonic() + _SILENT_WAIT_S
        while not self._is_over():
            if process := self._try_to_start():
                return process
            if self._tree.is_owner_there:
                self._tell(_FROZEN)
            elif time.monotonic() > tell_at:
                self._tell(_NOT_READY)
            self._carry(_LOOK_S if self._told else _TRY_AGAIN_S)
        raise HarvesterError(f"the command did not run, because {_GONE}")

    def _try_to_start(self) -> ExecProcess | None:
        if not (setting := self._tree.exec_setting) or self._tree.are_execs_frozen:
            return None
        process = ExecProcess(exec_launch.order(self._target, self._window, setting))
        with contextlib.ExitStack() as unless_started:
            unless_started.callback(process.close)
            unless_started.callback(self._tree.end_exec, process)
            if not self._tree.start_exec(process):
                return None
            unless_started.pop_all()
        return process

    def _await_exit_code(self, process: ExecProcess) -> int | None:
        has_started = False
        while True:
            if self._carry(_LOOK_S, process.channel.fileno()):
                if (news := process.read_news()) != EXEC_STARTED:
                    self._input_to = None
                    return int(news) if news.isdigit() else None
                has_started = True
                self._connect_input(process)
            if self._has_all_input and not self._input and self._input_to not in (None, self._terminal):
                self._input_to = None
                process.stdin.close()
            if self._tree.is_owner_there:
                self._tell(_FROZEN)
            elif has_started:
                self._tell("")

    def _connect_input(self, process: ExecProcess) -> None:
        self._terminal = process.terminal
        self._input_to = process.stdin.fileno() if self._terminal is None else self._terminal
        if self._terminal is not None:
            self._outputs[self._terminal] = Kind.STDOUT
            self._resize()

    def _tell(self, why_waiting: str) -> None:
        if why_waiting != self._told:
            self._told = why_waiting
            self._user.send(Kind.WAITING if why_waiting else Kind.RUNNING, why_waiting.encode())

    def _carry(self, timeout_s: float, *watched: int) -> bool:
        """Passes on what is ready, and returns whether a watched descriptor is readable."""
        events = dict.fromkeys((self._user.fileno(), *self._outputs, *watched), select.POLLIN)
        if self._input and self._input_to is not None:
            events[self._input_to] = events.get(self._input_to, 0) | select.POLLOUT
        poller = select.poll()
        for descriptor, mask in events.items():
            poller.register(descriptor, mask)
        ready = dict(poller.poll(1000 * timeout_s))
        if self._user.fileno() in ready:
            self._hear_user()
        if self._input and self._input_to is not None and self._input_to in ready:
            self._pass_input(self._input_to)
        for output in ready.keys() & self._outputs.keys():
            self._pass_output(output)
        return not ready.keys().isdisjoint(watched)

    def _hear_user(self) -> None:
        for kind, data in self._user.receive():
            if kind is Kind.RESIZED:
                rows, columns = unpack(WINDOW, data)
                self._window = (rows, columns) if self._window else None
                self._resize()
            elif kind is Kind.INPUT and len(self._input) + len(data) <= INPUT_BYTES_AHEAD:
                self._input += data
                self._has_all_input = not data
            else:
                raise HarvesterError("the stream holds a frame that was not expected")

    def _resize(self) -> None:
        if self._terminal is not None and self._window:
            with contextlib.suppress(termios.error):
                termios.tcsetwinsize(self._terminal, self._window)

    def _pass_input(self, descriptor: int) -> None:
        try:
            count = os.write(descriptor, self._input)
        except BlockingIOError:
            return
        except OSError:
            self._input_to = None  # The command has closed its input.
            return
        del self._input[:count]
        self._user.send(Kind.TAKEN, NUMBER.pack(count))

    def _pass_output(self, descriptor: int) -> None:
        try:
            data = os.read(descriptor, DATA_BYTES_MAX)
        except BlockingIOError:
            return
        except OSError:
            data = b""  # A terminal that no process holds gives an error instead of an end.
        if data:
            self._user.send(self._outputs[descriptor], data)
        else:
            del self._outputs[descriptor]
