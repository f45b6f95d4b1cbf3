"""Walks the objects and writes instructions for `pickle`'s loader, to any depth."""

import itertools
import marshal
import pickle
import struct
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from harvester_checkpoint.frames import memory
from harvester_checkpoint.frames.heap import addresses, bulk, holders
from harvester_checkpoint.frames.heap.extents import Extent
from harvester_checkpoint.frames.heap.recipe import Call, Recipe
from harvester_checkpoint.frames.heap.recipe_chooser import RecipeChooser, Reference
from harvester_checkpoint.frames.heap.standins import Dropped, constant, sentinels
from harvester_checkpoint.frames.refusal import Unsavable

_OURS = "harvester_checkpoint.frames."
_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}
_PLAIN_KEYS = {int, float, complex, bool, type(None), str, bytes}
_RAW_BYTES_FROM = 1 << 12
_VISITS_MAX = 10_000
_CHECK_EVERY_BYTES = 1 << 18
_STATE_IN_TEXT = 32
_INTERNED = 3
_ADDRESSES = range(1 << 32, 1 << 56)
_HASH_SHIFT = 4
"""An object's default hash is its address without this many of the lowest bits."""
_SURELY_ADDRESSES_FROM = 1 << 40
"""Below this value, an ordinary number is too likely to equal an address by chance."""

_index = struct.Struct("<cI").pack
_double = struct.Struct(">cd").pack


