"""Notices a reader, a random generator or a queue that the loop advances although it is not in the state.

A resumed script would make such an object afresh, and repeat or lose work. Putting it back would be no
better, since a script may itself skip what it has already read. So the save is refused.

Each object's position is noted when it is first seen, and compared at a save. One that the loop makes anew
for every step is never seen twice, and so stops nothing.
"""

import io
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from harvester_checkpoint.runtime import files, random_generators, variables

_INSIDE_A_FOR = "inside a for"
"""This stands for the position of a text file that is being iterated, which is costly to find."""


class _Found(NamedTuple):
    value: Any
    read_position: Callable[[Any], object]
    refusal: str


class _Note(NamedTuple):
    target: Callable[[], object]
    """This returns the object. It is weak for a file, which must close when the script lets go of it."""
    position: object


class ProgressWatch:
    """The positions at which the script's readers, random generators and queues were first seen."""

    def __init__(self, work_folder: str) -> None:
        self._work_folder = work_folder
        self._notes: dict[int, _Note] = {}

    def note_new(self, values: SimpleNamespace, *, is_at_start: bool = False) -> bool:
        """Notes the objects that have not been seen before, and returns whether there were any."""
        notes = {}
        has_new = False
        for found in self._find(values):
            if (note := self._note_of(found.value)) is None:
                has_new = True
                position = found.read_position(found.value)
                if is_at_start and position == _INSIDE_A_FOR and files.is_on_disk(found.value):
                    position = files.position_of(found.value)  # The script has read a header with `next`.
                note = _Note(_reference_to(found.value), position)
            notes[id(found.value)] = note
        self._notes = notes
        return has_new

    def advanced(self, values: SimpleNamespace) -> list[tuple[object, str]]:
        """Returns the objects that have advanced, each with the refusal to give unless it is in the state."""
        return [(found.value, found.refusal) for found in self._find(values) if self._has_advanced(found)]

    def _has_advanced(self, found: _Found) -> bool:
        if (note := self._note_of(found.value)) is None:
            return False
        position = found.read_position(found.value)
        if position == _INSIDE_A_FOR:
            if note.position == _INSIDE_A_FOR or not files.is_on_disk(found.value):
                return True
            return note.position != files.position_of(found.value)
        return position != note.position

    def _note_of(self, value: object) -> _Note | None:
        note = self._notes.get(id(value))
        return note if note and note.target() is value else None

    def _find(self, values: SimpleNamespace) -> Iterator[_Found]:
        in_state = {id(values), *map(id, vars(values).values())}
        yield from _readers(in_state)
        queue = sys.modules.get("queue")
        queues = (queue.Queue, queue.SimpleQueue) if hasattr(queue, "SimpleQueue") and queue else ()
        generators = random_generators.position_readers()
        for name, value in variables.reachable(variables.of_script(self._work_folder), in_state):
            kind = type(value)
            if issubclass(kind, queues):
                refusal = f"`{name}` holds a queue that is not in the state; empty it before each safe point"
                yield _Found(value, lambda each: each.qsize(), refusal)
            read = next((generators[base] for base in kind.__mro__ if base in generators), None)
            if read and not random_generators.is_global(value):
                refusal = (
                    f"`{name}` holds a random generator that is not in the state, and would start again; "
                    "pass it to harvester.state() if the loop uses it, and otherwise `del` it"
                )
                yield _Found(value, read, refusal)


def _readers(in_state: Collection[int]) -> Iterator[_Found]:
    for reader in files.open_readers():
        if id(reader) not in in_state:
            name = "sys.stdin" if reader is sys.stdin else getattr(reader, "name", "a file")
            refusal = (
                f"{name} is being read but is not in the state, and would be read from its start again; "
                "pass the open file to harvester.state(), or close it before each safe point"
            )
            yield _Found(reader, _tell, refusal)


def _tell(reader: Any) -> object:
    try:
        return reader.tell()
    except OSError:
        return _INSIDE_A_FOR if isinstance(reader, io.TextIOWrapper) else None


def _reference_to(value: object) -> Callable[[], object]:
    return weakref.ref(value) if isinstance(value, io.IOBase) else lambda: value
