"""Makes a resumed job's clocks go on from where they stood. A job that has not moved keeps Python's own."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_ELAPSED = ("monotonic", "perf_counter", "process_time", "thread_time")
_WALL = "time"
_BY_NUMBER = {"CLOCK_MONOTONIC": "monotonic", "CLOCK_PROCESS_CPUTIME_ID": "process_time"}
_SECOND = 1e9


class _Clock:
    def __init__(self, read_ns: Callable[[], int]) -> None:
        self.read_ns, self.offset_ns = read_ns, 0

    def nanoseconds(self) -> int:
        return self.read_ns() + self.offset_ns

    def seconds(self) -> float:
        return (self.read_ns() + self.offset_ns) / _SECOND


_clocks: dict[str, _Clock] = {}


def take_over() -> None:
    """Before any library has taken the functions for itself."""
    for name in (*_ELAPSED, _WALL):
        clock = _clocks[name] = _Clock(getattr(time, f"{name}_ns"))
        setattr(time, name, clock.seconds)
        setattr(time, f"{name}_ns", clock.nanoseconds)
    if read_ns := getattr(time, "clock_gettime_ns", None):
        numbered = {getattr(time, number): _clocks[name] for number, name in _BY_NUMBER.items()}

        def clock_gettime_ns(number: int) -> int:
            return numbered[number].nanoseconds() if number in numbered else int(read_ns(number))

        vars(time).update(
            clock_gettime_ns=clock_gettime_ns, clock_gettime=lambda n: clock_gettime_ns(n) / _SECOND
        )


def read() -> dict[str, int]:
    return {name: getattr(time, f"{name}_ns")() for name in (*_ELAPSED, _WALL)}


def go_on_from(readings: dict[str, int]) -> None:
    """The time of day is moved only if this machine's is behind."""
    for name, reading in readings.items():
        offset_ns = reading - _clocks[name].read_ns()
        _clocks[name].offset_ns = max(0, offset_ns) if name == _WALL else offset_ns


def stands_in(path: tuple[object, ...]) -> bool:
    return path[0] == "time" and str(path[-1]).removesuffix("_ns") in (*_ELAPSED, _WALL, "clock_gettime")
