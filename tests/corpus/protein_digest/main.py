"""In-silico tryptic digest and a search of noisy precursor masses."""

import random
import tempfile
from bisect import bisect_left, bisect_right
from collections import Counter

from chemistry import digest, mass, residues


def main():
    rng = random.Random(57)
    index = []
    with tempfile.TemporaryFile("w+") as db:
        for i in range(250):
            db.write(f"P{i:04d}\t{''.join(rng.choices(list(residues()), k=rng.randint(150, 400)))}\n")
        db.seek(0)
        for line in db:
            accession, seq = line.split()
            index.extend((mass(p), p, accession) for p in digest(seq, missed=2))
    index.sort()
    masses = [row[0] for row in index]
    print(len(index), "peptides")

    for ppm in (1, 5, 25):
        matches = Counter()
        for true in rng.sample(masses, 3000):
            seen = true * (1 + rng.gauss(0, 1e-6))
            tol = seen * ppm * 1e-6
            matches[min(3, bisect_right(masses, seen + tol) - bisect_left(masses, seen - tol))] += 1
        print(f"{ppm:2d} ppm: none {matches[0]}, unique {matches[1]}, two {matches[2]}, more {matches[3]}")


if __name__ == "__main__":
    main()
