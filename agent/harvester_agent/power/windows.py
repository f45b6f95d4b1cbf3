"""Handles sleep and shutdown on Windows, which announces them only to a window. Ours is never shown."""

import ctypes
import sys
import threading
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_ssize_t, c_uint32, c_void_p, c_wchar_p

from harvester_agent.core import events
from harvester_agent.core.events import Event

assert sys.platform == "win32"

from harvester.host.win32 import checked, kernel32

_CLOSE = 0x10
_END_SESSION = 0x16
_POWER_BROADCAST = 0x218
_SUSPEND = 4
_RESUME = 0x12
_CONTINUOUS = 0x80000000
_SYSTEM_REQUIRED = 1
_FIRST_TO_BE_TOLD = 0x3FF
_SUSPEND_S = 2.0
"""Windows waits only this long before it suspends."""

_Procedure = ctypes.WINFUNCTYPE(c_ssize_t, c_void_p, c_uint32, c_size_t, c_ssize_t)
_user32 = ctypes.WinDLL("user32", use_last_error=True)
_by_default = _Procedure(("DefWindowProcW", _user32))


class _WindowClass(ctypes.Structure):
    _fields_ = (
        ("style", c_uint32),
        ("procedure", _Procedure),
        ("extra_bytes", c_int * 2),
        ("handles", c_void_p * 5),
        ("name", c_wchar_p),
    )


class WindowsPower:
    def __init__(self, post: Callable[[Event], None]) -> None:
        self._post = post
        self._is_awake = False
        self._may_sleep = threading.Event()
        self._closed = threading.Event()
        kernel32.SetProcessShutdownParameters(_FIRST_TO_BE_TOLD, 0)  # The agent is told before its guests.
        threading.Thread(target=self._listen, name="window", daemon=True).start()

    def keep_awake(self, is_wanted: bool) -> None:
        if is_wanted != self._is_awake:
            self._is_awake = is_wanted
            kernel32.SetThreadExecutionState(c_uint32(_CONTINUOUS | (_SYSTEM_REQUIRED if is_wanted else 0)))

    def delay_sleep(self, is_wanted: bool) -> None:
        if is_wanted:
            self._may_sleep.clear()
        else:
            self._may_sleep.set()

    def suspend(self) -> None:
        """Does nothing, since Windows starts its own timer again whenever the last request ends."""

    def close(self) -> None:
        self._closed.set()

    def _listen(self) -> None:
        kind = _WindowClass(procedure=_Procedure(self._hear), name="HarvesterAgent")
        checked(_user32.RegisterClassW(ctypes.byref(kind)))
        checked(_user32.CreateWindowExW(0, kind.name, "Harvester", 0, 0, 0, 0, 0, None, None, None, None))
        message = ctypes.create_string_buffer(64)
        while _user32.GetMessageW(message, None, 0, 0) > 0:
            _user32.DispatchMessageW(message)

    def _hear(self, window: int, message: int, first: int, second: int) -> int:
        if message == _CLOSE or (message == _END_SESSION and first):
            self._post(events.Stopping())
            self._closed.wait()  # Windows may end the process as soon as this returns.
            return 0
        if (message, first) == (_POWER_BROADCAST, _SUSPEND):
            self._post(events.Sleeping())
            self._may_sleep.wait(_SUSPEND_S)
        elif (message, first) == (_POWER_BROADCAST, _RESUME):
            self._post(events.Woke())
        return int(_by_default(window, message, first, second))
