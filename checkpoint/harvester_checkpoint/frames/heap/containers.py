"""Python's containers, their views and their iterators."""

import collections
import contextlib
import ctypes
import gc
import itertools
import operator
import sys
from array import array
from collections.abc import Callable
from types import MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

from harvester_checkpoint.frames import memory
from harvester_checkpoint.frames.heap.instances import blank
from harvester_checkpoint.frames.heap.recipe import Call, Recipe, Recipes, finally_, own_reduction
from harvester_checkpoint.frames.refusal import NotHere

_FILL, _MASK, _TABLE, _HASH, _FINGER, _SMALL_TABLE = 16, 32, 40, 48, 56, 64
_SMALL_SLOTS = 8
_USED, _POSITION, _LEFT = 24, 32, 48
"""Of a dict's iterator."""


def _mapping(mapping: Any, base: Any = dict) -> Recipe:
    keys, values = [*base.keys(mapping)], [*base.values(mapping)]
    steps: list[Call] = [(_fill_mapping, base, keys, values)]
    if isinstance(mapping, collections.defaultdict):
        steps.insert(0, (object.__setattr__, "default_factory", mapping.default_factory))
    native = collections.defaultdict if isinstance(mapping, collections.defaultdict) else base
    return Recipe(blank, (native, type(mapping)), steps)


def _fill_mapping(mapping: Any, base: Any, keys: list[Any], values: list[Any], again: bool = True) -> None:
    """A key in a cycle may not know its hash yet."""
    with contextlib.suppress(*[Exception] * again):
        base.clear(mapping)
        for key, value in zip(keys, values, strict=True):
            base.__setitem__(mapping, key, value)
    if again and not {*map(type, keys)} <= {str, int}:
        finally_(mapping, _fill_mapping, base, keys, values, False)


def _set(collection: Any) -> Recipe:
    """Its table is copied slot by slot, since both its order and its future order depend on its history."""
    base: Any = set if isinstance(collection, set) else frozenset
    slots = memory.word(id(collection) + _MASK).value + 1
    table = memory.bytes_at(memory.word(id(collection) + _TABLE).value, 2 * memory.WORD * slots).cast("q")
    places = array("q", itertools.compress(itertools.count(), table[0::2]))
    hashes = array("q", itertools.compress(table[1::2], table[0::2]))
    members = [*base.__iter__(collection)]
    layout = slots, places.tobytes(), hashes.tobytes(), memory.word(id(collection) + _FINGER).value
    if base is set:
        return Recipe(
            blank, (set, type(collection)), [(_fill_set, members), (finally_, _lay_out, members, *layout)]
        )
    return Recipe(blank, (frozenset, type(collection), members), [(finally_, _lay_out, members, *layout)])


def _fill_set(collection: set[Any], members: list[Any]) -> None:
    with contextlib.suppress(Exception):  # `_lay_out` tries again.
        set.update(collection, members)


def _lay_out(
    collection: Any, members: list[Any], slots: int, places: bytes, hashes: bytes, finger: int
) -> None:
    if isinstance(collection, set):
        set.clear(collection)
        set.update(collection, members)
    base: Any = set if isinstance(collection, set) else frozenset
    is_same = sorted(map(id, base.__iter__(collection))) == sorted(map(id, members))
    if not is_same or [*map(hash, members)] != [each for each in array("q", hashes) if each != -1]:
        return  # Some are hashed by their addresses.
    table = array("q", bytes(2 * memory.WORD * slots))
    removed, addresses = ctypes.c_int64.in_dll(memory.api, "_PySet_Dummy").value, map(id, members)
    for place, hashed in zip(array("q", places), array("q", hashes), strict=True):
        table[2 * place], table[2 * place + 1] = removed if hashed == -1 else next(addresses), hashed
    start, size = id(collection), len(table) * memory.WORD
    address = small = start + _SMALL_TABLE
    if slots > _SMALL_SLOTS and not (
        address := memory.call("PyMem_Malloc", ctypes.c_void_p, ctypes.c_size_t(size))
    ):
        raise MemoryError
    if (old := memory.word(start + _TABLE).value) != small:
        memory.call("PyMem_Free", None, ctypes.c_void_p(old))
    memory.bytes_at(address, size)[:] = table.tobytes()
    fields = {
        _FILL: len(places) // memory.WORD,
        _MASK: slots - 1,
        _TABLE: address,
        _HASH: -1,
        _FINGER: finger,
    }
    for offset, value in fields.items():
        memory.word(start + offset).value = value


def _deque(queue: collections.deque[Any]) -> Recipe:
    elements = [*collections.deque.__iter__(queue)]
    return Recipe(
        blank, (collections.deque, type(queue)), [(collections.deque.__init__, elements, queue.maxlen)]
    )


def _view(name: str) -> Callable[[Any], Recipe]:
    def recipe(view: Any) -> Recipe:
        base = collections.OrderedDict if type(view).__name__.startswith("odict") else dict
        return Recipe(getattr(base, name), gc.get_referents(view))

    return recipe


