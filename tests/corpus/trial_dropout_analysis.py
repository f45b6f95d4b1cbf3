#!/usr/bin/env python
# coding: utf-8

# In[1]:


import numpy as np
import pandas as pd
from scipy import stats

pd.set_option("display.width", 120)
pd.options.display.float_format = "{:.3f}".format
np.random.seed(2020)


# In[2]:


rows = []
for pid in range(120):
    arm = ["placebo", "low", "high"][pid % 3]
    base = np.random.normal(150, 10)
    for week in range(0, 13, 2):
        rows.append(
            dict(pid=pid, arm=arm, week=week, sbp=base - 0.4 * week * (pid % 3) + np.random.randn() * 4)
        )
        if np.random.rand() < 0.04:
            break
df = pd.DataFrame(rows)
df["arm"] = pd.Categorical(df.arm, ["placebo", "low", "high"], ordered=True)
df.head()


# ### Slope per participant

# In[5]:


slopes = []
for (arm, pid), g in df.groupby(["arm", "pid"], observed=True):
    if len(g) < 3:
        continue
    slopes.append((arm, pid, stats.linregress(g.week, g.sbp).slope))
slopes = pd.DataFrame(slopes, columns=["arm", "pid", "slope"])
print(slopes.groupby("arm").slope.describe())


# In[6]:


print(df.pivot_table(index="week", columns="arm", values="sbp", observed=True))
F, p = stats.f_oneway(*[g.slope for _, g in slopes.groupby("arm")])
print("F = %.3f, p = %.3g" % (F, p))
slopes.to_csv("slopes.csv", index=False)
