"""Gibbs sampler for a Poisson process whose rate changes once."""

import argparse
import csv
import math
import random
import statistics
from itertools import accumulate

parser = argparse.ArgumentParser()
parser.add_argument("--draws", type=int, default=1200)
parser.add_argument("--burn", type=int, default=200)
parser.add_argument("--chains", type=int, default=3)
parser.add_argument("--trace", type=argparse.FileType("w"), default="trace.csv")
args = parser.parse_args()


def poisson(lam):
    k, t = 0, random.expovariate(lam)
    while t < 1:
        k, t = k + 1, t + random.expovariate(lam)
    return k


random.seed(1851)
y = [poisson(3.1 if i < 28 else 1.2) for i in range(70)]
S, n = [0, *accumulate(y)], len(y)

writer = csv.DictWriter(args.trace, ["chain", "draw", "early", "late", "tau"], lineterminator="\n")
writer.writeheader()
chains = []
for c in range(args.chains):
    tau = random.randrange(1, n)
    kept = []
    for it in range(-args.burn, args.draws):
        early = random.gammavariate(2 + S[tau], 1 / (1 + tau))
        late = random.gammavariate(2 + S[n] - S[tau], 1 / (1 + n - tau))
        logp = [S[k] * math.log(early / late) + k * (late - early) for k in range(1, n)]
        top = max(logp)
        tau = random.choices(range(1, n), [math.exp(v - top) for v in logp])[0]
        if it >= 0:
            kept.append(early)
            if it % 10 == 0:
                writer.writerow(dict(chain=c, draw=it, early=early, late=late, tau=tau))
    chains.append(kept)
    print("chain", c, "early rate", round(statistics.fmean(kept), 5), "last tau", tau)
args.trace.close()

W = statistics.fmean(map(statistics.variance, chains))
B = statistics.variance(map(statistics.fmean, chains))
print("R-hat %.5f" % math.sqrt(1 - 1 / args.draws + B / W))
