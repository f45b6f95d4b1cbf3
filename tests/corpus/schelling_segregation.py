import random
from enum import Enum
from itertools import product


class Group(Enum):
    RED = "x"
    BLUE = "o"


class Household:
    def __init__(self, city, group, cell):
        self.city, self.group, self.cell = city, group, cell
        self.moves = 0

    def similarity(self):
        near = list(self.city.neighbours(self.cell))
        return sum(n.group is self.group for n in near) / len(near) if near else 1.0


class City:
    def __init__(self, size, tolerance, seed=0):
        self.size, self.tolerance = size, tolerance
        self.rng = random.Random(seed)
        self.empty = list(product(range(size), repeat=2))
        self.rng.shuffle(self.empty)
        self.grid = {}
        self.households = set()
        while len(self.empty) > size * size // 8:
            h = Household(self, self.rng.choice(list(Group)), self.empty.pop())
            self.grid[h.cell] = h
            self.households.add(h)

    def neighbours(self, cell):
        for dx, dy in product((-1, 0, 1), repeat=2):
            key = (cell[0] + dx) % self.size, (cell[1] + dy) % self.size
            if key != cell and key in self.grid:
                yield self.grid[key]

    def step(self):
        unhappy = {h for h in self.households if h.similarity() < self.tolerance}
        for h in sorted(unhappy, key=lambda h: h.cell):
            k = self.rng.randrange(len(self.empty))
            del self.grid[h.cell]
            h.cell, self.empty[k] = self.empty[k], h.cell
            self.grid[h.cell] = h
            h.moves += 1
        return len(unhappy)

    def __str__(self):
        return "\n".join(
            "".join(self.grid[i, j].group.value if (i, j) in self.grid else "." for j in range(self.size))
            for i in range(self.size)
        )


if __name__ == "__main__":
    for tol in (0.3, 0.5, 0.7):
        city = City(20, tol)
        for year in range(40):
            if not city.step():
                print(f"tolerance {tol}: settled after {year} rounds")
                break
        else:
            print(f"tolerance {tol}: still moving")
        print("moves:", sum(h.moves for h in city.households))
        print(city)
