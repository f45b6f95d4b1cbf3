#!/usr/bin/env python
# coding: utf-8

# # Two-state HMM for CpG islands

# In[1]:


import random
from pprint import pprint

random.seed(12)

trans = [[0.98, 0.02], [0.05, 0.95]]
emit = [dict(zip("ACGT", p)) for p in ([0.32, 0.18, 0.18, 0.32], [0.12, 0.38, 0.38, 0.12])]


# In[2]:


seq, state = "", 0
for _ in range(1000):
    seq += random.choices("ACGT", emit[state].values())[0]
    state = int(random.random() < trans[state][1])
seq[:60]


# ## Fit by EM from a bad guess

# In[7]:


from math import log

T = [[0.9, 0.1], [0.1, 0.9]]
E = [dict(zip("ACGT", p)) for p in ([0.27, 0.23, 0.23, 0.27], [0.2, 0.3, 0.3, 0.2])]

for it in range(12):
    fwd, scale, prev = [], [], [0.5, 0.5]
    for ch in seq:
        a = [E[j][ch] * (prev[0] * T[0][j] + prev[1] * T[1][j]) for j in (0, 1)]
        scale.append(sum(a))
        prev = [v / scale[-1] for v in a]
        fwd.append(prev)
    nT = [[0, 0], [0, 0]]
    nE = [dict.fromkeys("ACGT", 0) for _ in T]
    beta = [1, 1]
    for t in reversed(range(1, len(seq))):
        w = [E[j][seq[t]] * beta[j] / scale[t] for j in (0, 1)]
        for i in (0, 1):
            nE[i][seq[t]] += fwd[t][i] * beta[i]
            for j in (0, 1):
                nT[i][j] += fwd[t - 1][i] * T[i][j] * w[j]
        beta = [T[i][0] * w[0] + T[i][1] * w[1] for i in (0, 1)]
    T = [[v / sum(r) for v in r] for r in nT]
    E = [{k: v / sum(d.values()) for k, v in d.items()} for d in nE]
    print(it, round(sum(map(log, scale)), 5))


# In[8]:


del fwd, scale
pprint(T)
pprint(E)


# In[ ]:
