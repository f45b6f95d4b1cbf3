"""Largest Lyapunov exponent of the Lorenz system over a parameter grid."""

import math
import sqlite3
from contextlib import closing
from itertools import product


def lorenz(sigma, rho, beta=8 / 3):
    def f(x, y, z):
        return sigma * (y - x), x * (rho - z) - y, x * y - beta * z

    return f


def midpoint(f, u, h):
    half = [a + h / 2 * k for a, k in zip(u, f(*u))]
    return [a + h * k for a, k in zip(u, f(*half))]


def lyapunov(f, steps=2000, h=0.01, d0=1e-7):
    u, v, total = [1.0, 1.0, 20.0], [1.0 + d0, 1.0, 20.0], 0.0
    for n in range(1, steps + 1):
        u, v = midpoint(f, u, h), midpoint(f, v, h)
        if n % 10 == 0:
            d = math.dist(u, v)
            total += math.log(d / d0)
            v = [a + (b - a) * d0 / d for a, b in zip(u, v)]
    return total / (steps * h)


with closing(sqlite3.connect("sweep.db")) as db:
    db.execute("DROP TABLE IF EXISTS runs")
    db.execute("CREATE TABLE runs (sigma REAL, rho REAL, exponent REAL)")
    for sigma, rho in product((8, 10), (10, 20, 28, 35, 45, 60)):
        db.execute("INSERT INTO runs VALUES (?, ?, ?)", (sigma, rho, lyapunov(lorenz(sigma, rho))))
        db.commit()
    for rho, avg in db.execute("SELECT rho, AVG(exponent) FROM runs GROUP BY rho ORDER BY rho"):
        print(f"rho={rho:5.1f}  lambda={avg:+.5f}  {'chaotic' if avg > 0.1 else 'regular'}")
