"""Softened gravitational N-body problem, kick-drift-kick."""

from __future__ import annotations

import argparse
import csv
import random
import sys
import time
from dataclasses import dataclass, field
from itertools import combinations


@dataclass(slots=True)
class Body:
    mass: float
    pos: complex
    vel: complex
    acc: complex = field(default=0j, repr=False)


class Cluster:
    def __init__(self, n: int, eps: float, rng: random.Random) -> None:
        self.eps2 = eps**2
        self.bodies = []
        for _ in range(n):
            z = complex(rng.gauss(0, 1), rng.gauss(0, 1))
            self.bodies.append(Body(rng.uniform(0.5, 1.5) / n, z, 0.35j * z))
        self._forces()

    def _forces(self) -> None:
        for b in self.bodies:
            b.acc = 0j
        for a, b in combinations(self.bodies, 2):
            d = b.pos - a.pos
            f = d / (abs(d) ** 2 + self.eps2) ** 1.5
            a.acc += b.mass * f
            b.acc -= a.mass * f

    def step(self, dt: float) -> None:
        for b in self.bodies:
            b.vel += 0.5 * dt * b.acc
            b.pos += dt * b.vel
        self._forces()
        for b in self.bodies:
            b.vel += 0.5 * dt * b.acc

    @property
    def energy(self) -> float:
        kinetic = sum(0.5 * b.mass * abs(b.vel) ** 2 for b in self.bodies)
        return kinetic - sum(
            a.mass * b.mass / (abs(a.pos - b.pos) ** 2 + self.eps2) ** 0.5
            for a, b in combinations(self.bodies, 2)
        )


def main() -> int:
    p = argparse.ArgumentParser(description=__doc__)
    p.add_argument("-n", type=int, default=14)
    p.add_argument("--steps", type=int, default=1800)
    p.add_argument("--dt", type=float, default=0.005)
    p.add_argument("--out", default="energy.csv")
    args = p.parse_args()

    cluster = Cluster(args.n, 0.1, random.Random(3))
    e0, t0 = cluster.energy, time.perf_counter()
    with open(args.out, "w", newline="") as fh:
        writer = csv.writer(fh)
        writer.writerow(["t", "rel_error"])
        for i in range(1, args.steps + 1):
            cluster.step(args.dt)
            if i % 60 == 0:
                writer.writerow([round(i * args.dt, 4), cluster.energy / e0 - 1])
    print(f"took {time.perf_counter() - t0:.2f}s", file=sys.stderr)
    print(f"E0 = {e0:.9f}, E = {cluster.energy:.9f}")
    print(*sorted(cluster.bodies, key=lambda b: -abs(b.pos))[:3], sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
