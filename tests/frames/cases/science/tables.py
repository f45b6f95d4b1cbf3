import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import integrate, optimize

pd.set_option("display.precision", 2)
plt.rcParams["lines.linewidth"] = 4
frame = pd.DataFrame({"a": np.arange(6) / 7, "b": list("xyxyzz")}, index=pd.date_range("2020", periods=6))
column, part = frame["a"], frame.iloc[:3]
figure, axes = plt.subplots(layout="constrained")
(line,) = axes.plot([0, 1], label=r"$\alpha$")
figure.canvas.draw()
for i, (when, row) in enumerate(frame.iterrows()):
    frame.loc[when, "a"] = optimize.brentq(lambda x, i=i: x**3 - i - 1, 0, 9)
    print(row["b"], column.sum(), part["a"].sum(), np.asarray(figure.canvas.buffer_rgba()).sum())
    plt.scatter([i], [integrate.quad(np.cos, 0, i)[0]])
    line.set_ydata([0, i])
for name, group in frame.groupby("b"):
    print(name, group)
plt.legend()
plt.savefig("figure.png")
