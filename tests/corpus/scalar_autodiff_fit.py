"""Fit a saturation curve with a small reverse-mode tape."""

import math
import random
from contextlib import contextmanager


class Var:
    __slots__ = ("value", "grad", "parents")
    tape = None

    def __init__(self, value, *parents):
        self.value, self.grad, self.parents = value, 0.0, parents
        if Var.tape is not None:
            Var.tape.append(self)

    def __add__(self, o):
        o = lift(o)
        return Var(self.value + o.value, (self, 1.0), (o, 1.0))

    def __mul__(self, o):
        o = lift(o)
        return Var(self.value * o.value, (self, o.value), (o, self.value))

    def __pow__(self, k):
        return Var(self.value**k, (self, k * self.value ** (k - 1)))

    def exp(self):
        e = math.exp(self.value)
        return Var(e, (self, e))

    __radd__, __rmul__ = __add__, __mul__


def lift(x):
    return x if isinstance(x, Var) else Var(x)


@contextmanager
def recording():
    Var.tape = []
    try:
        yield Var.tape
    finally:
        Var.tape = None


def momentum(lr, mu=0.8):
    velocity = 0.0

    def update(p):
        nonlocal velocity
        velocity = mu * velocity - lr * p.grad
        p.value, p.grad = p.value + velocity, 0.0

    return update


random.seed(6)
data = [(s / 4, 2.5 * s / (4.8 + s) + random.gauss(0, 0.05)) for s in range(1, 31)]
log_vmax, log_km = params = Var(0.0), Var(0.0)
updates = [momentum(0.03) for _ in params]
for epoch in range(251):
    with recording() as tape:
        loss = sum((s * log_vmax.exp() * (s + log_km.exp()) ** -1 + -v) ** 2 for s, v in data) * (
            1 / len(data)
        )
        loss.grad = 1.0
        for node in reversed(tape):
            for parent, local in node.parents:
                parent.grad += local * node.grad
    for update, p in zip(updates, params):
        update(p)
    if epoch % 50 == 0:
        print(f"{epoch:3d} loss={loss.value:.8f} Vmax={log_vmax.exp().value:.5f} Km={log_km.exp().value:.5f}")
