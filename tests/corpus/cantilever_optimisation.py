"""Size a cantilever's segments for least mass under a deflection limit."""

import numpy as np
from scipy import optimize

N, LENGTH, LOAD, YOUNG, LIMIT = 5, 2.0, 1e3, 7e10, 0.01
edges = np.linspace(LENGTH, 0, N + 1)
history = []


def deflection(side_cm):
    inertia = (side_cm / 100) ** 4 / 12
    return np.sum(LOAD * -np.diff(edges**3) / (3 * YOUNG * inertia))


def mass(side_cm):
    return 2700 * LENGTH / N * np.sum((side_cm / 100) ** 2)


def penalised(x):
    penalised.calls += 1
    return mass(x) + 500 * max(0, deflection(x) / LIMIT - 1) ** 2


def monitor(xk, convergence):
    history.append(mass(xk))
    if len(history) % 10 == 0:
        print(f"generation {len(history)}: mass {history[-1]:.4f} kg")


penalised.calls = 0
bounds = [(2, 15)] * N
rough = optimize.differential_evolution(
    penalised, bounds, seed=2, popsize=10, maxiter=50, tol=0, callback=monitor, polish=False
)
fine = optimize.minimize(
    mass,
    rough.x,
    method="SLSQP",
    bounds=bounds,
    constraints={"type": "ineq", "fun": lambda x: 1 - deflection(x) / LIMIT},
)
print("global stage:", rough.x.round(3), penalised.calls, "evaluations")
print("refined:     ", fine.x.round(3), f"{fine.fun:.4f} kg, tip {1e3 * deflection(fine.x):.3f} mm")
