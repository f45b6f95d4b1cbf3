"""Changes a library's objects in place, with none of the library's own code run."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from harvester_checkpoint.frames.heap.instances import set_namespace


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
