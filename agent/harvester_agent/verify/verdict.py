"""Compares the plain run with the moved one, and reaches a verdict."""

from itertools import zip_longest
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from harvester.formatting.text import clip
from harvester_agent.verify import counted_moves, timed_moves
from harvester_agent.verify.local_runner import LocalRunner, MigrationTrace, RunResult

_SHOWN_LENGTH = 200

Kind = Literal["identical", "failed", "refused", "different", "unrepeatable"]


class Verdict(Struct, frozen=True):
    """The outcome of `harvester verify`, which `--json` prints as it is."""

    verdict: Kind
    moves: int
    reason: str
    stdout: str
    method: str | None = None
    """This method made the last checkpoint."""


def reach(runner: LocalRunner, moves: int, *, by_the_clock: bool) -> Verdict:
    """Runs the job and judges it. One that fails is still moved, since its exit code may be its answer."""
    plain = runner.run_plainly()
    if plain.exit_code and runner.has_engine and not runner.has_network:
        runner.has_network = True  # Perhaps the job is one for `remote-run --network`.
        with_network = runner.run_plainly()
        runner.has_network = with_network.exit_code == 0
        plain = with_network if runner.has_network else plain
    compared = _compare(runner, plain, moves, by_the_clock)
    if plain.exit_code == 0:
        return compared
    reason = f"even unmoved it exits with {plain.exit_code}{_last_words(plain)}"
    if compared.moves:
        reason += f"; {compared.reason or 'moving changed nothing'}"
    return replace(compared, verdict="failed", reason=reason)


def _compare(runner: LocalRunner, plain: RunResult, moves: int, by_the_clock: bool) -> Verdict:
    unmoved, length = timed_moves.measure(runner) if by_the_clock else counted_moves.measure(runner)
    if difference := first_difference(plain, unmoved):
        # Under the engine nothing is added to a job that is not saved, so that was a second plain run.
        second = unmoved if runner.has_engine else runner.run_plainly()
        if again := first_difference(plain, second, "the other"):
            return _verdict("unrepeatable", 0, f"two plain runs differ: {again}", plain)
        return _verdict("different", 0, f"even with no move, {difference}", unmoved)
    if isinstance(length, counted_moves.RunLength):
        moved, trace = counted_moves.move_about(runner, length, moves)
    else:
        moved, trace = timed_moves.move_about(runner, length, moves)
    why_none = "it ended before it could be saved" if by_the_clock else "it reached no safe point"
    return replace(_judge(plain, moved, trace, why_none), method=trace.method)


def _judge(plain: RunResult, moved: RunResult, trace: MigrationTrace, why_none: str) -> Verdict:
    if trace.failure:
        return _verdict("refused", trace.moves, f"a checkpoint did not load: {trace.failure}", moved)
    if difference := first_difference(plain, moved):
        return _verdict("different", trace.moves, "; ".join(filter(None, (difference, trace.refusal))), moved)
    if not trace.moves:
        return _verdict("refused", 0, trace.refusal or why_none, moved)
    if trace.refusal:
        return _verdict("refused", trace.moves, f"another move was refused: {trace.refusal}", moved)
    note = f"it was saved by force, which dropped this: {trace.dropped}" if trace.dropped else ""
    return _verdict("identical", trace.moves, note, moved)


def first_difference(plain: RunResult, other: RunResult, name: str = "moved") -> str:
    if plain.exit_code != other.exit_code:
        return (
            f"the exit code was {plain.exit_code} plainly, and {other.exit_code} {name}{_last_words(other)}"
        )
    lines = zip_longest(plain.stdout.splitlines(keepends=True), other.stdout.splitlines(keepends=True))
    for number, (expected, got) in enumerate(lines, 1):
        if expected != got:
            return f"line {number} of stdout was {_shown(expected)} plainly, and {_shown(got)} {name}"
    for path in sorted(plain.files | other.files):
        if path not in plain.files or path not in other.files:
            return f"only one run made {path}"
        if plain.files[path] != other.files[path]:
            return f"the contents of {path} differ"
    return ""


def _verdict(verdict: Kind, moves: int, reason: str, shown: RunResult) -> Verdict:
    return Verdict(verdict, moves, reason, shown.stdout.decode(errors="replace"))


def _shown(line: bytes | None) -> str:
    return (
        "missing"
        if line is None
        else repr(clip(line.decode(errors="replace").removesuffix("\n"), _SHOWN_LENGTH))
    )


def _last_words(result: RunResult) -> str:
    lines = result.stderr.strip().splitlines() if result.exit_code else []
    return f" ({clip(lines[-1].decode(errors='replace'), _SHOWN_LENGTH)})" if lines else ""
