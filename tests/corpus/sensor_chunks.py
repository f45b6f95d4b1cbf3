"""Aggregate a sensor dump that is too big to load at once."""

from pathlib import Path

import numpy as np
import pandas as pd

RAW, FLAGGED = Path("sensors.csv"), Path("flagged.csv")


def simulate(n=9000):
    rng = np.random.default_rng(14)
    pd.DataFrame(
        {
            "minute": np.arange(n),
            "sensor": rng.choice(list("ABCDE"), n),
            "pm25": rng.lognormal(2.5, 0.6, n).round(2),
            "humidity": np.where(rng.random(n) < 0.05, np.nan, rng.uniform(20, 95, n).round(1)),
        }
    ).to_csv(RAW, index=False)


def correct(frame):
    return frame.dropna().assign(pm25=lambda d: d.pm25 / (1 + 0.25 * (d.humidity / 100) ** 2))


def main():
    simulate()
    totals = None
    with pd.read_csv(RAW, chunksize=600) as reader:
        for i, chunk in enumerate(reader):
            chunk = chunk.pipe(correct)
            part = chunk.groupby("sensor")["pm25"].agg(["sum", "count"])
            totals = part if totals is None else totals.add(part, fill_value=0)
            chunk[chunk.pm25 > 40].to_csv(FLAGGED, mode="a" if i else "w", header=not i, index=False)
    totals["mean"] = totals["sum"] / totals["count"]
    print(totals.round(4).to_string())
    print(pd.read_csv(FLAGGED).sensor.value_counts().sort_index().to_dict())


if __name__ == "__main__":
    main()
