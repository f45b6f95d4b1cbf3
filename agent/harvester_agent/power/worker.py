"""Carries out the core's decisions about sleep on a thread of its own, so that none delays a freeze."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial

from harvester.host import wake_on_lan
from harvester.model.power import WiredInterface
from harvester_agent.power import Power

_LOOK_EVERY_S = 0.25
_RETRY_S = 30.0
"""The system may have refused a request, or may not have been there yet."""

_log = logging.getLogger(__name__)


class PowerWorker:
    def __init__(self, system: Power) -> None:
        self._system = system
        self._keeps_awake = False
        self._delays_sleep = False
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="power", daemon=True).start()

    def hold(self, *, keeps_awake: bool, delays_sleep: bool) -> None:
        if (keeps_awake, delays_sleep) != (self._keeps_awake, self._delays_sleep):
            self._keeps_awake = keeps_awake
            self._delays_sleep = delays_sleep
            self._calls.put(None)

    def suspend(self) -> None:
        self._calls.put(self._suspend)

    def wake(self, neighbour: WiredInterface) -> None:
        self._calls.put(partial(wake_on_lan.wake, neighbour))

    def close(self) -> None:
        self._system.close()

    def _run(self) -> None:
        is_held = False
        while True:
            try:
                call = self._calls.get(timeout=_LOOK_EVERY_S if is_held else _RETRY_S)
            except queue.Empty:
                call = None
            is_held = self._keeps_awake
            self._system.keep_awake(is_held)
            self._system.delay_sleep(self._delays_sleep)
            if call:
                call()

    def _suspend(self) -> None:
        _log.info("going back to sleep, as the pool no longer needs this machine")
        try:
            self._system.suspend()
        except OSError as error:
            _log.warning("could not go back to sleep: %s", error)
