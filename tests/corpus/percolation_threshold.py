# -*- coding: utf-8 -*-
from __future__ import division, print_function
import getopt
import random
import sys


class UnionFind(object):
    def __init__(self, n):
        self.parent = list(range(n))

    def find(self, x):
        while self.parent[x] != x:
            self.parent[x] = self.parent[self.parent[x]]
            x = self.parent[x]
        return x

    def union(self, a, b):
        self.parent[self.find(a)] = self.find(b)


def oneTrial(L):
    uf = UnionFind(L * L + 2)
    TOP, BOTTOM = L * L, L * L + 1
    order = list(range(L * L))
    random.shuffle(order)
    isOpen = {}
    for site in order:
        isOpen[site] = 1
        r, c = divmod(site, L)
        if r == 0:
            uf.union(site, TOP)
        if r == L - 1:
            uf.union(site, BOTTOM)
        for rr, cc in ((r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1)):
            if 0 <= cc < L and rr * L + cc in isOpen:
                uf.union(site, rr * L + cc)
        if uf.find(TOP) == uf.find(BOTTOM):
            return len(isOpen) / (L * L)


def main(argv):
    opts = dict(getopt.getopt(argv[1:], "n:s:")[0])
    ntrials = int(opts.get("-n", 50))
    random.seed(int(opts.get("-s", 1)))
    for L in 8, 16, 24, 32:
        s1 = s2 = 0.0
        i = 0
        while i < ntrials:
            p = oneTrial(L)
            s1 = s1 + p
            s2 = s2 + p * p
            i = i + 1
        mean = s1 / ntrials
        err = ((s2 / ntrials - mean**2) / (ntrials - 1)) ** 0.5
        print("L = %(L)3d   p_c = %(mean).5f +/- %(err).5f" % locals())


if __name__ == "__main__":
    main(sys.argv)
