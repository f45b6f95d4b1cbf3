"""Compare selection schemes on an NK landscape."""

import copy
import pickle
import random
from abc import ABC, abstractmethod
from operator import attrgetter

N, K = 24, 3
random.seed(77)
TABLES = [[random.random() for _ in range(2 ** (K + 1))] for _ in range(N)]
by_fitness = attrgetter("fitness")


class Individual:
    evaluations = 0

    def __init__(self):
        self.genes = [random.getrandbits(1) for _ in range(N)]
        self.evaluate()

    def evaluate(self):
        Individual.evaluations += 1
        ring = "".join(map(str, self.genes + self.genes[:K]))
        self.fitness = sum(t[int(ring[i : i + K + 1], 2)] for i, t in enumerate(TABLES)) / N


class Selection(ABC):
    @abstractmethod
    def pick(self, population): ...

    def breed(self, population):
        child = copy.deepcopy(self.pick(population))
        cut = random.randrange(N)
        child.genes[cut:] = self.pick(population).genes[cut:]
        child.genes = [g ^ (random.random() < 1 / N) for g in child.genes]
        child.evaluate()
        return child


class Tournament(Selection):
    def pick(self, population):
        return max(random.sample(population, 3), key=by_fitness)


class Roulette(Selection):
    def pick(self, population):
        return random.choices(population, [p.fitness**4 for p in population])[0]


champions = {}
for scheme in Selection.__subclasses__():
    selector = scheme()
    pop = [Individual() for _ in range(30)]
    for gen in range(35):
        pop = [max(pop, key=by_fitness)] + [selector.breed(pop) for _ in pop[1:]]
        if gen % 7 == 6:
            print(scheme.__name__, gen, f"{sum(map(by_fitness, pop)) / len(pop):.5f}")
    champions[scheme.__name__] = max(pop, key=by_fitness)

with open("champions.pkl", "wb") as f:
    pickle.dump(champions, f)
with open("champions.pkl", "rb") as f:
    for name, ind in pickle.load(f).items():
        print(name, ind.genes, round(ind.fitness, 6))
print(Individual.evaluations, "evaluations")
