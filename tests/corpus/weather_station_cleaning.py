"""Clean daily station records and fit a warming trend per station."""

import csv
import datetime as dt
import math
import random
import statistics
from contextlib import ExitStack, suppress
from pathlib import Path

STATIONS = {"coast": (12.0, 5.0), "valley": (10.0, 10.0), "summit": (1.0, 8.0)}
OUT = Path("stations")


def seasonal(day):
    return -math.cos(2 * math.pi * day.timetuple().tm_yday / 365.25)


def make_raw(path):
    rng = random.Random(1990)
    with path.open("w", newline="") as f:
        w = csv.writer(f)
        w.writerow(["date", *STATIONS])
        for k in range(3650):
            day = dt.date(1990, 1, 1) + dt.timedelta(days=k)
            temps = [m + a * seasonal(day) + k * 1e-4 + rng.gauss(0, 2) for m, a in STATIONS.values()]
            w.writerow(
                [day] + [rng.choice(["NA", -999]) if rng.random() < 0.03 else f"{t:.1f}" for t in temps]
            )


def main():
    OUT.mkdir(exist_ok=True)
    make_raw(OUT / "raw.csv")
    series = {name: [] for name in STATIONS}
    with ExitStack() as stack:
        reader = csv.DictReader(stack.enter_context(open(OUT / "raw.csv", newline="")))
        sinks = {name: stack.enter_context(open(OUT / f"{name}.txt", "w")) for name in STATIONS}
        for row in reader:
            day = dt.date.fromisoformat(row.pop("date"))
            for name, cell in row.items():
                with suppress(ValueError):
                    if (temp := float(cell)) > -90:
                        anomaly = temp - STATIONS[name][0] - STATIONS[name][1] * seasonal(day)
                        series[name].append((day.toordinal() / 3652.5, anomaly))
                        sinks[name].write(f"{day} {anomaly:+.2f}\n")
        print(reader.line_num - 1, "days read")
    for name, points in series.items():
        fit = statistics.linear_regression(*zip(*points))
        print(f"{name:8s}{len(points):6d} valid  {fit.slope:+.4f} °C/decade")


main()
