"""Power iteration runs on two BLAS threads, and keeps its vectors in a mapped array."""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "2"
import numpy as np

rng = np.random.default_rng(6)
matrix = rng.normal(size=(900, 900))
vectors = rng.normal(size=(900, 40))
history = np.lib.format.open_memmap("history.npy", "w+", float, (40, 900))
for step in range(40):
    for _ in range(10):
        vectors = matrix.T @ (matrix @ vectors)
        vectors /= np.linalg.norm(vectors, axis=0)
    history[step] = np.abs(np.fft.fft(vectors[:, step]))
    print(step, history[step].sum(), flush=True)
history.flush()
