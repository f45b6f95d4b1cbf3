import os
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial import cKDTree

cfg = SimpleNamespace(n=120, box=6.0, speed=0.1, radius=1.0, steps=90, out="frames")
os.makedirs(cfg.out, exist_ok=True)
rng = np.random.default_rng(1995)
pos = rng.uniform(0, cfg.box, (cfg.n, 2))
heading = np.exp(2j * np.pi * rng.random(cfg.n))

fig = plt.figure(figsize=(2, 2), dpi=60)
ax = fig.add_axes([0, 0, 1, 1])
for number, eta in enumerate([0.7, 0.4, 0.1]):
    polarisation = np.empty(cfg.steps)
    for step in range(cfg.steps):
        i, j = cKDTree(pos, boxsize=cfg.box).query_pairs(cfg.radius, output_type="ndarray").T
        local = heading.copy()
        np.add.at(local, i, heading[j])
        np.add.at(local, j, heading[i])
        heading = np.exp(1j * (np.angle(local) + eta * rng.uniform(-np.pi, np.pi, cfg.n)))
        pos = (pos + cfg.speed * np.column_stack([heading.real, heading.imag])) % cfg.box
        polarisation[step] = abs(heading.mean())
    print(f"noise {eta}: order {polarisation[cfg.steps // 2 :].mean():.6f}")

    ax.clear()
    ax.quiver(*pos.T, heading.real, heading.imag, np.angle(heading), cmap="hsv")
    ax.set_axis_off()
    fig.savefig(os.path.join(cfg.out, "flock_%02d.png" % number))
plt.close("all")
