from random import seed, random
from math import exp

seed(11)
N = 40
reps = 90


def next_gen(k, s):
    p = k * (1 + s) / (k * (1 + s) + N - k)
    return sum(1 for _ in range(N) if random() < p)


def run(s, k=4):
    gens = 0
    while 0 < k < N:
        k = next_gen(k, s)
        gens += 1
    return k == N, gens


def diffusion(s, p=4 / N):
    try:
        return (1 - exp(-2 * N * s * p)) / (1 - exp(-2 * N * s))
    except ZeroDivisionError:
        return p


results = {s: [run(s) for r in range(reps)] for s in [-0.02, -0.01, 0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5]}

print("s\tP_fix\ttheory\tmean time")
for s, res in results.items():
    fixed, times = zip(*res)
    print("{}\t{:.3f}\t{:.3f}\t{:.2f}".format(s, sum(fixed) / reps, diffusion(s), sum(times) / reps))
