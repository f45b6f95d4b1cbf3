"""Walks the objects and writes instructions for `pickle`'s loader, to any depth."""

import itertools
import marshal
import operator
import pickle
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from harvester_checkpoint.frames import memory
from harvester_checkpoint.frames.heap import blame
from harvester_checkpoint.frames.heap.cookbook import Cookbook, Reference
from harvester_checkpoint.frames.heap.extents import Extent
from harvester_checkpoint.frames.heap.recipe import Recipe
from harvester_checkpoint.frames.heap.standins import Dropped, constant, sentinels
from harvester_checkpoint.frames.refusal import Unsavable

_OURS = "harvester_checkpoint.frames."
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_NUMBERS = {int, float, complex, bool, type(None)}
_PLAIN_KEYS = _NUMBERS | {str, bytes}
_BULK_FROM, _BULK_TEXT_FROM, _RAW_BYTES_FROM = 8, 1000, 1 << 12
_VISITS_MAX = 10_000
_STATE_IN_TEXT, _INTERNED = 32, 3
_ADDRESSES = range(1 << 32, 1 << 56)
_SURELY_ADDRESSES_FROM = 1 << 40
"""Below that, an ordinary number is too likely to equal one."""
_SAMPLE = 50

_index = struct.Struct("<cI").pack
_double = struct.Struct(">cd").pack


