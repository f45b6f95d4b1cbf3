"""Each generation of a search gets a new executor from the fork server."""

import multiprocessing, random
from concurrent.futures import ProcessPoolExecutor


def climb(start):
    x, seed = start
    rng = random.Random(seed)
    cost = lambda x: (x * x - 2) ** 2
    for _ in range(50000):
        x = min(x, x + rng.gauss(0, 1e-6), key=cost)
    return cost(x), x


if __name__ == "__main__":
    best = 3.0
    for generation in range(7):
        with ProcessPoolExecutor(2, multiprocessing.get_context("forkserver")) as pool:
            found = []
            for result in pool.map(climb, [(best, 10 * generation + i) for i in range(4)]):
                found.append(result)
                print(generation, result, flush=True)
        best = min(found)[1]
