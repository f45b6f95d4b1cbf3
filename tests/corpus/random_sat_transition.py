import json
import os
import random

N_VARS = 22
calls = 0


class Solved(Exception):
    def __init__(self, assignment):
        super().__init__(len(assignment))
        self.assignment = assignment


def dpll(clauses, trail):
    global calls
    calls += 1
    if not clauses:
        raise Solved(trail)
    shortest = min(clauses, key=len)
    if not shortest:
        return
    lit = shortest[0]
    for choice in [lit] if len(shortest) == 1 else [lit, -lit]:
        dpll([[x for x in c if x != -choice] for c in clauses if choice not in c], trail + [choice])


def formula(m):
    return [[v * random.choice((1, -1)) for v in random.sample(range(1, N_VARS + 1), 3)] for _ in range(m)]


random.seed(426)
results = []
for ratio in (3.0, 3.5, 4.0, 4.5, 5.0, 6.0):
    calls = sat = 0
    for trial in range(12):
        cnf = formula(int(ratio * N_VARS))
        try:
            dpll(cnf, [])
        except Solved as s:
            assert all(set(c) & set(s.assignment) for c in cnf)
            sat += 1
    results.append({"ratio": ratio, "sat": sat, "calls": calls})
    print(results[-1], flush=True)
    with open("transition.json.tmp", "w") as f:
        json.dump(results, f)
    os.replace("transition.json.tmp", "transition.json")
