import random
import sys
from functools import partial, wraps
from statistics import NormalDist, fmean, geometric_mean, median
from time import perf_counter


def timed(f):
    @wraps(f)
    def inner(*a, **kw):
        start = perf_counter()
        try:
            return f(*a, **kw)
        finally:
            print(f"[{f.__name__}: {perf_counter() - start:.3f} s]", file=sys.stderr)

    return inner


def resampler(rng):
    return lambda xs: rng.choices(xs, k=len(xs))


def trimmed(xs, frac):
    k = int(len(xs) * frac)
    return fmean(sorted(xs)[k:-k])


@timed
def bias_corrected_ci(stat, a, b, draw, B=1000, level=0.95):
    observed = stat(b) - stat(a)
    boots = sorted(stat(draw(b)) - stat(draw(a)) for _ in range(B))
    z = NormalDist()
    z0 = z.inv_cdf(sum(x < observed for x in boots) / B)
    tails = map(z.inv_cdf, ((1 - level) / 2, (1 + level) / 2))
    return observed, *(boots[int((B - 1) * z.cdf(2 * z0 + t))] for t in tails)


rng = random.Random(9)
congruent, incongruent = (
    [rng.gauss(mu, 40) + rng.expovariate(1 / 90) for _ in range(70)] for mu in (450, 495)
)
estimators = {
    "mean": fmean,
    "median": median,
    "geometric": geometric_mean,
    "trim20": partial(trimmed, frac=0.2),
}

for label, est in estimators.items():
    print(
        "{:<10} {:7.2f} ms  [{:.2f}, {:.2f}]".format(
            label, *bias_corrected_ci(est, congruent, incongruent, resampler(rng))
        )
    )
