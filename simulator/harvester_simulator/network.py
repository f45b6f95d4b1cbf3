"""Provides the fake network, which loses, delays and reorders messages, and can be partitioned."""

from collections.abc import Callable
from random import Random
from typing import TypeVar

from harvester.protocol import codec
from harvester.protocol.messages import Reply, Request
from harvester_simulator.event_loop import SimulatedClock

_Message = TypeVar("_Message", bound=Request | Reply)


class Network:
    def __init__(self, clock: SimulatedClock, rng: Random) -> None:
        self.loss = 0.0
        self.delay_s_max = 0.002
        self.sides: dict[str, int] = {}
        """A node that is not here is on side 0."""
        self.messages = 0
        self.sent_bytes = 0
        self.delay_s_longest = 0.0
        self._clock = clock
        self._rng = rng

    def connects(self, one: str, other: str) -> bool:
        return self.sides.get(one, 0) == self.sides.get(other, 0)

    def carry(
        self,
        source: str,
        target: str,
        message: _Message,
        deliver: Callable[[_Message], object],
        queue_s: float = 0.0,
    ) -> int:
        """Encodes and checks a message as the real wire would, and plans its arrival. Returns its size.

        It first waits for `queue_s` behind the transfers that are on the link.
        """
        frame = codec.encode(codec.UNASKED, message)
        self.messages += 1
        self.sent_bytes += len(frame)
        if self.connects(source, target) and self._rng.random() >= self.loss:
            arrived = codec.decode(frame, Request if isinstance(message, Request) else Reply)
            assert isinstance(arrived, type(message))
            delay_s = queue_s + self.delay_s_max * (0.1 + 0.9 * self._rng.random())
            self.delay_s_longest = max(self.delay_s_longest, delay_s)
            self._clock.after(delay_s, lambda: deliver(arrived))
        return len(frame)
