"""Changes a library's objects in place, with none of the library's own code run."""

import collections
import contextlib
import copy
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from harvester_checkpoint.frames.heap.instances import set_namespace
from harvester_checkpoint.frames.heap.recipe import Call
from harvester_checkpoint.frames.libraries import parts

if TYPE_CHECKING:
    from harvester_checkpoint.frames.libraries.parts import Facet

MAPPINGS = (parts.items, parts.ordered_items)


def writers(read: "Facet") -> tuple[Callable[..., None], Callable[..., None]]:
    if read in MAPPINGS:
        return put_item, remove_item
    return (type.__setattr__ if read is parts.class_attributes else put_attribute), remove_attribute


def contents_of(holder: Any) -> Call:
    if hasattr(holder, "acquire"):
        return (operator.methodcaller("acquire"), holder)
    if type(holder).__name__ == "count":
        return count_up, holder, upcoming(holder)
    return operator.setitem, holder, ... if hasattr(holder, "dtype") else slice(None), copy.copy(holder)


def upcoming(counter: object) -> float:
    return float(repr(counter).removeprefix("count(")[:-1].partition(",")[0])


def count_up(counter: Iterator[Any], target: float) -> None:
    while distance := abs(target - upcoming(counter)):
        next(counter)
        if abs(target - upcoming(counter)) >= distance:
            return  # The imports alone have taken it further here.


def replace_elements(sequence: Any, elements: list[Any]) -> None:
    base: Any = list if isinstance(sequence, list) else collections.deque
    base.clear(sequence)
    base.extend(sequence, elements)


def replace_members(collection: set[Any], members: list[Any]) -> None:
    set.clear(collection)
    set.update(collection, members)


def replace_items(mapping: Any, keys: list[Any], values: list[Any]) -> None:
    _base_of(mapping).clear(mapping)
    for key, value in zip(keys, values, strict=True):
        put_item(mapping, key, value)


def put_item(mapping: Any, key: object, value: object) -> None:
    _base_of(mapping).__setitem__(mapping, key, value)


def remove_item(mapping: Any, key: object) -> None:
    if dict.__contains__(mapping, key):
        _base_of(mapping).__delitem__(mapping, key)


def _base_of(mapping: object) -> Any:
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def put_attribute(holder: object, name: str, value: Any) -> None:
    if name == "__dict__":
        set_namespace(holder, value)
    else:
        object.__setattr__(holder, name, value)


def remove_attribute(holder: Any, name: str) -> None:
    with contextlib.suppress(AttributeError, ValueError):
        (type if isinstance(holder, type) else object).__delattr__(holder, name)
