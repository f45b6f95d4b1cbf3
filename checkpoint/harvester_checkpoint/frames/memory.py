"""Reads and writes the fields of CPython's own objects, where Python has no way to."""

import ctypes
import sys
import sysconfig
from typing import Any

from harvester_checkpoint.frames.refusal import SAVE_THE_PROCESS, Lasting, Unsavable

WORD = 8
_PLAUSIBLE_COUNT = range(1, 1 << 33)

api: Any = ctypes.PyDLL("python", handle=ctypes.pythonapi._handle)
"""This is a separate handle, so that the types declared on it never affect a job's own use of ctypes."""


def check_interpreter() -> None:
    is_ordinary = (
        sys.implementation.name == "cpython"
        and ctypes.sizeof(ctypes.c_void_p) == WORD
        and object.__basicsize__ == 2 * WORD
        and not hasattr(sys, "gettotalrefcount")
    )
    if not is_ordinary or not (3, 11) <= sys.version_info[:2] <= (3, 13):
        raise Lasting(
            f"the frames of this Python ({sysconfig.get_python_version()}) cannot be read",
            f"use an ordinary 64-bit CPython 3.11 to 3.13, or harvester.state(); {SAVE_THE_PROCESS}",
        )


def word(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


def byte_at(address: int) -> int:
    return ctypes.c_uint8.from_address(address).value


def object_from(address: int) -> Any:
    if word(address).value not in _PLAUSIBLE_COUNT:
        raise Unsavable("an object is being freed")
    return ctypes.cast(address, ctypes.py_object).value


def field(holder: object, offset: int) -> Any:
    """Returns the object in a field, or None if the field is empty."""
    address = word(id(holder) + offset).value
    return object_from(address) if address else None


def fields(holder: object, *offsets: int) -> dict[int, object]:
    """Returns the objects in these fields, by offset, and leaves out the empty ones."""
    return {offset: field(holder, offset) for offset in offsets if word(id(holder) + offset).value}


def fill(holder: object, values: dict[int, object]) -> None:
    """Stores objects in fields, which must be empty."""
    for offset, value in values.items():
        call("Py_IncRef", None, ctypes.py_object(value))
        word(id(holder) + offset).value = id(value)


def call(name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(api, name)
    function.restype = result
    return function(*arguments)
