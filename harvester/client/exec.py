"""Joins this process's standard streams, or its terminal, to a command that runs inside a job."""

import contextlib
import os
import queue
import select
import signal
import sys
import threading
from collections.abc import Iterator

from harvester.client.streams import JobSocket
from harvester.errors import HarvesterError
from harvester.host import terminal
from harvester.model.streams import Terminal
from harvester.protocol.exec_frames import (
    DATA_BYTES_MAX,
    INPUT_BYTES_AHEAD,
    NUMBER,
    WINDOW,
    FrameSocket,
    Kind,
    unpack,
)

STDIN = 0
_USUAL_WINDOW = 24, 80
_END_OF_FILE_KEY = b"\x04"
_EXIT_CODE_MAX = 255


def is_in_foreground() -> bool:
    """Says whether standard input is a terminal that this process may read and put in raw mode."""
    if sys.platform == "win32":
        return False
    try:
        return os.tcgetpgrp(STDIN) == os.getpgrp()
    except OSError:
        return os.isatty(STDIN)  # It is not the controlling terminal, so it has no foreground.


def describe_terminal() -> Terminal:
    kind = os.environ.get("TERM", "")
    is_usable = 0 < len(kind) <= 64 and kind.isascii() and kind.isprintable()
    return Terminal(kind if is_usable else "xterm", _window())


def attach(job_socket: JobSocket, *, has_terminal: bool) -> int:
    """Carries input and output until the command has ended, and returns its exit code."""
    frames = FrameSocket(job_socket.socket)
    keyboard = _Keyboard(is_used=has_terminal and is_in_foreground())
    sender = _Sender(frames, has_terminal=has_terminal)
    try:
        for kind, data in _received(frames, job_socket):
            match kind:
                case Kind.STDOUT:
                    terminal.write(terminal.STDOUT, data)
                case Kind.STDERR:
                    terminal.write(terminal.STDERR, data)
                case Kind.TAKEN:
                    sender.note_taken(*unpack(NUMBER, data))
                case Kind.RUNNING:
                    keyboard.make_raw()
                    sender.start()
                case Kind.WAITING:
                    keyboard.restore()  # So that Ctrl-C reaches this process.
                    _start_new_line(has_terminal)
                    terminal.notice(f"{data.decode(errors='replace')}; Ctrl-C gives up")
                case Kind.EXITED:
                    return min(*unpack(NUMBER, data), _EXIT_CODE_MAX)
                case Kind.FAILED:
                    raise HarvesterError(data.decode(errors="replace"))
    except HarvesterError:
        keyboard.restore()
        _start_new_line(has_terminal)
        raise
    finally:
        keyboard.restore()
    raise AssertionError


def _received(frames: FrameSocket, job_socket: JobSocket) -> Iterator[tuple[Kind, bytes]]:
    while True:
        try:
            batch = frames.receive()
        except ConnectionError:
            raise HarvesterError(f"the command was killed, because {job_socket.why_it_ended()}") from None
        yield from batch


def _start_new_line(has_terminal: bool) -> None:
    """A notice must not follow a prompt on its line."""
    if has_terminal and terminal.bytes_written[terminal.STDOUT] and os.isatty(terminal.STDERR):
        terminal.write(terminal.STDERR, b"\n")


def _read_stdin() -> bytes:
    while True:
        try:
            return os.read(STDIN, DATA_BYTES_MAX)
        except BlockingIOError:  # Whoever shares the stream has made it non-blocking.
            select.select([STDIN], [], [])


def _window() -> tuple[int, int]:
    for descriptor in (STDIN, terminal.STDOUT, terminal.STDERR):
        with contextlib.suppress(OSError):
            size = os.get_terminal_size(descriptor)
            if size.lines and size.columns:
                return size.lines, size.columns
    return _USUAL_WINDOW


class _Keyboard:
    """Puts the user's terminal in raw mode, in which every key goes to the command, and takes it out."""

    def __init__(self, *, is_used: bool) -> None:
        self._is_used = is_used
        self._undo = contextlib.ExitStack()

    def make_raw(self) -> None:
        if sys.platform != "win32" and self._is_used:
            import termios
            import tty

            self._undo.enter_context(contextlib.suppress(termios.error))  # The terminal may have gone.
            self._undo.callback(termios.tcsetattr, STDIN, termios.TCSANOW, termios.tcgetattr(STDIN))
            self._undo.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            tty.setraw(STDIN, termios.TCSANOW)

    def restore(self) -> None:
        self._undo.close()


class _Sender:
    """Sends input and the window's size on threads of its own, so that output never waits for either."""

    def __init__(self, frames: FrameSocket, *, has_terminal: bool) -> None:
        self._frames = frames
        self._has_terminal = has_terminal
        self._outgoing: queue.SimpleQueue[tuple[Kind, bytes]] = queue.SimpleQueue()
        self._taken: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._has_started = False

    def start(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        if sys.platform != "win32":
            signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # In the background, the input simply ends.
            if self._has_terminal:
                signal.signal(signal.SIGWINCH, self._note_window)
                self._note_window()
        for work in (self._send, self._read_input):
            threading.Thread(target=work, name="input", daemon=True).start()

    def note_taken(self, count: int) -> None:
        self._taken.put(count)

    def _note_window(self, *_: object) -> None:
        self._outgoing.put((Kind.RESIZED, WINDOW.pack(*_window())))

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._frames.send(*self._outgoing.get())

    def _read_input(self) -> None:
        room = INPUT_BYTES_AHEAD
        with contextlib.suppress(OSError):
            while data := _read_stdin():
                self._outgoing.put((Kind.INPUT, data))
                room -= len(data)
                while room < DATA_BYTES_MAX or not self._taken.empty():
                    room += self._taken.get()
        self._outgoing.put((Kind.INPUT, _END_OF_FILE_KEY if self._has_terminal else b""))
