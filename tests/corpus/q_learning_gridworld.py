import random
from collections import defaultdict, deque
from enum import IntEnum

MAP = ["S..#....", ".#.#.##.", ".#...X..", ".###.#..", "....X..G"]


class Action(IntEnum):
    UP = 0
    RIGHT = 1
    DOWN = 2
    LEFT = 3


def step(state, action):
    r, c = state
    if random.random() < 0.05:
        action = Action((action + random.choice((1, 3))) % 4)
    match action:
        case Action.UP:
            r -= 1
        case Action.DOWN:
            r += 1
        case Action.LEFT:
            c -= 1
        case _:
            c += 1
    if not (0 <= r < len(MAP) and 0 <= c < len(MAP[0])) or MAP[r][c] == "#":
        return state, -1, False
    reward = {"G": 30, "X": -30}.get(MAP[r][c], -1)
    return (r, c), reward, MAP[r][c] in "GX"


random.seed(0)
Q = defaultdict(lambda: [0.0] * len(Action))
recent = deque(maxlen=100)
eps, alpha, gamma = 1.0, 0.3, 0.97

try:
    for episode in range(1, 1201):
        s, done, ret, t = (0, 0), False, 0, 0
        while not done and t < 100:
            a = random.choice(list(Action)) if random.random() < eps else max(Action, key=Q[s].__getitem__)
            s2, reward, done = step(s, a)
            Q[s][a] += alpha * (reward + gamma * max(Q[s2]) * (not done) - Q[s][a])
            s, ret, t = s2, ret + reward, t + 1
        recent.append(ret)
        eps = max(0.05, eps * 0.99)
        if episode % 200 == 0:
            print(f"episode {episode:4}  eps {eps:.3f}  return {sum(recent) / len(recent):.2f}")
except KeyboardInterrupt:
    print("stopped early")

for r, row in enumerate(MAP):
    print("".join(ch if ch in "#XG" else "^>v<"[Q[r, c].index(max(Q[r, c]))] for c, ch in enumerate(row)))
print("V(start) =", max(Q[0, 0]))
