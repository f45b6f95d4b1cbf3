import sys
from pathlib import Path

import numpy as np
import pandas as pd

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "lib"))
import pkmodels

obs = pd.read_csv(HERE / "concentrations.csv", comment="#", index_col="hours")
t = obs.index.to_numpy()
rng = np.random.default_rng(8)

out = []
for subject, conc in obs.items():
    theta, resid = pkmodels.fit(t, conc.to_numpy())
    fitted = pkmodels.oral(t, *theta)
    half_lives = []
    for b in range(80):
        fake = fitted * np.exp(rng.choice(resid, len(t)))
        half_lives.append(np.log(2) / pkmodels.fit(t, fake, theta)[0][1])
    out.append([subject, *theta, *np.percentile(half_lives, [5, 50, 95])])

out = pd.DataFrame(out, columns="subject ka ke V t_lo t_half t_hi".split()).round(3)
print(out.to_string(index=False))
print(pkmodels.n_fits, "fits")
out.to_csv("estimates.tsv", sep="\t", index=False)
