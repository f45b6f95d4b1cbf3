#!/usr/bin/env python
# all-vs-all global alignment of a simulated gene family
import random
import sys
import textwrap

MATCH, MISMATCH, GAP = 2, -1, -2


def mutate(seq, rate):
    res = ""
    for c in seq:
        u = random.random()
        if u < rate:
            res += random.choice("ACGT")
        elif u < 1.2 * rate:
            pass
        else:
            res += c
    return res


def readFasta(handle):
    name, parts = None, []
    for line in handle:
        if line[0] == ">":
            if name:
                yield name, "".join(parts)
            name, parts = line[1:].strip(), []
        else:
            parts.append(line.strip())
    yield name, "".join(parts)


def align(a, b):
    F = [[GAP * (i + j) for j in range(len(b) + 1)] for i in range(len(a) + 1)]
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            sc = MATCH if a[i - 1] == b[j - 1] else MISMATCH
            F[i][j] = max(F[i - 1][j - 1] + sc, F[i - 1][j] + GAP, F[i][j - 1] + GAP)
    same = 0
    while i > 0 and j > 0:
        if F[i][j] == F[i - 1][j] + GAP:
            i -= 1
        elif F[i][j] == F[i][j - 1] + GAP:
            j -= 1
        else:
            i, j = i - 1, j - 1
            same += a[i] == b[j]
    return F[-1][-1], same


random.seed(5)
family = ["".join(random.choices("ACGT", k=100))]
while len(family) < 8:
    family.append(mutate(random.choice(family), 0.12))

f = open("family.fa", "w")
for n, seq in enumerate(family):
    f.write(">seq%02d\n%s\n" % (n, textwrap.fill(seq, 60)))
f.close()

seen = []
for name, seq in readFasta(open("family.fa")):
    for other, seq2 in seen:
        sys.stdout.write("%s %s " % (other, name))
        sys.stdout.write("score=%d identical=%d\n" % align(seq, seq2))
    seen.append((name, seq))
