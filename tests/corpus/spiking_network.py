# leaky integrate-and-fire net, sparse random connectivity
import numpy as np
import scipy.sparse as sps
from scipy.signal import welch
import matplotlib as mpl

mpl.use("agg")
import matplotlib.pyplot as plt

np.random.seed(3)
P = dict(NE=200, NI=50, tau=20.0, vth=20.0, vreset=10.0, J=0.6, g=5.0, dt=0.25)
N = P["NE"] + P["NI"]

Wd = (np.random.rand(N, N) < 0.1) * P["J"]
Wd[:, P["NE"] :] *= -P["g"]
W = sps.csr_matrix(Wd)

fig, (top, bottom) = plt.subplots(2, 1, figsize=(4, 3))
v = np.random.uniform(0, P["vth"], N)
for drive, ax in zip([21.0, 26.0], (top, bottom)):
    ts, ids, pop = [], [], []
    for i in range(1200):
        fired = v >= P["vth"]
        v[fired] = P["vreset"]
        v += P["dt"] / P["tau"] * (drive - v) + W.dot(fired) + 0.2 * np.random.randn(N)
        who = np.flatnonzero(fired)
        ts.extend([i * P["dt"]] * len(who))
        ids.extend(who)
        pop.append(len(who))
    f, pxx = welch(np.array(pop, float), fs=1000 / P["dt"], nperseg=400)
    print("drive", drive, "spikes", len(ts), "peak %.0f Hz" % f[pxx.argmax()], "mean v %.5f" % v.mean())
    ax.scatter(ts, ids, s=0.5, c="k")
    ax.set_yticks([])
fig.savefig("raster.png", dpi=60)
