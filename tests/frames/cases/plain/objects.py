import abc
import collections
import copy
import dataclasses
import enum
import functools
import pickle
import typing
import weakref

T = typing.TypeVar("T")
Point = collections.namedtuple("Point", "x y", defaults=[0])


class Colour(enum.Flag):
    RED = enum.auto()
    BLUE = enum.auto()


class Level(enum.IntEnum):
    LOW = 1


@dataclasses.dataclass(frozen=True, slots=True, order=True)
class Key:
    name: str
    colour: Colour = Colour.RED


class Shape(abc.ABC, typing.Generic[T]):
    made: typing.ClassVar = []

    def __init_subclass__(cls):
        cls.made.append(cls.__name__)

    @abc.abstractmethod
    def area(self): ...


class Square(Shape[int]):
    def area(self):
        return 4

    @functools.cached_property
    def costly(self):
        print("working it out")
        return 7

    def __getstate__(self):
        return {}


class Circle(Shape):
    area = property(lambda self: 3)


class Attributes(dict):
    def __init__(self):
        self.__dict__ = self


class Node:
    def __init__(self, name, before):
        self.name, self.before, self.friends = name, before, {self.__class__}

    def __hash__(self):
        return hash(self.name)


@functools.lru_cache(maxsize=3, typed=True)
def noisy(n, *, power=1):
    print("computing", n)
    return [n**power]


Shape.register(Node)
square, settings = Square(), Attributes()
chain = functools.reduce(lambda before, name: Node(name, before), range(3000), None)
chain.friends.add(chain)
ring = ([],)
ring[0].append(ring)
by_key = collections.defaultdict(list)
weak = weakref.WeakValueDictionary(square=square)
seen = {id(square): "square"}
for i in range(6):
    by_key[Key(str(i % 2))].append(Point(i))
    settings.step = i
    print(square.costly, settings, noisy(i % 4, power=2) is noisy(i % 4, power=2), noisy.cache_info())
    print(Colour.RED | Colour.BLUE, Level(1) is Level.LOW, seen[id(square)], weak["square"] is square)
    print(
        Shape.made,
        Shape.__subclasses__(),
        isinstance(chain, Shape),
        chain in chain.friends,
        ring[0][0] is ring,
    )
    print(pickle.loads(pickle.dumps(by_key)) == by_key, dataclasses.asdict(copy.deepcopy(min(by_key))))
