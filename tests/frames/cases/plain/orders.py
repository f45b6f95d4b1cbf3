import collections
import itertools
import math
import random
import sys

words = {f"w{i}" for i in range(40)}
numbers = set(range(0, 640, 16))
scores = dict.fromkeys("abcdef", 0)
ordered = collections.OrderedDict(scores)
for (name, score), (_, other) in zip(scores.items(), ordered.items(), strict=True):
    scores["f"] = ordered["f"] = score + ord(name)
    numbers.pop()
    numbers.add(ord(name) * 64)
    words.discard(next(iter(words)))
    words.add(name)
    print(score, other, list(numbers)[:9], list(words)[:5])
for name in reversed(scores):
    print(name, [each for each in {"x", "y", "z", 8, 16, 0}])


class Agent:
    pass


agents = {Agent() for _ in range(30)}
at_first = list(agents)
missing, text = [math.nan] * 20, sys.intern("".join(["a", "b"]))
queue = collections.deque(range(5), maxlen=5)
generator = random.Random(1)
random.seed(2)
for a, b in itertools.pairwise(itertools.accumulate(itertools.islice(itertools.cycle([1, 2]), 7))):
    queue.append(a)
    print(b, list(agents) == at_first, math.nan in missing, text is sys.intern("ab"), queue)
    print(generator.gauss(), random.random())
