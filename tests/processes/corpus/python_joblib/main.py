"""Workers of joblib run a permutation test on an array that it maps into each of them."""

import numpy as np
from joblib import Parallel, delayed


def statistic(data, seed):
    rng = np.random.default_rng(seed)
    return max(float(rng.permutation(data)[:1000].mean()) for _ in range(8))


data = np.random.default_rng(0).normal(size=300000)
with Parallel(n_jobs=2) as parallel:
    for batch in range(18):
        print(batch, parallel(delayed(statistic)(data, 4 * batch + i) for i in range(4)), flush=True)
