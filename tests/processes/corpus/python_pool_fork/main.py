"""A forked pool runs percolation trials, and replaces its workers as it goes."""

import json, multiprocessing, random

SIZE = 230


def trial(seed):
    rng = random.Random(seed)
    free = {(x, y) for x in range(SIZE) for y in range(SIZE) if rng.random() < 0.6}
    front, reached = [(0, y) for y in range(SIZE)], 0
    while front:
        x, y = cell = front.pop()
        if cell in free:
            free.remove(cell)
            reached += 1
            front += [(x + 1, y), (x - 1, y), (x, y + 1), (x, y - 1)]
    return reached


sizes = []
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=9) as pool:
    for size in pool.imap(trial, range(100)):
        sizes.append(size)
        print("trial", len(sizes), "reached", size, flush=True)
with open("sizes.json", "w") as out:
    json.dump(sizes, out)
