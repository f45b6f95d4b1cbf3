"""Keeps a bounded series of measurements over time."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct


class Period(NamedTuple):
    """The measurements that fell into one step of a series. Each measurement has several quantities."""

    at: float
    measurements: float
    sums: Sequence[float]
    peaks: Sequence[float]

    @property
    def means(self) -> list[float]:
        return [round(total / self.measurements, 2) for total in self.sums]


class Series(Struct):
    """Periods of `step_s` each, oldest first. A period in which nothing was measured is left out."""

    id: str
    step_s: float
    quantities: int
    packed: bytes = b""
    """Thousands of series can be in memory, and as objects their periods would take seven times as much."""

    @property
    def periods(self) -> list[Period]:
        return [self._period_of(row) for row in self._row.iter_unpack(self.packed)]

    def add(self, at: float, values: Sequence[float]) -> bool:
        """Adds a measurement, and returns whether it has begun a new period."""
        return self._merge(Period(at, 1, values, values))

    def keep_newest(self, periods_max: int) -> None:
        self.packed = self.packed[-periods_max * self._row.size :]

    def coarsen(self, periods_max: int) -> None:
        """Doubles the step until the whole series fits."""
        while len(self.packed) > periods_max * self._row.size:
            finer = self.periods
            self.packed = b""
            self.step_s *= 2
            for period in finer:
                self._merge(period)

    @property
    def _row(self) -> struct.Struct:
        return struct.Struct(f"<{2 + 2 * self.quantities}d")

    def _merge(self, period: Period) -> bool:
        last = self._pop()
        while last and last.at > period.at:  # The clock has been set back.
            last = self._pop()
        if last is None:
            self._push(period)
            return True
        # Periods begin at whole steps from the first, so that two of them make one when the step doubles.
        if steps := int(round((period.at - last.at) / self.step_s, 3)):
            self._push(last)
            self._push(period._replace(at=last.at + steps * self.step_s))
            return True
        sums = [sum(pair) for pair in zip(last.sums, period.sums, strict=True)]
        peaks = [max(pair) for pair in zip(last.peaks, period.peaks, strict=True)]
        self._push(Period(last.at, last.measurements + period.measurements, sums, peaks))
        return False

    def _push(self, period: Period) -> None:
        self.packed += self._row.pack(period.at, period.measurements, *period.sums, *period.peaks)

    def _pop(self) -> Period | None:
        if not self.packed:
            return None
        row = self._row
        last = row.unpack(self.packed[-row.size :])
        self.packed = self.packed[: -row.size]
        return self._period_of(last)

    def _period_of(self, row: tuple[float, ...]) -> Period:
        at, measurements, *values = row
        return Period(at, measurements, values[: self.quantities], values[self.quantities :])
