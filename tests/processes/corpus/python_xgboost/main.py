"""XGBoost grows trees on two OpenMP threads."""

import os, sys

os.environ["OMP_WAIT_POLICY"] = "passive"  # Spinning threads crawl on a busy machine.
import numpy as np, xgboost as xgb

sys.stdout.reconfigure(line_buffering=True)
rng = np.random.default_rng(2)
x = rng.normal(size=(40000, 20))
data = xgb.DMatrix(x, np.sin(x[:, 0]) * x[:, 1] + x[:, 2] ** 2, nthread=2)
settings = {"max_depth": 6, "eta": 0.05, "subsample": 0.8, "nthread": 2, "seed": 1}
xgb.train(settings, data, 150, evals=[(data, "train")], verbose_eval=5).save_model("model.json")
