import functools
import sys

sys.setrecursionlimit(10000)


def memoize(fn):
    table = {}

    @functools.wraps(fn)
    def wrapper(*args):
        if args not in table:
            table[args] = fn(*args)
        return table[args]

    wrapper.table = table
    return wrapper


@functools.lru_cache(maxsize=None)
def parts(n, largest):
    """Partitions of n with no part above `largest`."""
    if n == 0:
        return 1
    if largest == 0:
        return 0
    rest = n - largest
    return parts(n, largest - 1) + parts(rest, min(rest, largest))


@memoize
def p(n):
    """The same count from the pentagonal number recurrence."""
    if n < 2:
        return int(n >= 0)
    total, k = 0, 1
    while (g := k * (3 * k - 1) // 2) <= n:
        total += (-1) ** (k + 1) * (p(n - g) + p(n - g - k))
        k += 1
    return total


for n in range(40, 401, 40):
    assert parts(n, n) == p(n)
    print(n, parts(n, n))

for m, r in [(5, 4), (7, 5), (11, 6), (13, 7)]:
    residues = list(map(lambda n: p(n) % m, range(r, 1500, m)))
    print(f"p({m}k+{r}) mod {m}:", "always 0" if not any(residues) else f"sum {sum(residues)}")
print(len(p.table), "and", parts.cache_info().currsize, "values stored")
