"""Finds what a job has made of its objects' addresses, which change when it moves.

An `id` that is kept as a number is saved as a reference to its object, and the script's own objects can keep
their hashes. Text and arrays cannot be corrected in that way, and nor can the result of a calculation.
"""

import dis
import re
from collections.abc import Container, Iterator
from types import CodeType

from harvester_checkpoint.frames.heap.extents import Extent
from harvester_checkpoint.frames.refusal import Unsavable
from harvester_checkpoint.runtime import raw

KEEP_THE_OBJECT = "keep the object itself, or give each object a serial number"

_BUILTINS = frozenset(("id", "hash"))
_METHODS_THAT_KEEP_NOTHING = ("__hash__", "__repr__", "__str__")
_DECIMAL = re.compile(r"\d{13,15}")
_HEXADECIMAL = re.compile(r"(?<![0-9a-fA-F])(?<!at 0x)[0-9a-fA-F]{11,12}(?![0-9a-fA-F])")
"""This leaves out a default `repr`, which differs between any two runs and is only ever shown."""
_WORD_BYTES = 8
_WORDS_SAMPLED = 4096


def builtins_used_by(code: CodeType) -> set[str]:
    """Returns which of `id` and `hash` the code uses, with the functions that it defines."""
    return {load.argval for each in _nested(code) for load in _loads(each)}


def check_calculations(code: CodeType) -> None:
    """Refuses code in which a call to `id` is the left operand of arithmetic, as in `id(x) % 7`."""
    for each in _nested(code):
        loads = [load.positions for load in _loads(each) if load.argval == "id" and load.positions]
        starts = {(place.lineno, place.col_offset) for place in loads if place.col_offset is not None}
        called = set()
        for instruction in dis.get_instructions(each) if starts else ():
            place = instruction.positions
            if place is None or (start := (place.lineno, place.col_offset)) not in starts:
                continue
            if instruction.opname == "CALL":
                called.add(start)
            elif instruction.opname == "BINARY_OP" and start in called:
                raise Unsavable(f"line {place.lineno} calculates with the id() of an object", KEEP_THE_OBJECT)


def check_value(value: object, addresses: Container[int]) -> None:
    """Refuses a text or an array that holds one of these addresses."""
    if isinstance(value, str):
        numbers = [*map(int, _DECIMAL.findall(value))]
        numbers += (int(digits, 16) for digits in _HEXADECIMAL.findall(value))
        if any(number in addresses for number in numbers):
            raise Unsavable(f"it keeps the id() of an object in the text {value[:40]!r}", KEEP_THE_OBJECT)
    elif type(value) is Extent and value.size >= _WORD_BYTES:
        size = min(value.size // _WORD_BYTES, _WORDS_SAMPLED) * _WORD_BYTES
        if any(number in addresses for number in raw.bytes_at(value.address, size).cast("q")):
            raise Unsavable("it keeps the id() of an object in an array", KEEP_THE_OBJECT)


def _nested(code: CodeType) -> Iterator[CodeType]:
    if code.co_name not in _METHODS_THAT_KEEP_NOTHING:
        yield code
        for constant in code.co_consts:
            if type(constant) is CodeType:
                yield from _nested(constant)


def _loads(code: CodeType) -> Iterator[dis.Instruction]:
    if not _BUILTINS.isdisjoint(code.co_names):
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval in _BUILTINS:
                yield instruction
