"""Keyboard and mouse under X11: the server's idle counter, and pynput where it is installed, for speed."""

import math
import os
import threading
from importlib.util import find_spec
from typing import Any

from harvester_agent import clock
from harvester_agent.core.events import Input
from harvester_agent.sensors.sensor import Blind, OnInput

_KIND = "the keyboard or mouse"
_COUNTER_JITTER_S = 0.01
_LISTENER_WARM_UP_S = 0.5


class X11Sensor:
    def __init__(self, name: str, on_input: OnInput, *, listen: bool) -> None:
        self.name = name
        self._on_input = on_input
        self._listeners = _Listeners(on_input) if listen and find_spec("pynput") else None
        self._display: Any = None
        self._last_input_at = -math.inf
        self._was_close = False

    def poll(self, closely: bool) -> bool:
        asked_at = clock.now()  # Taken first, so that a slow answer cannot pass for new input.
        input_at = asked_at - self._idle_s()
        if input_at > self._last_input_at + _COUNTER_JITTER_S:
            self._last_input_at = input_at
            self._on_input(Input(input_at, _KIND))
        if self._listeners and closely and not self._was_close:
            self._listeners.arm()
        self._was_close = closely
        return not (self._listeners and self._listeners.are_armed)

    def _idle_s(self) -> float:
        display, self._display = self._display or _connect(), None
        idle_ms = display.screen().root.screensaver_query_info().idle
        self._display = display  # After an error it stays unset, and the next poll connects afresh.
        return float(idle_ms) / 1000


class _Listeners:
    """Each ends at its first event, so the agent neither sees nor spends time on the owner's typing."""

    def __init__(self, on_input: OnInput) -> None:
        self._on_input = on_input
        self._threads: dict[str, threading.Thread] = {}
        self._armed_at = math.inf

    @property
    def are_armed(self) -> bool:
        # A listener whose server has died still says that it is running.
        alive = all(thread.is_alive() for thread in self._threads.values())
        return alive and clock.now() > self._armed_at + _LISTENER_WARM_UP_S

    def arm(self) -> None:
        self._armed_at = math.inf
        threading.Thread(target=self._start, daemon=True).start()  # The import is slow; polls go on.

    def _start(self) -> None:
        try:
            from pynput import keyboard, mouse
        except ImportError:
            return  # It cannot use this display, so polling stays frequent.
        fresh = {
            "keyboard": keyboard.Listener(on_press=self._notice, on_release=self._notice),
            "mouse": mouse.Listener(on_move=self._notice, on_click=self._notice, on_scroll=self._notice),
        }
        for device, listener in fresh.items():
            if device not in self._threads or not self._threads[device].is_alive():
                listener.start()
                self._threads[device] = listener
        self._armed_at = clock.now()

    def _notice(self, *_: object) -> bool:
        self._on_input(Input(clock.now(), _KIND))
        return False


def _connect() -> Any:
    if os.environ.get("WAYLAND_DISPLAY") or os.environ.get("XDG_SESSION_TYPE") == "wayland":
        raise Blind("this is a Wayland desktop, where X sees only some of the input")
    if not os.environ.get("DISPLAY"):
        raise Blind("DISPLAY is not set")
    from Xlib.display import Display

    display = Display()
    if display.has_extension("XWAYLAND") or not display.has_extension("MIT-SCREEN-SAVER"):
        display.close()
        raise Blind("this X server has no idle counter that sees all input")
    return display
