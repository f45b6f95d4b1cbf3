# %% simulate counts
import numpy as np
import pandas as pd
from sklearn.cluster import AgglomerativeClustering
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, silhouette_score

rng = np.random.default_rng(99)
n_cells, n_genes = 240, 80
truth = rng.integers(4, size=n_cells)
programs = rng.gamma(6, 0.3, (4, n_genes))
counts = rng.poisson(programs[truth] * rng.lognormal(0, 0.3, (n_cells, 1)))

# %% normalise
logged = np.log1p(counts / counts.sum(1, keepdims=True) * 200)
pca = PCA(8, svd_solver="full")
Z = pca.fit_transform(logged)
print("explained", pca.explained_variance_ratio_.round(4))

# %% choose k by stability under subsampling
records = []
for k in range(2, 7):
    labels = AgglomerativeClustering(k).fit_predict(Z)
    for rep in range(6):
        idx = rng.choice(n_cells, 180, replace=False)
        again = AgglomerativeClustering(k).fit_predict(Z[idx])
        records += [
            {
                "k": k,
                "stability": adjusted_rand_score(labels[idx], again),
                "silhouette": silhouette_score(Z[idx], again),
            }
        ]

# %%
table = pd.DataFrame(records).groupby("k").mean()
print(table.round(4))
print("chosen k:", table.stability.idxmax())
