import functools


def count(n, *rest, step=1, **others):
    total = 0
    for i in range(0, n, step):
        total += i
    del rest
    return total, sorted(locals())


class Base:
    def __init__(self, n):
        self.items = []
        for i in range(n):
            self.items.append(i)

    def __call__(self):
        return [count(i)[0] for i in self.items]


class Child(Base):
    __slots__ = ("__secret",)

    def __init__(self, n):
        super().__init__(n)
        self.__secret = (lambda: self.items)()
        for _ in range(2):
            print(__class__.__name__, super().__call__(), self.__secret is self.items)


def counter():
    value = 0

    def bump():
        nonlocal value
        for _ in range(2):
            value += 1
        return value

    return bump, lambda: value


def depth(n):
    return 0 if n == 0 else depth(n - 1) + 1 if n > 3 else depth(n - 1) + count(3)[0]


bump, peek = counter()
for _ in range(3):
    print(Child(2)(), bump(), peek(), functools.partial(count, 4, step=2)(), count(*[3, 4], x=1))
print({k: [bump() for _ in range(k)] for k in range(3)}, depth(12))
print(eval("count(3)"), __name__, __file__.endswith("calls.py"))
