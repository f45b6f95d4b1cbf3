"""Decides when the machine is sampled: often while it has guests, and seldom while the agent rests.

With no guest there is nobody to freeze, and the only urgent decision is whether to admit one. So a resting
agent's sensors keep no timers of their own. They look just before each sample, and whoever is about to decide
something asks for a fresh sample first.
"""

import math
import threading
import time
from collections.abc import Callable

from harvester_agent import allocator, clock
from harvester_agent.core.events import Sampled
from harvester_agent.sensors.manager import SensorManager

_CLOSE_PERIOD_S = 0.25
_CLOSE_PERIOD_S_MAX = 1.0
_SAMPLING_SHARE = 0.02
"""Sampling takes at most this share of the time, so with many guests samples come less often."""
_REST_PERIOD_S_MAX = 20.0
"""The core takes 30 s without a sample for a fault."""
_SAMPLES_IN_A_QUIET_TIME_MIN = 3
_RELEASE_AFTER_S = 2.0
"""Free memory is kept for this long after the last guest, since another often follows."""
_FRESH_S = 2.0
_REFRESH_S_MAX = 4.0


class SamplingLoop:
    """Samples on a thread of its own, so that measuring a large guest never delays a freeze."""

    def __init__(
        self, sensors: SensorManager, sample: Callable[[], Sampled], after_each: Callable[[], None]
    ) -> None:
        """`sample` takes a sample and posts it. `after_each` does the work that nobody need wait for."""
        self._sensors = sensors
        self._sample = sample
        self._after_each = after_each
        self._has_guests = False
        self._must_stay_alert = False
        self._is_wanted = threading.Event()
        self._has_sampled = threading.Condition()
        self._sampled_at = -math.inf
        self._release_at = math.inf

    def start(self, on_failure: Callable[[], None]) -> None:
        threading.Thread(target=self._run, args=(on_failure,), name="sampler", daemon=True).start()

    def set_pace(self, *, has_guests: bool, must_stay_alert: bool) -> None:
        was_at_ease = not (self._has_guests or self._must_stay_alert)
        has_first_guest = has_guests and not self._has_guests
        if self._has_guests and not has_guests:
            self._release_at = clock.now() + _RELEASE_AFTER_S
        self._has_guests = has_guests
        self._must_stay_alert = must_stay_alert
        if has_first_guest or (was_at_ease and must_stay_alert):
            self._is_wanted.set()

    def sample_soon(self) -> None:
        self._is_wanted.set()

    def refresh(self) -> bool:
        """Sees to it that the last sample is recent, and returns False if a new one does not come in time."""
        fresh_after = clock.now() - _FRESH_S
        if not self._sensors.is_resting or self._sampled_at > fresh_after:
            return True
        with self._has_sampled:
            self._is_wanted.set()
            return self._has_sampled.wait_for(lambda: self._sampled_at > fresh_after, _REFRESH_S_MAX)

    def _run(self, on_failure: Callable[[], None]) -> None:
        took_s = 0.0
        try:
            while True:
                self._wait(took_s)
                self._is_wanted.clear()
                if self._sensors.is_resting:
                    self._sensors.look()
                began = clock.now()
                sample = self._sample()
                with self._has_sampled:
                    self._sampled_at = clock.now()
                    self._has_sampled.notify_all()
                took_s = self._sampled_at - began
                self._sensors.rest(self._may_rest_after(sample))
                self._after_each()
                self._release_memory_if_due()
        finally:
            on_failure()

    def _wait(self, took_s: float) -> None:
        if not self._has_guests:
            period_s = self._rest_period_s if self._sensors.is_resting else self._sensors.period_s
            self._is_wanted.wait(max(period_s, _CLOSE_PERIOD_S))
        if self._has_guests:
            time.sleep(min(max(_CLOSE_PERIOD_S, took_s / _SAMPLING_SHARE), _CLOSE_PERIOD_S_MAX))

    def _release_memory_if_due(self) -> None:
        if not self._has_guests and clock.now() >= self._release_at:
            self._release_at = math.inf
            allocator.release_free_memory()

    @property
    def _rest_period_s(self) -> float:
        return min(_REST_PERIOD_S_MAX, self._sensors.idle_after_s / _SAMPLES_IN_A_QUIET_TIME_MIN)

    def _may_rest_after(self, sample: Sampled) -> bool:
        """A machine that is in trouble keeps the usual pace, so that it lends again soon after that ends."""
        is_short = sample.disk_is_short or sample.memory_is_short
        is_in_trouble = is_short or any(sensor.trouble for sensor in sample.sensors)
        is_needed = self._has_guests or self._must_stay_alert
        return not (is_needed or is_in_trouble) and self._rest_period_s > 2 * self._sensors.period_s
