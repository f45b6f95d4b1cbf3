"""Restores the variables that name an object of the state, as `model` does after `state(model=model)`.

A resumed script has just made a fresh object under that name. Left alone, it would work on that one.
"""

import sys
from types import FrameType, FunctionType, ModuleType

from harvester_checkpoint.runtime import views


class Aliases:
    def __init__(self, caller: FrameType, defaults: dict[str, object]) -> None:
        self._caller = caller
        shared = {id(value) for value in defaults.values() if not _is_a_plain_value(value)}
        roots = {id(root) for root in map(views.root_of, defaults.values()) if root is not None}
        self._objects = {
            (depth, name): value
            for depth, scope in enumerate(self._scopes())
            for name, value in scope.items()
            if id(value) in shared or id(views.root_of(value)) in roots
        }
        self._addresses = self._addresses_now()

    def capture(self) -> dict[tuple[int, str], object]:
        """Returns the aliases' objects.

        They are pickled together with the state, so that each stays one object.
        """
        scopes = self._scopes()
        return {key: value for key, value in self._objects.items() if scopes[key[0]].get(key[1]) is value}

    def unchanged_variables(self) -> dict[tuple[int, str], object]:
        """Returns the variables that still name the objects that they named at `state()`."""
        scopes = self._scopes()
        now = self._addresses_now()
        unchanged = (key for key, address in self._addresses.items() if now.get(key) == address)
        return {(depth, name): scopes[depth][name] for depth, name in unchanged}

    def restore(self, objects: dict[tuple[int, str], object]) -> None:
        self._objects = objects
        scopes = self._scopes()
        for (depth, name), value in objects.items():
            scopes[depth][name] = value
        if sys.version_info < (3, 13):  # There, a function's `f_locals` is only a copy.
            import ctypes

            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._caller), 0)
        self._addresses = self._addresses_now()

    def _addresses_now(self) -> dict[tuple[int, str], int]:
        return {
            (depth, name): id(value)
            for depth, scope in enumerate(self._scopes())
            for name, value in scope.items()
            if not _is_a_plain_value(value) and not isinstance(value, ModuleType | FunctionType)
        }

    def _scopes(self) -> tuple[dict[str, object], dict[str, object]]:
        return self._caller.f_globals, self._caller.f_locals


def _is_a_plain_value(value: object) -> bool:
    return value is None or isinstance(value, int | float | complex | str | bytes | tuple | type)
