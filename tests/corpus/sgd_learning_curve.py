import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_friedman1
from sklearn.linear_model import SGDRegressor
from sklearn.preprocessing import PolynomialFeatures, scale
from sklearn.utils import gen_batches, shuffle

X, y = make_friedman1(700, n_features=6, noise=0.5, random_state=1)
X = PolynomialFeatures(2, include_bias=False).fit_transform(scale(X))
Xtr, Xval, ytr, yval = X[:500], X[500:], y[:500], y[500:]

fig, ax = plt.subplots(figsize=(4, 3))
for eta in (0.001, 0.01):
    reg = SGDRegressor(learning_rate="constant", eta0=eta, random_state=0)
    (line,) = ax.plot([], [], label=f"eta={eta}")
    history, patience = [], 0
    for epoch in range(25):
        Xs, ys = shuffle(Xtr, ytr, random_state=epoch)
        for batch in gen_batches(len(Xs), 125):
            reg.partial_fit(Xs[batch], ys[batch])
        history.append(np.mean((reg.predict(Xval) - yval) ** 2))
        line.set_data(range(len(history)), history)
        patience = 0 if history[-1] == min(history) else patience + 1
        if patience == 4:
            print("early stop at", epoch)
            break
    print(eta, np.round(history[::3], 4), "best", round(min(history), 5))

ax.set(xlim=(0, 25), ylim=(0, 30), xlabel="epoch", ylabel="validation MSE")
ax.legend()
fig.savefig("learning_curve.png", dpi=60)
plt.close(fig)
