"""Digits of pi by arctangent series and by the AGM, then its continued fraction."""

from decimal import Decimal, getcontext, localcontext
from fractions import Fraction
from itertools import islice
from pathlib import Path

DIGITS = 3500
getcontext().prec = DIGITS + 10


def arccot(x):
    term = total = Decimal(1) / x
    n, last = 1, 0
    while total != last:
        last = total
        n += 2
        term /= -x * x
        total += term / n
    return total


def agm_pi():
    with localcontext() as ctx:
        ctx.prec += 20
        a, b, t = Decimal(1), Decimal("0.5").sqrt(), Decimal("0.25")
        for k in range(11):
            a, b, t = (a + b) / 2, (a * b).sqrt(), t - 2**k * ((a - b) / 2) ** 2
        result = (a + b) ** 2 / (4 * t)
    return +result


def continued_fraction(x):
    while True:
        whole, x = divmod(x, 1)
        yield whole
        if not x:
            return
        x = 1 / x


pi = 16 * arccot(5) - 4 * arccot(239)
print("methods differ by", format(abs(pi - agm_pi()), ".2E"))
text = str(pi)[:DIGITS]
Path("pi.txt").write_text(text + "\n")
print({d: text.count(d) for d in "0123456789"})
terms = list(islice(continued_fraction(Fraction(text[:700])), 500))
print(terms[:15], "max", max(terms), "sum", sum(terms))