def _dict_iterator(name: str, *, backwards: bool) -> Callable[[Any], Recipe]:
    """It must see values that are set later, so a list of the rest would not do."""

    def recipe(iterator: Any) -> Recipe:
        if (mapping := memory.field(iterator, 16)) is None:
            return Recipe(iter, ((),))
        if memory.word(id(iterator) + _USED).value != dict.__len__(mapping):
            raise NotHere("the iterator of a dict that has changed its size")
        passed = dict.__len__(mapping) - iterator.__length_hint__()
        return Recipe(_iterate, (mapping, name, backwards), [(finally_, _wind, mapping, backwards, passed)])

    return recipe


def _iterate(mapping: dict[Any, Any], name: str, backwards: bool) -> object:
    return (reversed if backwards else iter)(getattr(dict, name)(mapping))


def _wind(iterator: Any, mapping: dict[Any, Any], backwards: bool, passed: int) -> None:
    """Once all else is done, since it was perhaps made before its dict was filled."""

    def wind(iterator: Any) -> None:
        size = dict.__len__(mapping)
        for offset, value in {_USED: size, _POSITION: size - 1 if backwards else 0, _LEFT: size}.items():
            memory.word(id(iterator) + offset).value = value
        next(itertools.islice(iterator, passed, passed), None)

    finally_(iterator, wind)


def _ordered_iterator(iterator: Any) -> Recipe:
    rest = iterator.__reduce__()[1][0]
    if not rest:
        return Recipe(iter, ((),))
    mapping = next(each for each in gc.get_referents(iterator) if isinstance(each, collections.OrderedDict))
    for order in (iter, reversed):
        keys = [*order(collections.OrderedDict.keys(mapping))][-len(rest) :]
        values = map(dict.__getitem__, itertools.repeat(mapping), keys)
        if all(map(operator.is_, keys, rest)):
            return Recipe(iter, (keys,))
        if all(map(operator.is_, [dict.__getitem__(mapping, key) for key in keys], rest)):
            return Recipe(iter, (values,))
        if all(
            type(item) is tuple and item[:1] and item[0] is key for item, key in zip(rest, keys, strict=True)
        ):
            return Recipe(zip, (keys, values))
    raise NotHere("the iterator of an OrderedDict that has changed")


def _list_iterator(iterator: Any) -> Recipe:
    """Its place is cut to the list's length, so it is set once that is whole."""
    recipe = own_reduction(iterator)
    return recipe._replace(steps=[(finally_, *step) for step in recipe.steps])


def _pairs(iterator: object) -> Recipe:
    source, last = memory.field(iterator, 2 * memory.WORD), memory.word(id(iterator) + 3 * memory.WORD).value
    source = () if source is None else source
    return Recipe(
        itertools.pairwise, (itertools.chain([memory.object_from(last)], source) if last else source,)
    )


def _batches(iterator: object) -> Recipe | None:
    if sys.version_info >= (3, 13) and memory.byte_at(id(iterator) + 4 * memory.WORD):
        return None  # It is strict.
    size = memory.word(id(iterator) + 3 * memory.WORD).value
    return Recipe(type(iterator), (memory.field(iterator, 2 * memory.WORD) or (), size))


def _converted(base: Any, convert: Callable[[Any], object]) -> Callable[[Any], Recipe]:
    return lambda value: Recipe(blank, (base, type(value), convert(value)))


BY_NATIVE_BASE: dict[type, Callable[[Any], Recipe]] = {
    object: lambda value: Recipe(object.__new__, (type(value),)),
    dict: _mapping,
    collections.defaultdict: _mapping,
    collections.OrderedDict: lambda mapping: _mapping(mapping, collections.OrderedDict),
    collections.deque: _deque,
    list: lambda value: Recipe(blank, (list, type(value)), [(list.extend, [*list.__iter__(value)])]),
    tuple: _converted(tuple, lambda value: (*tuple.__iter__(value),)),
    set: _set,
    frozenset: _set,
    int: _converted(int, int.__index__),
    float: _converted(float, float.__float__),
    str: _converted(str, str.__str__),
    ModuleType: lambda value: Recipe(blank, (ModuleType, type(value))),
    SimpleNamespace: lambda value: Recipe(blank, (SimpleNamespace, type(value))),
    MappingProxyType: lambda proxy: Recipe(MappingProxyType, gc.get_referents(proxy)),
}

RECIPES: Recipes = {
    **{f"builtins.dict_{name}": _view(name) for name in ("keys", "values", "items")},
    **{
        f"builtins.dict_{'reverse' * backwards}{name}iterator": _dict_iterator(
            f"{name}s", backwards=backwards
        )
        for name in ("key", "value", "item")
        for backwards in (False, True)
    },
    "builtins.odict_iterator": _ordered_iterator,
    "itertools.pairwise": _pairs,
    "itertools.batched": _batches,
    "builtins.list_iterator": _list_iterator,
    "builtins.list_reverseiterator": _list_iterator,
}
