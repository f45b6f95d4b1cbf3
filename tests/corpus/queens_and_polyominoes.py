from functools import reduce
from itertools import chain


def queens(n, placed=()):
    if len(placed) == n:
        yield placed
        return
    row = len(placed)
    for col in range(n):
        if all(col != c and abs(col - c) != row - r for r, c in enumerate(placed)):
            yield from queens(n, placed + (col,))


def normalise(cells):
    cells = list(cells)
    x0, y0 = map(min, zip(*cells))
    return frozenset((x - x0, y - y0) for x, y in cells)


border = lambda p: {(x + a, y + b) for x, y in p for a, b in [(1, 0), (0, 1), (-1, 0), (0, -1)]} - p
children = lambda p: map(lambda cell: normalise(p | {cell}), border(p))


def grow(shapes, size):
    bigger = set(chain.from_iterable(map(children, shapes)))
    print("fixed polyominoes of size", size, "=", len(bigger))
    return bigger


for n in range(4, 9):
    solutions = list(queens(n))
    print(n, "queens:", len(solutions), "first", solutions[0])

final = reduce(grow, range(2, 9), {frozenset({(0, 0)})})
print("total site perimeter", sum(len(border(p)) for p in final))
