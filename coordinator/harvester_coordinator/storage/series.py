"""Keeps a bounded series of measurements over time."""

from collections.abc import Sequence

from msgspec import Struct


class Period(Struct, array_like=True):
    """The measurements that fell into one step of a series. Each is a row of several quantities."""

    at: float
    count: int
    sums: list[float]
    peaks: list[float]

    @property
    def means(self) -> list[float]:
        return [round(total / self.count, 2) for total in self.sums]


class Series(Struct):
    """Periods of `step_s` each, oldest first. A period in which nothing was measured is left out."""

    id: str
    step_s: float
    periods: list[Period] = []

    def add(self, at: float, values: Sequence[float]) -> bool:
        """Adds a measurement, and returns whether it has begun a new period."""
        return self._merge(Period(at, 1, list(values), list(values)))

    def coarsen(self, periods_max: int) -> None:
        """Doubles the step until the whole series fits."""
        while len(self.periods) > periods_max:
            finer = self.periods
            self.periods = []
            self.step_s *= 2
            for period in finer:
                self._merge(period)

    def _merge(self, period: Period) -> bool:
        last = self.periods[-1] if self.periods else None
        # Periods begin at whole steps from the first, so that two of them make one when the step doubles.
        steps = round((period.at - last.at) / self.step_s, 3) // 1 if last else 0
        if last is None or steps:
            period.at = last.at + steps * self.step_s if last else period.at
            # If the clock has been set back, what now lies in the future is dropped.
            self.periods = [*(each for each in self.periods if each.at < period.at), period]
            return True
        last.count += period.count
        last.sums = [round(sum(pair), 2) for pair in zip(last.sums, period.sums, strict=True)]
        last.peaks = [max(pair) for pair in zip(last.peaks, period.peaks, strict=True)]
        return False
