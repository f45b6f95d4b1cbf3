"""Compiled code sweeps Ising lattices in parallel. A second function is compiled halfway through."""

import os

os.environ["NUMBA_NUM_THREADS"] = "2"
import numba, numpy as np


@numba.njit(parallel=True)
def sweep(spins, seed):
    for k in numba.prange(len(spins)):
        np.random.seed(seed + k)
        s = spins[k]
        for _ in range(400000):
            i, j = np.random.randint(64), np.random.randint(64)
            field = s[i - 1, j] + s[(i + 1) % 64, j] + s[i, j - 1] + s[i, (j + 1) % 64]
            if np.random.random() < np.exp(-0.85 * s[i, j] * field):
                s[i, j] *= -1


@numba.njit
def agreement(a, b):
    total = 0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


spins = np.ones((4, 64, 64), np.int64)
for step in range(40):
    sweep(spins, 10 * step)
    print(
        step,
        spins.sum(axis=(1, 2)),
        agreement(spins[0].ravel(), spins[1].ravel()) if step > 20 else "",
        flush=True,
    )
np.save("spins.npy", spins)