class Writer:
    """Makes one pass over the objects.

    `drop` is called for each object that is left out. If it is None, such an object stops the pass.
    """

    def __init__(
        self, chooser: RecipeChooser, numbers: set[type], drop: Callable[[Unsavable], None] | None
    ) -> None:
        self.text = bytearray(pickle.PROTO + bytes((4,)))
        self.extents: list[Extent] = []
        self.trail: list[Any] = []
        """These objects lead from the root to the one that is being written."""
        self._chooser = chooser
        self._drop = drop
        self._bulk = bulk.Bulk(numbers, _ADDRESSES, expects_addresses=bool(chooser.findings.builtins))
        self._sentinels = sentinels(chooser.baseline)
        self._addresses = chooser.findings.addresses
        self._places: dict[int, int] = {}
        self._written: list[object] = []
        self._visits: dict[int, int] = {}
        self._possible_addresses: set[int] = set()

    def write(self, root: object, check: Callable[[], None]) -> None:
        """Writes everything that `root` leads to.

        `check` is called as the text grows, and may raise to stop.
        """
        text = self.text
        places = self._places
        trail = self.trail
        pending: list[Iterator[Any]] = [iter([root])]
        trail.append(None)
        check_at = 0
        while pending:
            if len(text) >= check_at:
                check()
                check_at = len(text) + _CHECK_EVERY_BYTES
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
        """Returns every object by its address if the job holds the `id` of any, and otherwise nothing."""
        nodes = self._chooser.baseline.nodes
        found = [each for each in self._possible_addresses if each in self._places or each in nodes]
        if found and min(found) < _SURELY_ADDRESSES_FROM:
            raise Unsavable("it keeps the id() of an object", addresses.KEEP_THE_OBJECT)
        library = {each: nodes[each].value for each in nodes} if found else {}
        return library | {id(each): each for each in self._written} if found else {}

    def check_addresses(self) -> None:
        """Refuses if the job holds an address, or a hash of one, that will not follow its object."""
        chooser = self._chooser
        if "id" in chooser.findings.builtins:
            objects = self._places.keys() | chooser.baseline.nodes.keys()
            for value in self._written:
                addresses.check_value(value, objects)
        if "hash" in chooser.findings.builtins:
            for number in self._possible_addresses:
                place = self._places.get(number << _HASH_SHIFT)
                if place is not None and not chooser.keeps_its_hash(value := self._written[place]):
                    raise Unsavable(
                        f"it keeps the hash() of a {type(value).__name__}", addresses.KEEP_THE_OBJECT
                    )

    def _write_atom(self, value: Any) -> bool:
        kind = type(value)
        if kind is int and not self._is_an_address(value):
            size = (value.bit_length() + 8) // 8
            self.text += _index(pickle.LONG4, size) + value.to_bytes(size, "little", signed=True)
        elif kind is float and value == value:
            self.text += _double(pickle.BINFLOAT, value)
        elif value is None or kind is bool:
            self.text += _CONSTANTS[value]
        else:
            return False
        self._remember(value)
        return True

    def _start(self, value: Any) -> Iterator[Any]:
        """Starts to write a value. Each object that the iterator yields is written before it continues."""
        try:
            return self._choose(value)
        except Unsavable as refusal:
            refusal.holder = holders.holder_of(self.trail)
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
        if reference := self._chooser.reference_to(value):
            return self._foreign(value, (reference.path, reference.description))
        if kind is tuple:
            return self._tuple(value)
        if kind is list:
            return self._list(value)
        if kind is dict and self._has_plain_keys(value):
            return self._dict(value)
        self._visits[id(value)] = visits = self._visits.get(id(value), 0) + 1
        if visits > _VISITS_MAX:
            raise Unsavable(f"a {kind.__name__} that cannot be made without itself")
        return self._follow(value, self._chooser.recipe_for(value))

    def _has_plain_keys(self, mapping: dict[Any, Any]) -> bool:
        """Returns whether the keys refer to no other objects, so that they can be hashed as soon as they are
        loaded.
        """
        if tuple not in (kinds := {*map(type, mapping)}):
            return kinds <= _PLAIN_KEYS
        inner = itertools.chain.from_iterable(each for each in mapping if type(each) is tuple)
        return (kinds - {tuple}) | {*map(type, inner)} <= _PLAIN_KEYS

    def _is_an_address(self, number: int) -> bool:
        if number in _ADDRESSES:
            self._possible_addresses.add(number)
        return number in self._addresses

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

    def _list(self, value: list[Any]) -> Iterator[Any]:
        self.text += pickle.EMPTY_LIST
        self._remember(value)
        for start in range(0, len(value), bulk.RUN_LENGTH):
            if self._bulk.takes(run := value[start : start + bulk.RUN_LENGTH]):
                yield from self._step(value, (_extend, pickle.dumps(run, 5)))
            else:
                self.text += pickle.MARK
                yield from run
                self.text += pickle.APPENDS

    def _dict(self, value: dict[Any, Any]) -> Iterator[Any]:
        self.text += pickle.EMPTY_DICT
        self._remember(value)
        all_keys = iter(value)
        all_values = iter(value.values())
        runs_left = -(-len(value) // bulk.RUN_LENGTH)  # Writing its last run may add to a library's cache.
        for _ in range(runs_left):
            keys, values = ([*itertools.islice(each, bulk.RUN_LENGTH)] for each in (all_keys, all_values))
            if self._bulk.takes(keys) and self._bulk.takes(values):
                yield from self._step(value, (_update, pickle.dumps((keys, values), 5)))
            else:
                self.text += pickle.MARK
                yield from itertools.chain.from_iterable(zip(keys, values, strict=True))
                self.text += pickle.SETITEMS

    def _follow(self, value: object, recipe: Recipe) -> Iterator[Any]:
        yield recipe.make
        self.text += pickle.MARK
        yield from recipe.arguments
        if self._was_made_meanwhile(value, pickle.POP_MARK + pickle.POP):
            return
        self.text += pickle.TUPLE + pickle.REDUCE
        self._remember(value)
        for step in recipe.steps:
            yield from self._step(value, step)

    def _step(self, value: object, step: Call) -> Iterator[Any]:
        yield step[0]
        self.text += pickle.MARK
        yield value
        yield from step[1:]
        self.text += pickle.TUPLE + pickle.REDUCE + pickle.POP

    def _was_made_meanwhile(self, value: object, discard: bytes) -> bool:
        """Handles a value that was written already, because one of its own parts led back to it."""
        if (place := self._places.get(id(value))) is not None:
            self.text += discard + _index(pickle.LONG_BINGET, place)
        return place is not None

    def _remember(self, value: object) -> None:
        self._places[id(value)] = len(self._written)
        self._written.append(value)  # It is kept alive so that nothing else takes its address.
        self.text += pickle.MEMOIZE


def _extend(target: list[Any], run: bytes) -> None:
    target += pickle.loads(run)


def _update(target: dict[Any, Any], run: bytes) -> None:
    target.update(zip(*pickle.loads(run), strict=True))
