from typing import Protocol

import numpy as np
from tqdm import tqdm

ARMS = np.array([0.2, 0.35, 0.5, 0.55, 0.6])


class Policy(Protocol):
    def choose(self, t: int) -> int: ...
    def learn(self, arm: int, reward: bool) -> None: ...


class Base:
    registry = []

    def __init_subclass__(cls):
        Base.registry.append(cls)

    def __init__(self, rng):
        self.rng = rng
        self.wins, self.pulls = np.ones(len(ARMS)), np.full(len(ARMS), 2.0)

    def learn(self, arm, reward):
        self.wins[arm] += reward
        self.pulls[arm] += 1


class Greedy(Base):
    def choose(self, t):
        return self.rng.integers(len(ARMS)) if self.rng.random() < 0.1 else np.argmax(self.wins / self.pulls)


class UCB(Base):
    def choose(self, t):
        return np.argmax(self.wins / self.pulls + np.sqrt(2 * np.log(t + 1) / self.pulls))


class Thompson(Base):
    def choose(self, t):
        return self.rng.beta(self.wins, self.pulls - self.wins).argmax()


def regrets(policy: Policy, rng, horizon=500):
    for t in range(horizon):
        arm = policy.choose(t)
        policy.learn(arm, rng.random() < ARMS[arm])
        yield ARMS.max() - ARMS[arm]


for cls in tqdm(Base.registry, desc="policy"):
    runs = np.array(
        [
            np.fromiter(regrets(cls(rng), rng), float).cumsum()
            for rng in tqdm(list(map(np.random.default_rng, range(8))), leave=False)
        ]
    )
    print(f"{cls.__name__:9}", runs.mean(0)[99::100].round(2), "sd", runs[:, -1].std().round(3))
