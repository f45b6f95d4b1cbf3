"""Moves a job by the clock, for the methods that can save it at any instant."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from harvester_agent.core.events import CheckpointStats
from harvester_agent.verify.local_runner import LocalAttempt, LocalRunner, MigrationTrace, Observer, RunResult

_SHARES_OF_TIME = (0.8, 0.3, 0.05, 0.0)
"""Moves are spread over this much of a run. Runs vary, so if one ends too soon, the next share is tried."""
_REFUSALS_MAX = 3
_AGAIN_AFTER_S_MIN = 0.1


class Move(NamedTuple):
    after_s: float
    """The job runs for this long since its start or its last move."""
    follows_checkpoint: bool = False
    """Half way there it is saved and runs on, so that the move stores only what has changed since."""


def measure(runner: LocalRunner) -> tuple[RunResult, float]:
    """Runs the job without moving it, and returns how long it ran."""
    mover = _Mover(())
    result, _ = mover.run(runner)
    return result, max(0.0, runner.ended_at - mover.started_at)


def move_about(runner: LocalRunner, length_s: float, moves: int) -> tuple[RunResult, MigrationTrace]:
    def move_within(share: float) -> tuple[RunResult, MigrationTrace]:
        after_s = share * length_s / moves
        return make(runner, [Move(after_s, bool(share and number % 2)) for number in range(moves)])

    for share in _SHARES_OF_TIME[:-1]:
        result, trace = move_within(share)
        if trace.moves == moves or trace.refusal or trace.failure or result.exit_code:
            return result, trace
    return move_within(_SHARES_OF_TIME[-1])


def make(runner: LocalRunner, moves: Sequence[Move]) -> tuple[RunResult, MigrationTrace]:
    """Runs the job with these moves, or with as many as it lasts for."""
    return _Mover(moves).run(runner)


class _Mover(Observer):
    def __init__(self, moves: Sequence[Move]) -> None:
        self.started_at = time.monotonic()
        self._moves = moves
        self._trace = MigrationTrace()
        self._refusals = 0

    def run(self, runner: LocalRunner) -> tuple[RunResult, MigrationTrace]:
        return runner.run_to_end(self, self._trace), self._trace

    def on_started(self, attempt: LocalAttempt) -> None:
        self.started_at = time.monotonic()
        if self._trace.moves < len(self._moves):
            after_s, follows_checkpoint = self._moves[self._trace.moves]
            attempt.ask_to_save_in(after_s / 2 if follows_checkpoint else after_s, runs_on=follows_checkpoint)

    def on_checkpoint(self, attempt: LocalAttempt, stats: CheckpointStats) -> None:
        attempt.ask_to_save_in(self._moves[self._trace.moves].after_s / 2)

    def on_refusal(self, attempt: LocalAttempt, why: str) -> None:
        self._trace.refusal = why
        self._refusals += 1
        if self._refusals < _REFUSALS_MAX:
            attempt.ask_to_save_in(max(self._moves[self._trace.moves].after_s, _AGAIN_AFTER_S_MIN))
