"""Makes a sensor from an idle counter and, for speed, a listener that notices the next input at once."""

import math
from collections.abc import Callable
from typing import Protocol

from harvester_agent import clock
from harvester_agent.core.sensor_events import KEYBOARD, Input
from harvester_agent.sensors.base import OnInput

_COUNTER_JITTER_S = 0.01
_AWAY_AFTER_S = 10.0


class InputListener(Protocol):
    """Waits for one input.

    It ends at the first, so that nothing sees or spends time on the owner's typing.
    """

    costs_the_owner_nothing: bool
    """Such a listener also waits while there is no guest, so that the pool hears of a return at once."""

    @property
    def is_armed(self) -> bool: ...

    def arm(self) -> None:
        """Starts to listen, and returns at once."""


class CounterSensor:
    def __init__(
        self,
        name: str,
        on_input: OnInput,
        idle_s: Callable[[], float],
        input_listener: InputListener | None = None,
    ) -> None:
        self.name = name
        self._on_input = on_input
        self._idle_s = idle_s
        self._input_listener = input_listener
        self._last_input_at = -math.inf
        self._was_close = False
        self._has_armed = False

    def poll(self, closely: bool) -> bool:
        listener = self._input_listener
        # If it is armed before the counter is read, no input can fall between the two.
        was_armed = listener is not None and listener.is_armed
        asked_at = clock.now()  # It is read first, so that a slow answer cannot pass for new input.
        idle_s = self._idle_s()
        if (input_at := asked_at - idle_s) > self._last_input_at + _COUNTER_JITTER_S:
            self._last_input_at = input_at
            self._on_input(Input(input_at, KEYBOARD))
            self._has_armed = False
        if closely and not self._was_close:
            self._has_armed = False
        self._was_close = closely
        if listener is None:
            return True
        is_wanted = closely or (listener.costs_the_owner_nothing and idle_s > _AWAY_AFTER_S)
        if is_wanted and not self._has_armed:
            listener.arm()
            self._has_armed = True
        return not was_armed
