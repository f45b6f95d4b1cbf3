"""Workers fill a histogram that a manager keeps, under the manager's lock."""

import multiprocessing, random, time


def sample(histogram, lock, seed):
    rng = random.Random(seed)
    for _ in range(25):
        key = sum(rng.randrange(6) for _ in range(300)) // 20
        with lock:
            histogram[key] = histogram.get(key, 0) + 1
        time.sleep(0.001)


if __name__ == "__main__":
    with multiprocessing.Manager() as manager, multiprocessing.Pool(2) as pool:
        histogram, lock = manager.dict(), manager.Lock()
        for batch in range(25):
            pool.starmap(sample, [(histogram, lock, 3 * batch + i) for i in range(3)])
            print(batch, sorted(histogram.items()), flush=True)
