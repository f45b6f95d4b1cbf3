"""Hamiltonian Monte Carlo for Bayesian logistic regression."""

import sys
import time

import numpy as np
from scipy.special import expit

rng = np.random.default_rng(1234)


def make_posterior(X, y, prior_sd=3.0):
    def logp(b):
        eta = X @ b
        return y @ eta - np.logaddexp(0, eta).sum() - b @ b / (2 * prior_sd**2)

    def grad(b):
        return X.T @ (y - expit(X @ b)) - b / prior_sd**2

    return logp, grad


def hmc(logp, grad, q, draws, warmup=150, leaps=10, eps=0.05):
    chain = np.empty((draws, q.size))
    for i in range(-warmup, draws):
        p0 = rng.standard_normal(q.size)
        x, p = q.copy(), p0 + eps / 2 * grad(q)
        for leap in range(leaps, 0, -1):
            x += eps * p
            p += eps * grad(x) * (0.5 if leap == 1 else 1)
        ratio = np.exp(min(0, logp(x) - logp(q) + (p0 @ p0 - p @ p) / 2))
        if rng.random() < ratio:
            q = x
        if i < 0:
            eps *= np.exp(0.1 * (ratio - 0.8))
        else:
            chain[i] = q
    return chain, eps


X = np.c_[np.ones(150), rng.normal(size=(150, 3))]
truth = np.array([-0.5, 1.5, 0.0, -1.0])
y = rng.binomial(1, expit(X @ truth))

tic = time.perf_counter()
chain, eps = hmc(*make_posterior(X, y), np.zeros(4), 700)
sys.stderr.write("sampling: %.2f s\n" % (time.perf_counter() - tic))
print("step size", round(eps, 5))
for b, col in zip(truth, chain.T):
    print(f"true {b:+.1f}  mean {col.mean():+.4f}  90% {np.quantile(col, [0.05, 0.95]).round(3)}")
np.savez("posterior.npz", chain=chain, truth=truth)
