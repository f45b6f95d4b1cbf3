# derive the equation of motion of a spring pendulum, then integrate it
import sympy as sp
import numpy as np

r, th, vr, w = sp.symbols("r theta v_r omega", real=True)
g, k = sp.Rational(981, 100), sp.Integer(40)
q, qd = [r, th], [vr, w]

T = (vr**2 + r**2 * w**2) / 2
V = k * (r - 1) ** 2 / 2 - g * r * sp.cos(th)
L = T - V

acc = []
for qi, vi in zip(q, qd):
    p = L.diff(vi)
    force = L.diff(qi) - sum(p.diff(a) * b for a, b in zip(q, qd))
    acc.append(sp.expand(force / p.diff(vi)))
    print(f"{qi}'' =", acc[-1])

f = sp.lambdify([q + qd], qd + acc, "math")
H = sp.lambdify([q + qd], T + V, "math")

y = np.array([1.4, 0.3, 0.0, 0.0])
h = 0.005
for n in range(3001):
    if n % 500 == 0:
        print("t=%5.2f r=%.6f theta=%+.6f E=%.9f" % (n * h, y[0], y[1], H(y)))
    k1 = np.array(f(y))
    k2 = np.array(f(y + h / 2 * k1))
    k3 = np.array(f(y + h / 2 * k2))
    k4 = np.array(f(y + h * k3))
    y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
