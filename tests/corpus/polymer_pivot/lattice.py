from random import choice, randrange

import tally

SYMMETRIES = [
    (0, -1, 1, 0),
    (0, 1, -1, 0),
    (-1, 0, 0, -1),
    (1, 0, 0, -1),
    (-1, 0, 0, 1),
    (0, 1, 1, 0),
    (0, -1, -1, 0),
]


def rod(n):
    return [(i, 0) for i in range(n + 1)]


def r2(walk):
    return walk[-1][0] ** 2 + walk[-1][1] ** 2


def pivot(walk):
    k = randrange(1, len(walk) - 1)
    a, b, c, d = choice(SYMMETRIES)
    px, py = walk[k]
    new = walk[:k] + [
        (px + a * (x - px) + b * (y - py), py + c * (x - px) + d * (y - py)) for x, y in walk[k:]
    ]
    if len(set(new)) == len(new):
        return new
    tally.rejected += 1
    return walk
