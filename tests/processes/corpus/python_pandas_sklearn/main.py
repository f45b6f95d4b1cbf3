"""This reads a table in chunks, and fits a forest on two threads to each chunk."""

import numpy as np, pandas as pd
from sklearn.ensemble import RandomForestClassifier

rng = np.random.default_rng(1)
table = pd.DataFrame(rng.normal(size=(24000, 5)), columns=list("abcde"))
table["label"] = table.a * table.b + table.c > 0
table.to_csv("table.csv", index=False)
rows = []
for i, chunk in enumerate(pd.read_csv("table.csv", chunksize=1000)):
    forest = RandomForestClassifier(30, n_jobs=2, random_state=i).fit(chunk[list("abcde")], chunk.label)
    rows.append(forest.feature_importances_)
    print(i, rows[-1].round(10), chunk.groupby("label").c.mean().tolist(), flush=True)
pd.DataFrame(rows).describe().to_csv("importances.csv")
