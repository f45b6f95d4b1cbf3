import numpy as np
import matplotlib

matplotlib.use("Agg")
import matplotlib.pyplot as plt

np.random.seed(0)
n = 40
Du, Dv, F, k = 0.16, 0.08, 0.035, 0.060


def lap(a):
    return np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1) - 4 * a


U = np.ones((n, n))
V = np.zeros((n, n))
U[15:25, 15:25] = 0.5
V[15:25, 15:25] = 0.25
V += 0.02 * np.random.rand(n, n)

fig, axes = plt.subplots(1, 3, figsize=(6, 2))
for ax in axes.flat:
    for t in range(300):
        uvv = U * V * V
        U += Du * lap(U) - uvv + F * (1 - U)
        V += Dv * lap(V) + uvv - (F + k) * V
    ax.imshow(V, cmap="magma")
    ax.axis("off")
    print("mean V", V.mean().round(7), "covered", (V > 0.2).sum())
plt.savefig("patterns.png", dpi=60)
np.save("V_final.npy", V)
