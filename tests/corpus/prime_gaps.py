# segmented sieve: record gaps, twin primes, and the race mod 4
from collections import Counter
from itertools import compress, pairwise
from math import isqrt, log

LIMIT = 2_500_000
SEG = 50_000


def primes(limit):
    base = [p for p in range(2, isqrt(limit) + 1) if all(p % q for q in range(2, isqrt(p) + 1))]
    for lo in range(2, limit, SEG):
        hi = min(lo + SEG, limit)
        flags = bytearray([1]) * (hi - lo)
        for p in base:
            start = max(p * p, -(-lo // p) * p)
            flags[start - lo :: p] = bytes(len(range(start, hi, p)))
        yield from compress(range(lo, hi), flags)


gaps = Counter()
record = lead = behind = 0
for p, q in pairwise(primes(LIMIT)):
    g = q - p
    gaps[g] += 1
    lead += q % 4 - 2
    behind += lead < 0
    if g > record:
        record = g
        print(f"gap {g:4d} after {p:>9,d}  merit {g / log(p):.3f}")

print("pi(x) =", gaps.total() + 1, " twins =", gaps[2])
print("commonest gaps", gaps.most_common(5))
print("3 mod 4 leads by", lead, "and trailed at", behind, "primes")
