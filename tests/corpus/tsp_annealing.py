import logging
import math
import random
import sys

logging.basicConfig(
    level=logging.INFO,
    format="%(levelname)-7s %(message)s",
    handlers=[logging.FileHandler("anneal.log", mode="w"), logging.StreamHandler(sys.stdout)],
)
log = logging.getLogger(__name__)


def cooling(t0, t1, alpha):
    while t0 > t1:
        yield t0
        t0 *= alpha


def anneal(cities, rng):
    n = len(cities)
    D = [[math.dist(a, b) for b in cities] for a in cities]
    tour = rng.sample(range(n), n)
    length = sum(D[tour[i - 1]][tour[i]] for i in range(n))
    best, best_len = tour[:], length
    for level, T in enumerate(cooling(0.5, 0.002, 0.93)):
        accepted = 0
        for _ in range(500):
            i, j = sorted(rng.sample(range(1, n), 2))
            a, b, c, d = tour[i - 1], tour[i], tour[j], tour[(j + 1) % n]
            delta = D[a][c] + D[b][d] - D[a][b] - D[c][d]
            if delta < 0 or rng.random() < math.exp(-delta / T):
                tour[i : j + 1] = reversed(tour[i : j + 1])
                length += delta
                accepted += 1
                if length < best_len:
                    best, best_len = tour[:], length
        if level % 8 == 0:
            log.log(
                logging.INFO if accepted > 5 else logging.WARNING,
                "T=%.4f length=%.4f accepted=%d",
                T,
                length,
                accepted,
            )
    return best, best_len


rng = random.Random(8)
tour, length = anneal([(rng.random(), rng.random()) for _ in range(45)], rng)
log.info("best %.6f: %s", length, "-".join(map(str, tour)))
