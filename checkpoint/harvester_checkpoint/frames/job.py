"""Manages a process that can be saved by its frames: its start, the agent's requests, and its end.

Until a checkpoint is asked for, none of this runs between the job's own lines.
"""

from __future__ import annotations

import _signal
import _thread
import atexit
import os
import sys
import time

from harvester_checkpoint import control, runtime
from harvester_checkpoint.frames import clocks
from harvester_checkpoint.frames.journal import Journal
from harvester_checkpoint.frames.libraries.imports import Imports
from harvester_checkpoint.runtime import agent_channel, descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from harvester_checkpoint.frames.attempts import SafePointSearch

_RESUME_SCRIPT = os.path.join(os.path.dirname(__file__), "resume_script.py")
_COMPILED = (".so", ".pyd")
_LOOK_S = 0.05

current: Job | None = None


def attach() -> None:
    global current
    if (to_agent := agent_channel.to_agent()) is None or not to_agent.config.frames:
        return
    is_resuming = os.path.abspath(sys.argv[0]) == os.path.abspath(_RESUME_SCRIPT)
    if is_resuming:
        clocks.take_over()
    elif _keeps_state(sys.argv[0]):
        return
    current = Job(to_agent)
    if not is_resuming:
        current.listen()
        to_agent.say(control.WATCHING)


def _keeps_state(script: str) -> bool:
    """Returns whether the script calls `harvester.state`.

    If this misses a call, that call itself takes over.
    """
    try:
        with open(script, "rb") as file:
            source = file.read()
        if b"harvester.state(" not in source:
            return False
        import ast

        calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
        return any(ast.unparse(call.func) == "harvester.state" for call in calls)
    except (OSError, SyntaxError, ValueError):
        return False


class Job:
    """Watches imports from the start, and traces the job's lines while a checkpoint is wanted."""

    def __init__(self, to_agent: agent_channel.AgentChannel) -> None:
        self.channel = to_agent
        self.process = os.getpid()
        self.temporary = to_agent.config.temporary
        self.folders = to_agent.config.work + os.sep, to_agent.config.home + os.sep, self.temporary + os.sep
        self.first_descriptors = descriptors.all_open()
        self.own_threads: list[int] = []
        self.bottom: FrameType | None = None
        """In a resumed job, this is the frame of `resume_script`, below the job's own frames."""
        self.imports = Imports(self.owns)
        self.journal = Journal(self.imports)
        self._search: SafePointSearch | None = None
        self._passed = 0
        self._is_saving = False
        self._is_listening = False
        self._is_asked = False
        self.may_fork = False
        atexit.register(self._end)  # It is registered first, so that it runs last.
        runtime.before_state.append(self._hand_over_to_state)
        self.journal.start()
        self.imports.watch()

    def owns(self, file: str) -> bool:
        """Returns whether a file is the job's own code, and not a library's."""
        return (
            file.startswith(self.folders[0]) and not file.endswith(_COMPILED) and "site-packages" not in file
        )

    def listen(self) -> None:
        self._is_listening = True
        if sys.platform == "win32":
            self.own_threads.append(_thread.start_new_thread(self._poll, ()))
        else:
            _signal.signal(getattr(_signal, control.SIGNAL), self.on_signal)
            _signal.siginterrupt(getattr(_signal, control.SIGNAL), False)
        if self.channel.config.count_to:
            self._trace(None)
        self.on_signal(0, None)  # It may have come before there was a handler.

    def on_signal(self, _: int, frame: FrameType | None) -> None:
        if self._is_listening and os.getpid() == self.process and self._take_flag():
            self._is_asked = True
            self._trace(frame)

    def _poll(self) -> None:
        """Watches the flag from a thread, since Windows has no signals, and has the main thread act on it."""
        import ctypes

        def on_main_thread(_: object) -> int:
            self.on_signal(0, sys._getframe())
            return 0

        look = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(on_main_thread)
        while self._is_listening:
            time.sleep(_LOOK_S)
            with open(self.channel.flag, "rb") as flag:
                if flag.read(1) != b"\0":
                    ctypes.pythonapi["Py_AddPendingCall"](look, None)

    def _take_flag(self) -> bool:
        with open(self.channel.flag, "r+b", buffering=0) as flag:
            if wish := flag.read(1)[0]:
                self.may_fork = wish == control.MAY_FORK
                flag.seek(0)
                flag.write(b"\0")
        return bool(wish)

    def _trace(self, frame: FrameType | None) -> None:
        if sys.gettrace() not in (None, self._on_call) or sys.getprofile():
            self._answer(control.REFUSED, "a debugger or a profiler is tracing it; run it without")
            return
        while frame is not None:
            frame.f_trace = self._on_call(frame, "call", None)
            frame = frame.f_back
        sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        return self._on_line if self.owns(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> None:
        if event != "line":
            return
        self._passed += 1
        if self._passed == self.channel.config.count_to and os.getpid() == self.process:
            self.channel.say(control.COUNTED, str(self._passed))
            self._is_asked = self._take_flag()
            if not self._is_asked:
                sys.settrace(None)
        if self._is_asked:
            self._try_to_save(frame)

    def _try_to_save(self, frame: FrameType) -> None:
        if os.getpid() != self.process:
            sys.settrace(None)
        elif not self.imports.depth:
            self._search = self._search or self._begin_search()
            if self._search and (outcome := self._search.try_at(frame)):
                self._answer(*outcome)
            elif self._is_saving and os.getpid() == self.process:
                self._is_saving = False
                self.channel.say(control.POSTPONED)

    def begin_saving(self) -> None:
        """Tells the agent that what this try takes from now on is not the job's own doing."""
        if not self._is_saving:
            self.channel.say(control.SAVING)
            self._is_saving = True

    def _begin_search(self) -> SafePointSearch | None:
        try:
            self.begin_saving()
            runtime.check_python()
            with self.imports.for_ourselves():
                from harvester_checkpoint.frames.attempts import SafePointSearch
        except RecursionError:
            return None
        except Exception as error:  # This Python may lack `ctypes`, say.
            self._answer(control.REFUSED, f"saving failed with {error!r}")
            return None
        return SafePointSearch(self)

    def _answer(self, word: str, why: str, paused_s: float = 0) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        self._search = None
        self._is_asked = False
        self._is_saving = False
        if self.channel.config.count_to:
            self.channel.say(control.COUNTED, str(self._passed))
        self.channel.say(word, why, paused_s)

    def _hand_over_to_state(self) -> None:
        """Stops watching because the job has called `harvester.state()`, which inherits any open request."""
        if self._is_asked:
            with open(self.channel.flag, "r+b") as flag:
                flag.write(bytes([control.SAVE_IN_PLACE]))
        self._stop_watching()

    def _stop_watching(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(None)
        self._is_listening = False
        self._is_asked = False
        self.imports.stop()
        self.journal.stop()

    def _end(self) -> None:
        if self._is_listening and os.getpid() == self.process:
            if self._search and self._search.reason:
                self._answer(control.REFUSED, self._search.reason)
            elif self.channel.config.count_to:
                self.channel.say(control.COUNTED, str(self._passed))
            if (error := getattr(sys, "last_value", None)) is not None:
                self.channel.say(control.RAISED, self._describe(error))
        self._stop_watching()

    def _describe(self, error: BaseException) -> str:
        where = ""
        entry = error.__traceback__
        while entry is not None:
            if self.owns(file := entry.tb_frame.f_code.co_filename):
                where = f" at {file.removeprefix(self.folders[0])} line {entry.tb_lineno}"
            entry = entry.tb_next
        return type(error).__name__ + where
