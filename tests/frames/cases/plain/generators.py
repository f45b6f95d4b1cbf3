import collections
import functools
import itertools
import operator


def numbers(n):
    try:
        for i in range(n):
            yield i * 1.1
    finally:
        print("closing", n)


def delegating(n):
    first = yield from numbers(n)
    yield from itertools.chain(numbers(1), [first])


def averager():
    total = count = 0
    while True:
        for _ in range(2):
            count += 0.5
        total += yield total / count


def slow(x):
    for _ in range(2):
        x += 0.1
    return x


fresh, done, average = numbers(2), numbers(0), averager()
list(done)
next(average)
for i, x in enumerate(itertools.islice(delegating(3), 5)):
    print(i, x, average.send(i))
left, right = itertools.tee(numbers(3))
print(next(left), [*zip(left, right, strict=False)], next(done, "ended"), list(fresh))
print(repr(sum(slow(10.0**i) for i in [16, 1, -3, 2, 0])), sum(sum(j for j in range(i)) for i in range(4)))
print(repr(sum((x for x in [1e16, 1.0, 1.0, 1.0, -1e16, 0.1]), 0.3)), sum(([i] for i in range(3)), []))
print(max(numbers(3)), min(numbers(3)), sorted(-x for x in numbers(3)), tuple(numbers(2)), set(numbers(3)))
print(
    "-".join(str(x) for x in ["", 1, 2]), dict((i, slow(i)) for i in range(3)), any(x > 2 for x in numbers(4))
)
print(list(map(slow, range(3))), functools.reduce(operator.sub, numbers(4)), collections.Counter(numbers(2)))
for y in map(slow, range(2)):
    print(y, sorted(range(3), key=slow))
