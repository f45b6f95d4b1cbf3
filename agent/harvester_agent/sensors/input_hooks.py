"""Notices the next input at once on Windows, if pynput is installed."""

import math
import threading

from harvester_agent import clock
from harvester_agent.core.sensor_events import KEYBOARD, Input
from harvester_agent.sensors.base import OnInput

_LISTENER_WARM_UP_S = 0.5


class InputHooks:
    """Listens for keyboard and mouse through pynput, on Windows."""

    costs_the_owner_nothing = False
    """Windows holds each input back until the hooks have run."""

    def __init__(self, on_input: OnInput) -> None:
        self._on_input = on_input
        self._threads: dict[str, threading.Thread] = {}
        self._armed_at = math.inf

    @property
    def is_armed(self) -> bool:
        alive = all(thread.is_alive() for thread in self._threads.values())
        return alive and clock.now() > self._armed_at + _LISTENER_WARM_UP_S

    def arm(self) -> None:
        self._armed_at = math.inf
        threading.Thread(target=self._start, daemon=True).start()  # The import is slow; polls go on.

    def _start(self) -> None:
        try:
            from pynput import keyboard, mouse
        except ImportError:
            return  # It is not installed, so polling stays frequent.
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
        self._on_input(Input(clock.now(), KEYBOARD))
        return False
