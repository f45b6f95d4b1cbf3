"""Three pools, one under each start method, simulate epidemics side by side."""

import multiprocessing, random


def epidemic(seed):
    rng = random.Random(seed)
    healthy, ill, peak = 70000, 50, 0
    while ill:
        if rng.random() < healthy / (healthy + 25000):
            healthy, ill = healthy - 1, ill + 1
        else:
            ill -= 1
        peak = max(peak, ill)
    return healthy, peak


if __name__ == "__main__":
    pools = [multiprocessing.get_context(method).Pool(1) for method in ("fork", "spawn", "forkserver")]
    for run in range(50):
        pending = [pool.apply_async(epidemic, [3 * run + i]) for i, pool in enumerate(pools)]
        print(run, [each.get() for each in pending], flush=True)
    for pool in pools:
        pool.close()
        pool.join()
