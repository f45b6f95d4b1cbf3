"""Household savings under income risk: value iteration, then the wealth distribution."""

import logging
import sys
from functools import cached_property

import numpy as np

logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(funcName)s: %(message)s")


class Household:
    income = np.array([0.4, 1.0, 1.6])
    transition = np.array([[0.7, 0.25, 0.05], [0.1, 0.8, 0.1], [0.05, 0.25, 0.7]])

    def __init__(self, r, beta=0.95, points=90):
        self.r, self.beta = r, beta
        self.assets = np.linspace(0, 12, points)

    @cached_property
    def utility(self):
        c = self.income[:, None, None] + (1 + self.r) * self.assets[:, None] - self.assets
        return np.where(c > 0, -1 / np.maximum(c, 1e-12), -np.inf)

    @cached_property
    def policy(self):
        v = np.zeros((3, self.assets.size))
        for it in range(2000):
            values = self.utility + self.beta * (self.transition @ v)[:, None, :]
            v, old = values.max(axis=2), v
            if np.abs(v - old).max() < 1e-7:
                logging.info("r=%.3f converged after %d iterations", self.r, it)
                return values.argmax(axis=2)
        raise RuntimeError("no convergence")

    def supply(self):
        mass = np.full(self.policy.shape, 1 / self.policy.size)
        for _ in range(200):
            moved = [np.bincount(p, m, self.assets.size) for p, m in zip(self.policy, mass)]
            mass = self.transition.T @ np.array(moved)
        return float(mass.sum(axis=0) @ self.assets)


def equilibrium(lo=0.0, hi=0.05):
    while hi - lo > 1e-3:
        r = (lo + hi) / 2
        excess = Household(r).supply() - (0.3 / (r + 0.08)) ** (1 / 0.7)
        logging.info("excess supply %+.5f", excess)
        lo, hi = (lo, r) if excess > 0 else (r, hi)
    return (lo + hi) / 2


if __name__ == "__main__":
    print(f"equilibrium rate {equilibrium():.3%}")
