"""Exact Gram-Schmidt for the weight 1 + x^2 on [-1, 1]."""

from functools import cache

from sympy import QQ, Poly, Rational, Symbol, factorint, latex

x = Symbol("x")
WEIGHT = Poly(1 + x**2, x, domain=QQ)


def inner(p, q):
    antiderivative = (p * q * WEIGHT).integrate()
    return antiderivative.eval(1) - antiderivative.eval(-1)


@cache
def basis(n):
    p = Poly(x**n, x, domain=QQ)
    for j in range(n):
        p -= basis(j) * (inner(p, basis(j)) / inner(basis(j), basis(j)))
    return p


with open("polynomials.tex", "w") as tex:
    tex.write("\\begin{align}\n")
    for n in range(1, 15):
        beta = Rational(inner(basis(n), basis(n)), inner(basis(n - 1), basis(n - 1)))
        tex.write(f"p_{{{n}}} &= {latex(basis(n).as_expr())} \\\\\n")
        print(n, beta, f"{float(beta):.8f}", factorint(beta.q))
    tex.write("\\end{align}\n")
