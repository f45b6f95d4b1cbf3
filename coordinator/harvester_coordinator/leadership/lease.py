"""Decides when a coordinator asks for the lease, renews it, and must stop acting. It does no I/O.

The database grants the lease for `LEASE_S` by its own clock. The holder counts a little less than that on
its own clock, from the moment at which it *asked*. So it stops before a successor can start, and no two
clocks are ever compared.
"""

import math
from enum import Enum, auto

LEASE_S = 8.0
_MARGIN_S = 1.0
_STUCK_S = 60.0
"""A leader whose loop has not turned for this long lets the lease lapse, since a standby may do better."""
_FIRST_TURN_S = 300.0
"""A new leader has longer for its first turn, before which it loads the whole site."""


class Phase(Enum):
    STANDBY = auto()
    LEADER = auto()
    DEPOSED = auto()
    """This is final. What the coordinator has in memory may be out of date, so it must start afresh."""


class Answer(Enum):
    """What came of asking the database to grant or renew the lease."""

    GRANTED = auto()
    REFUSED = auto()
    NONE = auto()


_TRANSITIONS = {
    (Phase.STANDBY, Answer.GRANTED): Phase.LEADER,
    (Phase.LEADER, Answer.REFUSED): Phase.DEPOSED,
}
_ASK_EVERY_S = {Phase.STANDBY: 0.25, Phase.LEADER: 1.0, Phase.DEPOSED: math.inf}


class Lease:
    """One coordinator's view of the lease. `now` is from a clock that goes on while the process is paused."""

    def __init__(self) -> None:
        self.lapses_at = math.inf
        self._phase = Phase.STANDBY
        self._asked_at = -math.inf
        self._stuck_at = math.inf

    def phase(self, now: float) -> Phase:
        return Phase.DEPOSED if now >= self.lapses_at else self._phase

    def wait_s(self, now: float) -> float:
        """Returns how long it is until the database should be asked again."""
        return max(0.0, self._asked_at + _ASK_EVERY_S[self._phase] - now)

    def begin_asking(self, now: float) -> bool:
        """Returns whether to ask the database now. If so, `note_answer` must follow."""
        self._asked_at = now
        return self.phase(now) is not Phase.DEPOSED and now < self._stuck_at

    def note_answer(self, answer: Answer, now: float) -> None:
        """A renewal that comes after the lease has lapsed here does not revive it."""
        phase = self.phase(now)
        self._phase = _TRANSITIONS.get((phase, answer), phase)
        if self._phase is Phase.LEADER and answer is Answer.GRANTED:
            self.lapses_at = self._asked_at + LEASE_S - _MARGIN_S
            if phase is Phase.STANDBY:
                self._stuck_at = now + _FIRST_TURN_S

    def note_turn(self, now: float) -> None:
        """Notes that the coordinator's loop has gone round once more."""
        self._stuck_at = now + _STUCK_S
