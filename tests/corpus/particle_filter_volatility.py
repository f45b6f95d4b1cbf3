import numpy as np
import matplotlib.pyplot as plt
from scipy.special import logsumexp

plt.switch_backend("agg")
plt.rcParams.update({"font.size": 7, "figure.figsize": (5, 2), "savefig.dpi": 60})
rng = np.random.Generator(np.random.Philox(17))
T, NP = 150, 400
phi, sigma = 0.95, 0.3

h = np.zeros(T)
for t in range(1, T):
    h[t] = phi * h[t - 1] + sigma * rng.normal()
y = np.exp(h / 2) * rng.normal(size=T)

plt.plot(h, "k", lw=1)
for guess in (0.6, 0.85, 0.95):
    particles = rng.normal(size=NP)
    logw = np.full(NP, -np.log(NP))
    loglik, resamples, filtered = 0, 0, []
    for obs in y:
        particles = guess * particles + sigma * rng.normal(size=NP)
        logw += -0.5 * (np.log(2 * np.pi) + particles + obs**2 * np.exp(-particles))
        step = logsumexp(logw)
        loglik += step
        logw -= step
        w = np.exp(logw)
        filtered.append(w @ particles)
        if 1 / (w @ w) < NP / 2:
            picks = np.searchsorted(w.cumsum(), (rng.random() + np.arange(NP)) / NP)
            particles = particles.take(picks, mode="clip")
            logw.fill(-np.log(NP))
            resamples += 1
    plt.plot(filtered, lw=0.6)
    print(
        f"phi={guess}: loglik={loglik:.4f} rmse={np.sqrt(np.mean((filtered - h) ** 2)):.4f} resampled {resamples}x"
    )
plt.savefig("volatility.png")
