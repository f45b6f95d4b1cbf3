import collections

import sympy
from sympy.ntheory import factorint

fate = {1: "terminates"}
cycles = []


def s(n):
    total = 1
    for p, e in factorint(n).items():
        total *= (p ** (e + 1) - 1) // (p - 1)
    return int(total) - n


for start in range(2, 8000):
    path, n = [], start
    while n not in fate and n not in path and n < 10**6:
        path.append(n)
        n = s(n)
    if n in path:
        cycles.append(path[path.index(n) :])
        outcome = "cycle"
    else:
        outcome = fate.get(n, "escapes")
    fate.update((m, outcome) for m in path)

print(collections.Counter(fate[n] for n in range(1, 8000)))
print("cycles:", cycles)
print(len(fate), "numbers visited,", sum(map(sympy.isprime, fate)), "prime")