class Writer:
    """One pass. `drop` hears of each object that is left out; with None, such an object stops the pass."""

    def __init__(
        self, cookbook: Cookbook, numbers: set[type], drop: Callable[[Unsavable], None] | None
    ) -> None:
        self.text = bytearray(pickle.PROTO + bytes((4,)))
        self.extents: list[Extent] = []
        self.trail: list[Any] = []
        """The objects that lead to the one being written."""
        self._cookbook, self._drop = cookbook, drop
        self._numbers = _NUMBERS | numbers
        self._sentinels = sentinels(cookbook.baseline)
        self._addresses = cookbook.lessons.addresses
        self._places: dict[int, int] = {}
        self._written: list[object] = []
        self._visits: dict[int, int] = {}
        self._possible_addresses: set[int] = set()

    def write(self, root: object) -> None:
        text, places, trail = self.text, self._places, self.trail
        pending: list[Iterator[Any]] = [iter([root])]
        trail.append(None)
        while pending:
            for value in pending[-1]:
                if (place := places.get(id(value))) is not None:
                    text += _index(pickle.LONG_BINGET, place)
                elif not self._write_atom(value):
                    trail.append(value)
                    pending.append(self._start(value))
                    break
            else:
                pending.pop()
                trail.pop()
        text += pickle.STOP

    def objects_kept_by_address(self) -> dict[int, object]:
        """Every object by its address, if the job holds the `id` of any."""
        nodes = self._cookbook.baseline.nodes
        found = [each for each in self._possible_addresses if each in self._places or each in nodes]
        if found and min(found) < _SURELY_ADDRESSES_FROM:
            raise Unsavable("it keeps the id() of an object", "keep the object itself")
        library = {each: nodes[each].value for each in nodes} if found else {}
        return library | {id(each): each for each in self._written} if found else {}

    def _write_atom(self, value: Any) -> bool:
        kind = type(value)
        if kind is int:
            if value in _ADDRESSES:
                self._possible_addresses.add(value)
                if value in self._addresses:
                    return False
            size = (value.bit_length() + 8) // 8
            self.text += _index(pickle.LONG4, size) + value.to_bytes(size, "little", signed=True)
        elif kind is float and value == value:
            self.text += _double(pickle.BINFLOAT, value)
        elif value is None or kind is bool:
            self.text += _CONSTANTS[value]
        else:
            return False
        return True

    def _start(self, value: Any) -> Iterator[Any]:
        """What it yields is written before it goes on."""
        try:
            return self._choose(value)
        except Unsavable as refusal:
            refusal.holder = blame.holder_of(self.trail)
            if self._drop is None:
                raise
            self._drop(refusal)
            return self._follow(value, Recipe(Dropped, (refusal.what,)))

    def _choose(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if kind in (str, float) or (kind is bytes and len(value) < _RAW_BYTES_FROM):
            return self._literal(value)
        if kind is int:
            return self._follow(value, Recipe(id, (self._addresses[value],)))
        if kind is Extent:
            self.extents.append(value)
            return self._foreign(value, len(self.extents) - 1)
        if kind is Reference:
            return self._foreign(value, (value.path, value.description))
        if (
            kind in (FunctionType, type)
            and str(value.__module__).startswith(_OURS)
            and "<" not in value.__qualname__
        ):
            return self._named(value, value.__module__, value.__qualname__)
        if reference := self._cookbook.reference_to(value):
            return self._foreign(value, (reference.path, reference.description))
        if kind in (list, tuple, dict) and self._is_bulk(value):
            return self._follow(value, Recipe(pickle.loads, (pickle.dumps(value, 5),)))
        if kind is tuple:
            return self._tuple(value)
        if kind is list:
            return self._filled(value, pickle.EMPTY_LIST, list(value), pickle.APPENDS)
        if kind is dict and {*map(type, value)} <= _PLAIN_KEYS:
            items = [*itertools.chain.from_iterable(value.items())]
            return self._filled(value, pickle.EMPTY_DICT, items, pickle.SETITEMS)
        self._visits[id(value)] = visits = self._visits.get(id(value), 0) + 1
        if visits > _VISITS_MAX:
            raise Unsavable(f"a {kind.__name__} that cannot be made without itself")
        return self._follow(value, self._cookbook.recipe_for(value))

    def _is_bulk(self, container: Any) -> bool:
        """Whether it holds only things that have no identity, which `pickle` writes much faster."""
        if len(container) < _BULK_FROM:
            return False
        allowed = self._numbers | ({str, bytes} if len(container) >= _BULK_TEXT_FROM else set())
        levels = [[*container], [*container.values()]] if type(container) is dict else [container]
        for level in levels:
            kinds = {*map(type, level)}
            if not kinds <= allowed | {tuple} or (float in kinds and any(map(operator.ne, level, level))):
                return False
            sample = (each for each in (*level[:_SAMPLE], *level[-_SAMPLE:]) if type(each) is int)
            self._possible_addresses.update(suspects := [each for each in sample if each in _ADDRESSES])
            if any(each in self._addresses for each in suspects) or len(levels) > _BULK_FROM:
                return False
            if tuple in kinds:
                levels.append([inner for each in level if type(each) is tuple for inner in each])
        return True

    def _literal(self, value: Any) -> Iterator[Any]:
        if path := self._sentinels.get(id(value)):
            return self._follow(value, Recipe(constant, (marshal.dumps((value, *path)),)))
        if type(value) is float:
            self.text += _double(pickle.BINFLOAT, value)
        elif type(value) is bytes:
            self.text += _index(pickle.BINBYTES, len(value)) + value
        elif memory.byte_at(id(value) + _STATE_IN_TEXT) & _INTERNED:
            return self._interned(value)
        else:
            self._write_text(value)
        self._remember(value)
        return iter(())

    def _interned(self, value: str) -> Iterator[Any]:
        if id(sys.intern) not in self._places:
            yield from self._named(sys.intern, "sys", "intern")
        else:
            yield sys.intern
        self._write_text(value)
        self.text += pickle.TUPLE1 + pickle.REDUCE
        self._remember(value)

    def _write_text(self, value: str) -> None:
        data = value.encode("utf-8", "surrogatepass")
        self.text += pickle.BINUNICODE8 + len(data).to_bytes(8, "little") + data

    def _named(self, value: object, module: str, name: str) -> Iterator[Any]:
        self._write_text(module)
        self._write_text(name)
        self.text += pickle.STACK_GLOBAL
        self._remember(value)
        return iter(())

    def _foreign(self, value: object, key: Any) -> Iterator[Any]:
        data = marshal.dumps(key)
        self.text += _index(pickle.BINBYTES, len(data)) + data + pickle.BINPERSID
        self._remember(value)
        return iter(())

    def _tuple(self, value: tuple[Any, ...]) -> Iterator[Any]:
        self.text += pickle.MARK
        yield from value
        if not self._was_made_meanwhile(value, pickle.POP_MARK):
            self.text += pickle.TUPLE
            self._remember(value)

    def _filled(self, value: object, empty: bytes, contents: Iterable[Any], fill: bytes) -> Iterator[Any]:
        self.text += empty
        self._remember(value)
        self.text += pickle.MARK
        yield from contents
        self.text += fill

    def _follow(self, value: object, recipe: Recipe) -> Iterator[Any]:
        yield recipe.make
        self.text += pickle.MARK
        yield from recipe.arguments
        if self._was_made_meanwhile(value, pickle.POP_MARK + pickle.POP):
            return
        self.text += pickle.TUPLE + pickle.REDUCE
        self._remember(value)
        for function, *arguments in recipe.steps:
            yield function
            self.text += pickle.MARK
            yield value
            yield from arguments
            self.text += pickle.TUPLE + pickle.REDUCE + pickle.POP

    def _was_made_meanwhile(self, value: object, discard: bytes) -> bool:
        """One of its parts led back to it."""
        if (place := self._places.get(id(value))) is not None:
            self.text += discard + _index(pickle.LONG_BINGET, place)
        return place is not None

    def _remember(self, value: object) -> None:
        self._places[id(value)] = len(self._written)
        self._written.append(value)  # Alive, so that nothing else takes its address.
        self.text += pickle.MEMOIZE
