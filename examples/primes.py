"""Counts the primes below a limit with a segmented sieve.

python primes.py [LIMIT]        or        remote-run primes.py [LIMIT]
"""

import math
import sys

SEGMENT = 1_000_000
REPORT_EVERY = 100_000_000


def sieve(start: int, stop: int, primes: list[int]) -> bytearray:
    """1 for each prime from `start` up to `stop`, given the primes up to the square root of `stop`."""
    is_prime = bytearray(b"\1") * (stop - start)
    for prime in primes:
        first = max(prime * prime, -(-start // prime) * prime) - start
        is_prime[first::prime] = bytes(len(range(first, stop - start, prime)))
    return is_prime


limit = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000_000
small_primes = [n for n in range(2, math.isqrt(limit) + 1) if all(n % d for d in range(2, math.isqrt(n) + 1))]

with open("primes.csv", "w") as table:
    table.write("below,primes\n")
    count = 0
    for start in range(0, limit, SEGMENT):
        stop = min(limit, start + SEGMENT)
        count += sieve(max(2, start), stop, small_primes).count(1)
        if stop % REPORT_EVERY == 0 or stop == limit:
            print(f"{count:>11,} primes below {stop:>13,}")
            table.write(f"{stop},{count}\n")
