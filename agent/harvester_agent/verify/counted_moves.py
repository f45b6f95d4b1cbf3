"""Spreads moves over the safe points of a Python script, and makes them.

Counting safe points slows a script, so only the first so many are counted. A script that goes on for long
after those is moved by the clock instead.
"""

import time
from dataclasses import dataclass

from harvester_agent.verify.local_runner import LocalAttempt, LocalRunner, MigrationTrace, Observer, RunResult

_POINTS_COUNTED_MAX = 500_000
_LONG_S = 0.5
_SHARE_OF_TIME = 0.8
"""Moves are spread over only this much of a run, since runs vary and the last move must fall inside it."""
_REFUSALS_MAX = 2
_AGAIN_AFTER_S = 1.0


@dataclass
class RunLength:
    points: int = 0
    uncounted_s: float = 0.0
    """The script ran for this long after its last counted safe point."""
    keeps_state: bool = False
    """The script calls `harvester.state()`."""


def measure(runner: LocalRunner) -> tuple[RunResult, RunLength]:
    """Runs the script without moving it, and counts its safe points."""
    counter = _Counter()
    return runner.run_to_end(counter, MigrationTrace()), counter.length


def move_about(runner: LocalRunner, length: RunLength, moves: int) -> tuple[RunResult, MigrationTrace]:
    if length.uncounted_s > _LONG_S:
        result, trace = _Mover(length, moves, _SHARE_OF_TIME * length.uncounted_s / moves).run(runner)
        if trace.moves == moves or trace.refusal or trace.failure:
            return result, trace
    return _Mover(length, moves, 0).run(runner)


class _Counter(Observer):
    count_to = _POINTS_COUNTED_MAX

    def __init__(self) -> None:
        self.length = RunLength()
        self._stopped_counting_at: float | None = None

    def on_ready(self, attempt: LocalAttempt, *, is_transparent: bool) -> None:
        if not is_transparent:  # The script has declared its state, so only its own safe points count.
            self.length = RunLength(keeps_state=True)
            self._stopped_counting_at = None

    def on_count(self, points: int) -> bool:
        now = time.monotonic()
        self._stopped_counting_at = self._stopped_counting_at or now
        self.length.points = points
        self.length.uncounted_s = now - self._stopped_counting_at
        return False


class _Mover(Observer):
    """Moves a script at even steps of safe points or, with `interval_s`, of time after the first move."""

    def __init__(self, length: RunLength, moves: int, interval_s: float) -> None:
        self.uses_frames = not length.keeps_state
        self._points = length.points
        self._moves = moves
        self._interval_s = interval_s
        self._trace = MigrationTrace()
        self._passed_before = 0
        """Earlier attempts have passed this many safe points."""
        self._passed = 0
        self._refusals = 0

    def run(self, runner: LocalRunner) -> tuple[RunResult, MigrationTrace]:
        self.count_to = self._next_count(0)
        return runner.run_to_end(self, self._trace), self._trace

    def on_saved(self) -> None:
        # A script that resumes from its frames meets the same safe point again.
        self._passed_before += self._passed - 1 if self.uses_frames else self._passed
        self._passed = 0
        self.count_to = self._next_count(self._trace.moves + 1)

    def on_ready(self, attempt: LocalAttempt, *, is_transparent: bool) -> None:
        if self._interval_s and 0 < self._trace.moves < self._moves:
            attempt.ask_to_save_in(self._interval_s)

    def on_count(self, points: int) -> bool:
        is_due = not self._passed and points == self.count_to
        self._passed = points
        return is_due

    def on_refusal(self, attempt: LocalAttempt, why: str) -> None:
        self._trace.refusal = why
        self._refusals += 1
        if self._refusals < _REFUSALS_MAX:
            attempt.ask_to_save_in(max(self._interval_s, _AGAIN_AFTER_S))

    def _next_count(self, done: int) -> int:
        if done == self._moves or (self._interval_s and done):
            return 0
        return max(1, self._points * (done + 1) // (self._moves + 1) - self._passed_before)
