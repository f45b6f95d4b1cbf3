"""Gives the coordinator's link to a few long transfers at a time, so that each ends as early as it can.

Forty transfers that share a link equally all end together, at the last possible moment. Taken in turn, the
first ends at once and the median in half of that time.

A transfer needs no permission to start: it runs until it is told to pause. So nothing here is stored, and a
coordinator that is down or has restarted holds nobody up.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto

from harvester.model import AttemptKey
from harvester.protocol.messages import LAST_UPLOADS_S, TransferProgress

_SMALL_BYTES = 4 << 20
"""A transfer with no more than this left has sent it already, so it is neither paused nor counted."""
_STALLED_S = 5.0
"""A transfer that has not advanced for this long may keep trying, but the next one starts beside it."""
_STARVED_S = 3600.0
"""A transfer that began this long ago goes before all younger ones, unless their machine is stopping."""
_MEASURING_S = 6.0
_BETWEEN_TRIALS_S = 60.0
_GAIN_MIN = 1.5
_WIDTH_MAX = 64


class Urgency(IntEnum):
    """Transfers go in this order. Of those that are equally urgent, the shortest goes first."""

    LAST_CHANCE = auto()
    """The machine is about to stop or to sleep."""
    AWAITED = auto()
    """A machine is waiting for the job, a job for its room, or a user for its result."""
    STRANDED = auto()
    """The job has stopped, and has nowhere to go."""
    PRECAUTION = auto()
    """The job is running."""


@dataclass
class Flow:
    """One long transfer, as its agent last reported it."""

    machine: str
    progress: TransferProgress
    began_at: float
    advanced_at: float
    """The transfer last advanced, or was let go on, at this time."""
    is_paused: bool = False
    bytes_per_s: float = math.inf
    """This was its speed when it last ran. It is unknown until the second report."""

    def ends_within(self, seconds: float) -> bool:
        return self.progress.left_bytes <= self.bytes_per_s * seconds


class TransferQueue:
    """Orders the transfers in one direction.

    One transfer fills the link only if its desktop is as fast as the coordinator. So while transfers wait,
    the queue now and then tries twice as many at once, and keeps that *width* if it has raised their speed.
    """

    def __init__(self) -> None:
        self.flows: dict[AttemptKey, Flow] = {}
        self.width = 1
        self._measuring_since = math.inf
        self._measured_bytes = 0
        self._speed_before_trial: float | None = None
        self._next_trial_at = -math.inf

    @property
    def is_congested(self) -> bool:
        return any(flow.is_paused for flow in self.flows.values())

    def note(self, key: AttemptKey, machine: str, progress: TransferProgress, now: float) -> None:
        flow = self.flows.setdefault(key, Flow(machine, progress, began_at=now, advanced_at=now))
        if progress != flow.progress:
            new_bytes = max(0, progress.moved_bytes - flow.progress.moved_bytes)
            self._measured_bytes += new_bytes
            if now > flow.advanced_at and not flow.is_paused:
                flow.bytes_per_s = new_bytes / (now - flow.advanced_at)
            flow.progress = progress
            flow.advanced_at = now

    def is_paused(self, key: AttemptKey) -> bool:
        return key in self.flows and self.flows[key].is_paused

    def review(self, urgency_of: Callable[[AttemptKey, str], Urgency | None], now: float) -> list[str]:
        """Decides which transfers pause, and returns the machines that must be told.

        `urgency_of` gets an attempt and its machine, and returns None if their transfer is over.
        """
        places = {}
        stopping = set()
        for key, flow in list(self.flows.items()):
            if (urgency := urgency_of(key, flow.machine)) is None:
                del self.flows[key]
            else:
                starved_since = flow.began_at if now >= flow.began_at + _STARVED_S else math.inf
                if urgency is Urgency.LAST_CHANCE:
                    stopping.add(key)
                places[key] = key not in stopping, starved_since, urgency, flow.progress.left_bytes
        self._adapt_width(now)
        free = self.width
        changed = []
        for key in sorted(places, key=places.__getitem__):
            flow = self.flows[key]
            has_stalled = not flow.is_paused and now >= flow.advanced_at + _STALLED_S
            needs_a_turn = flow.progress.left_bytes > _SMALL_BYTES and not has_stalled
            is_in_time = key in stopping and flow.ends_within(LAST_UPLOADS_S)
            must_pause = needs_a_turn and free <= 0 and not is_in_time
            if needs_a_turn and not must_pause:
                free -= 1
            if must_pause != flow.is_paused:
                flow.is_paused = must_pause
                flow.advanced_at = now
                changed.append(flow.machine)
        return changed

    def _adapt_width(self, now: float) -> None:
        if not self.flows:
            self.width = 1
            self._speed_before_trial = None
            self._next_trial_at = -math.inf
        is_congested = self.is_congested
        if not is_congested and self._speed_before_trial is None:
            self._measuring_since = math.inf
        elif self._measuring_since == math.inf:
            self._begin_measuring(now)
        elif now >= self._measuring_since + _MEASURING_S:
            speed = self._measured_bytes / (now - self._measuring_since)
            self._begin_measuring(now)
            before = self._speed_before_trial
            self._speed_before_trial = None
            if before is not None and speed <= _GAIN_MIN * before:
                self.width //= 2
                self._next_trial_at = now + _BETWEEN_TRIALS_S
            elif is_congested and now >= self._next_trial_at and self.width < _WIDTH_MAX:
                self.width *= 2
                self._speed_before_trial = speed

    def _begin_measuring(self, now: float) -> None:
        self._measuring_since = now
        self._measured_bytes = 0
