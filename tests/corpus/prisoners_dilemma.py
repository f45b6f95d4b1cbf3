"""Noisy round robin followed by replicator dynamics."""

import random
from contextlib import redirect_stdout
from itertools import combinations_with_replacement

PAYOFF = {"CC": 3, "CD": 0, "DC": 5, "DD": 1}
STRATEGIES = {}
rng = random.Random(1980)


def strategy(fn):
    STRATEGIES[fn.__name__] = fn
    return fn


@strategy
def defector():
    while True:
        yield "D"


@strategy
def tit_for_tat():
    other = "C"
    while True:
        other = yield other


@strategy
def generous():
    move = "C"
    while True:
        other = yield move
        move = "C" if rng.random() < 0.3 else other


@strategy
def win_stay():
    move = "C"
    while True:
        move = "C" if (yield move) == move else "D"


def play(a, b, rounds=200, noise=0.02):
    players = STRATEGIES[a](), STRATEGIES[b]()
    moves = [next(p) for p in players]
    sa = sb = 0
    for _ in range(rounds):
        x, y = ("DC"[m == "D"] if rng.random() < noise else m for m in moves)
        sa, sb = sa + PAYOFF[x + y], sb + PAYOFF[y + x]
        moves = players[0].send(y), players[1].send(x)
    return sa / rounds, sb / rounds


A = {}
with open("matches.txt", "w") as f, redirect_stdout(f):
    for a, b in combinations_with_replacement(STRATEGIES, 2):
        scores = [play(a, b) for _ in range(40)]
        A[a, b], A[b, a] = (sum(col) / len(col) for col in zip(*scores))
        print(a, "vs", b, round(A[a, b], 4), round(A[b, a], 4))

share = dict.fromkeys(STRATEGIES, 1 / len(STRATEGIES))
for gen in range(201):
    fit = {a: share[a] * sum(A[a, b] * share[b] for b in share) for a in share}
    share = {a: v / sum(fit.values()) for a, v in fit.items()}
    if gen % 40 == 0:
        print(gen, {a: round(v, 5) for a, v in share.items()})
