"""Finds the runs of plain values that nothing else refers to, which `pickle` writes many times faster."""

import itertools
import sys
from typing import Any

RUN_LENGTH = 2048
_LENGTH_MIN = 8
_DEPTH_MAX = 4
_SAMPLE = 20
_PLAIN = {int, float, complex, bool, type(None), str, bytes, tuple}
_UNSHARED = 3
"""An unshared element has three references: from its container, its run, and the call that counts them."""
_ALWAYS_THE_SAME = {*map(id, (None, True, False, "", b"", (), *range(-5, 257)))}


class Bulk:
    def __init__(self, numbers: set[type], addresses: range, *, expects_addresses: bool) -> None:
        """A run with a number in `addresses` is refused, since that might be an object's `id`.

        If it `expects_addresses`, it looks at every number instead of a sample, and refuses text as well.
        """
        self._plain = (_PLAIN | numbers) - ({str} if expects_addresses else set())
        self._sample = None if expects_addresses else _SAMPLE
        self._addresses = addresses

    def takes(self, run: list[Any]) -> bool:
        """Returns whether `pickle` can write this run, which is a copy of part of a container, exactly."""
        if len(run) < _LENGTH_MIN:
            return False
        for _ in range(_DEPTH_MAX):
            kinds = {*map(type, run)}
            shared = itertools.compress(map(id, run), map(_UNSHARED.__lt__, map(sys.getrefcount, run)))
            if not kinds <= self._plain or not _ALWAYS_THE_SAME.issuperset(shared):
                return False
            if any(type(each) is int and each in self._addresses for each in run[: self._sample]):
                return False
            if tuple not in kinds:
                return True
            run = [inner for each in run if type(each) is tuple for inner in each]
        return False
