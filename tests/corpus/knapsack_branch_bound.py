import heapq
import random
from dataclasses import dataclass, field
from typing import NamedTuple


class Item(NamedTuple):
    value: int
    weight: int


@dataclass(order=True, frozen=True)
class Node:
    priority: float
    level: int = field(compare=False, default=0)
    value: int = field(compare=False, default=0)
    room: int = field(compare=False, default=0)
    taken: frozenset[int] = field(compare=False, default=frozenset())


def solve(items: list[Item], capacity: int) -> tuple[Node, int]:
    items = sorted(items, key=lambda it: it.weight / it.value)

    def bound(level: int, value: float, room: int) -> float:
        for v, w in items[level:]:
            if w > room:
                return value + v * room / w
            value, room = value + v, room - w
        return value

    best = Node(-bound(0, 0, capacity), room=capacity)
    heap, expanded = [best], 0
    while heap and -(node := heapq.heappop(heap)).priority >= best.value + 1:
        if node.level == len(items):
            continue
        expanded += 1
        item = items[node.level]
        for x in (1, 0):
            value, room = node.value + x * item.value, node.room - x * item.weight
            if room < 0:
                continue
            taken = node.taken | {node.level} if x else node.taken
            child = Node(-bound(node.level + 1, value, room), node.level + 1, value, room, taken)
            if value > best.value:
                best = child
            heapq.heappush(heap, child)
    return best, expanded


if __name__ == "__main__":
    for seed in range(80):
        rng = random.Random(seed)
        weights = [rng.randint(20, 200) for _ in range(36)]
        best, expanded = solve([Item(w + rng.randint(5, 40), w) for w in weights], sum(weights) // 2)
        print(f"{seed=} {best.value=} {expanded=} items={len(best.taken)}")
