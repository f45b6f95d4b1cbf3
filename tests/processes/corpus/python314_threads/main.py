"""A pool of threads sums series in decimal arithmetic, and writes them to a Zstandard stream."""

import decimal
from compression import zstd
from concurrent.futures import ThreadPoolExecutor


def zeta(s):
    decimal.getcontext().prec = 60
    return sum(1 / decimal.Decimal(n) ** s for n in range(1, 35000))


with ThreadPoolExecutor(3) as pool, zstd.open("zeta.zst", "wt") as out:
    for s, value in enumerate(pool.map(zeta, range(2, 42), buffersize=3), 2):
        print(s, value, flush=True)
        print(s, value, file=out)
