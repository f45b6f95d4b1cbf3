"""Keeps the NumPy arrays in a state on the memory that they share, where a pickle would copy each.

An array's root is the array that owns its memory. Arrays that overlap are saved as their root and their
places in it. An overlap that cannot be saved in that way, or is found too late, refuses the save.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from harvester_checkpoint.runtime import variables
from harvester_checkpoint.runtime.files import Reduction

_PANDAS_DEPTH = 6

_Span = tuple[int, int, Any]
"""The first address of some memory, the address after its last, and the array or storage that lies there."""


def is_array(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def root_of(value: Any) -> Any:
    """Returns the root of a plain array, or None for anything that cannot be rebuilt on its root."""
    if not is_array(value) or type(value) is not (plain := sys.modules["numpy"].ndarray):
        return None
    root = value
    while is_array(root.base):
        root = root.base
    return root if type(root) is plain and root.flags.forc and not root.dtype.hasobject else None


class SharedMemory:
    """Follows the arrays of one pickle."""

    def __init__(self, roots: Iterable[variables.Named]) -> None:
        """`roots` lead to the objects that will be pickled."""
        self._saved_roots: set[int] = set()
        self._arrays: list[Any] = []
        self._storages: list[Any] = []
        self._kept_apart: dict[int, object] = {}
        if "numpy" in sys.modules:
            arrays = [value for _, value in variables.reachable(roots) if root_of(value) is not None]
            for pair in _overlaps(map(_span_of, arrays)):
                self._saved_roots.update(id(root_of(array)) for array in pair)

    def has_root_of(self, value: object) -> bool:
        return (root := root_of(value)) is not None and id(root) in self._saved_roots

    def reduce(self, array: Any) -> Reduction | None:
        """Returns the reduction of a view, or None if the array is to be saved with its own memory."""
        if id(array) in self._kept_apart or not array.size:
            return None
        root = root_of(array)
        if root is array:
            self._saved_roots.add(id(root))
        elif root is not None and id(root) in self._saved_roots:
            offset = _address_of(array) - _address_of(root)
            return _view_of, (root, array.shape, array.dtype, offset, array.strides, array.flags.writeable)
        self._arrays.append(array)
        return None

    def note_storage(self, storage: Any) -> None:
        self._storages.append(storage)

    def keep_apart(self, reduction: Any, depth: int = _PANDAS_DEPTH) -> None:
        """Has the arrays in a reduction saved as copies.

        Tables of pandas share memory only until one is written to, and would forget that they must copy then.
        """
        if is_array(reduction):
            self._kept_apart[id(reduction)] = reduction
        elif depth and type(reduction) in (tuple, list, dict):
            for part in reduction.values() if type(reduction) is dict else reduction:
                self.keep_apart(part, depth - 1)

    def check(self) -> None:
        """Raises if memory that can be written to has been saved twice."""
        if all(array.base is None for array in self._arrays) and not self._storages:
            return
        spans = [_span_of(array) for array in self._arrays]
        spans += ((each.data_ptr(), each.data_ptr() + each.nbytes(), each) for each in self._storages)
        for pair in _overlaps(spans):
            if any(not is_array(each) or each.flags.writeable for each in pair):
                kinds = " and ".join(map(_describe, pair))
                raise TypeError(
                    f"{kinds} in the state share memory, and would be separated; copy one of them"
                )


def _describe(value: Any) -> str:
    return f"an array of shape {value.shape}" if is_array(value) else "a tensor"


def _address_of(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def _span_of(array: Any) -> _Span:
    start = _address_of(array)
    if not array.size:
        return start, start, array
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    below = sum(reach for reach in reaches if reach < 0)
    above = sum(reach for reach in reaches if reach > 0)
    return start + below, start + above + array.itemsize, array


def _overlaps(spans: Iterable[_Span]) -> Iterator[tuple[Any, Any]]:
    furthest_end = 0
    furthest = None
    for start, end, value in sorted(spans, key=lambda span: span[0]):
        if start < min(end, furthest_end):
            yield furthest, value
        if end > furthest_end:
            furthest_end = end
            furthest = value


# Stored checkpoints call the function below by name.


def _view_of(root: Any, shape: object, dtype: object, offset: int, strides: object, is_writable: bool) -> Any:
    view = type(root)(shape, dtype, root, offset, strides)
    if not is_writable:
        view.flags.writeable = False
    return view
