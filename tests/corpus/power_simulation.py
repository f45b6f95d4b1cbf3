import itertools

import numpy as np
import pandas as pd
from scipy import stats
from tqdm import tqdm

np.random.seed(314)
NSIM = 200
ALPHA = 0.05
noise = {"normal": stats.norm(), "heavy": stats.t(3), "skewed": stats.expon(loc=-1)}
grid = list(itertools.product(noise, [10, 25, 60], [0, 0.4, 0.8]))


def power(dist, n, effect):
    a = noise[dist].rvs((NSIM, n))
    b = noise[dist].rvs((NSIM, n)) + effect
    return pd.Series(
        {
            "welch": np.mean(stats.ttest_ind(a, b, axis=1, equal_var=False).pvalue < ALPHA),
            "ranks": np.mean(stats.mannwhitneyu(a, b, axis=1, method="asymptotic").pvalue < ALPHA),
        }
    )


res = pd.concat({cell: power(*cell) for cell in tqdm(grid, leave=False)}, axis=1).T
res.index.names = ["noise", "n", "effect"]
print(res.unstack("effect").to_string())
print("ranks win in", (res.ranks > res.welch).sum(), "of", len(res), "cells")
res.to_csv("power.csv")
