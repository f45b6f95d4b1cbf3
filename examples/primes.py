"""Counts the primes below a limit with a segmented sieve, and can move between any two segments.

python primes.py [LIMIT]        or        remote-run primes.py [LIMIT]
"""

import math
import sys

import harvester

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
    state = harvester.state(reached=2, count=0)
    while state.reached < limit:
        stop = min(limit, (state.reached // SEGMENT + 1) * SEGMENT)
        state.count += sieve(state.reached, stop, small_primes).count(1)
        state.reached = stop
        if stop % REPORT_EVERY == 0 or stop == limit:
            print(f"{state.count:>11,} primes below {stop:>13,}")
            table.write(f"{stop},{state.count}\n")
        harvester.safepoint()
