"""Maximise a reaction yield with a Gaussian process and expected improvement."""

import json

import numpy as np
from scipy.stats import norm, qmc
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern


class Reactor:
    def __init__(self, seed):
        self.rng, self.calls = np.random.default_rng(seed), 0

    def __call__(self, x):
        self.calls += 1
        temp, ph = x
        clean = 80 * np.exp(-8 * (temp - 0.65) ** 2 - 12 * (ph - 0.3) ** 2) + 6 * np.sin(9 * temp * ph)
        return clean + self.rng.normal(0, 0.5)


def expected_improvement(gp, candidates, best):
    mu, sd = gp.predict(candidates, return_std=True)
    z = (mu - best) / sd
    return sd * (z * norm.cdf(z) + norm.pdf(z))


def optimise(objective, budget=40):
    sampler = qmc.Halton(2, seed=5)
    X = sampler.random(5)
    y = np.apply_along_axis(objective, 1, X)
    gp = GaussianProcessRegressor(Matern(0.3, nu=2.5), alpha=1e-3, optimizer=None, normalize_y=True)
    while objective.calls < budget:
        candidates = sampler.random(300)
        x = candidates[expected_improvement(gp.fit(X, y), candidates, y.max()).argmax()]
        X, y = np.vstack([X, x]), np.append(y, objective(x))
        yield {"n": objective.calls, "x": x.round(4).tolist(), "best": round(y.max(), 4)}


if __name__ == "__main__":
    with open("trials.jsonl", "w", buffering=1) as log:
        for record in optimise(Reactor(0)):
            log.write(json.dumps(record) + "\n")
            if record["n"] % 5 == 0:
                print(json.dumps(record))
