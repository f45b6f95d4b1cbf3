import glob
import os
import random

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

random.seed(1)
np.random.seed(1)
themes = [
    "battery charge hours drain cable power",
    "screen bright pixel colour glare crack",
    "delivery box late courier refund parcel",
]

if not os.path.isdir("reviews"):
    os.mkdir("reviews")
for i in range(40):
    words = random.choice(themes).split() * 4 + random.choice(themes).split() + "the it was very and".split()
    with open("reviews/r%02d.txt" % i, "w") as fo:
        fo.write(" ".join(random.choices(words, k=25)))

vec = CountVectorizer(input="filename", stop_words="english")
M = vec.fit_transform(sorted(glob.glob("reviews/*.txt"))).tocoo()
vocab = vec.get_feature_names_out()
docs, terms = np.repeat(M.row, M.data), np.repeat(M.col, M.data)

# collapsed gibbs
K, a, b = 3, 0.3, 0.05
z = np.random.randint(K, size=len(docs))
ndk = np.zeros((M.shape[0], K))
nwk = np.zeros((len(vocab), K))
np.add.at(ndk, (docs, z), 1)
np.add.at(nwk, (terms, z), 1)
nk = nwk.sum(0)
for sweep in range(12):
    changed = 0
    for n, (d, w) in enumerate(zip(docs, terms)):
        k = z[n]
        ndk[d, k] -= 1
        nwk[w, k] -= 1
        nk[k] -= 1
        p = ((ndk[d] + a) * (nwk[w] + b) / (nk + b * len(vocab))).cumsum()
        k = p.searchsorted(np.random.rand() * p[-1])
        changed += k != z[n]
        z[n] = k
        ndk[d, k] += 1
        nwk[w, k] += 1
        nk[k] += 1
    print(changed, end=" ")
print()
for k in range(K):
    print("topic", k, int(nk[k]), " ".join(vocab[np.argsort(-nwk[:, k], kind="stable")[:6]]))
