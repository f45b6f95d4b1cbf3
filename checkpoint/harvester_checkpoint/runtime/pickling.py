"""Writes a job's state with cloudpickle, turning to dill for single objects that it refuses."""

import io
import os
import pickle
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any

from harvester_checkpoint.runtime import buffers, files, libraries, views
from harvester_checkpoint.runtime.definitions import Definitions, is_named_in_script
from harvester_checkpoint.runtime.image import Image
from harvester_checkpoint.runtime.image_writer import ImageWriter

_HEADER = b"harvester-state 1 python %d.%d\n" % sys.version_info[:2]
_PROTOCOL = 5
_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__", "__name__", "__qualname__", "__doc__")


class Outside:
    """What the script holds outside its state, and which may turn out to be part of the state as well."""

    def __init__(self, variables: dict[tuple[int, str], object], advanced: list[tuple[object, str]]) -> None:
        self.variables = variables
        """These are saved too if they name something in the state, however deep."""
        self.advanced = advanced
        """Each of these objects refuses the save, with its message, unless it is in the state."""


def dump(
    values: SimpleNamespace,
    surroundings: dict[str, Any],
    outside: Outside,
    image_writer: ImageWriter,
    definitions: Definitions,
    work_folder: str,
) -> None:
    image_writer.begin()
    image_writer.write(_HEADER)
    splitter = buffers.PickleSplitter(image_writer)
    shared = views.SharedMemory([*vars(values).items(), ("", surroundings["aliases"])])
    pickler = _Pickler(splitter, definitions, work_folder, shared, outside)
    try:
        # `outside` comes last, when the pickler has seen all that is in the state.
        pickler.dump((values, {**surroundings, "inner aliases": outside}))
    except Exception:
        with ImageWriter(os.devnull) as nowhere:
            for name, value in vars(values).items():
                discarding = buffers.PickleSplitter(nowhere)
                try:
                    _Pickler(discarding, definitions, work_folder, views.SharedMemory([]), outside).dump(
                        value
                    )
                except Exception as error:
                    raise TypeError(f"state.{name} cannot be saved: {error}") from error
        raise
    shared.check()
    for value, refusal in outside.advanced:
        if not pickler.has_saved(value):
            raise RuntimeError(refusal)
    splitter.finish()


def load(image: Image, definitions: Definitions) -> tuple[SimpleNamespace, dict[str, Any]]:
    with image.open(0) as file:
        if (header := file.readline(100)) != _HEADER:
            raise ValueError(f"it was written as {header!r}, and this process reads {_HEADER!r}")
    lent: dict[tuple[str, str], object] = {
        (__name__, _definition.__name__): definitions.find,
        (buffers.__name__, buffers.read_into.__name__): image.read_into,
    }

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return lent.get((module, name)) or super().find_class(module, name)

    with io.BufferedReader(text := buffers.PickleJoiner(image)) as joined:
        values, surroundings = Unpickler(joined, buffers=text.buffers()).load()
    return values, surroundings


class _Pickler(libraries.cloudpickle().Pickler):  # type: ignore[misc]
    def __init__(
        self,
        splitter: buffers.PickleSplitter,
        definitions: Definitions,
        work_folder: str,
        shared: views.SharedMemory,
        outside: Outside,
    ) -> None:
        super().__init__(splitter, protocol=_PROTOCOL, buffer_callback=splitter.keeps_in_band)
        self._splitter = splitter
        self._definitions = definitions
        self._work_folder = work_folder
        self._shared = shared
        self._outside = outside
        self._unseen = {*map(id, outside.variables.values()), *(id(value) for value, _ in outside.advanced)}
        self._files: list[object] = []

    def has_saved(self, value: object) -> bool:
        """Returns whether one of the objects from outside the state has been found inside it."""
        return id(value) not in self._unseen or any(files.is_same_file(value, each) for each in self._files)

    def reducer_override(self, value: Any) -> Any:
        self._unseen.discard(id(value))
        if value is self._outside:
            return dict, ([*self._inner_aliases()],)
        if isinstance(value, type | FunctionType):
            return self._reduce_definition(value)
        if type(value) is CellType:
            return _reduce_cell(value)
        if isinstance(value, io.IOBase) and (reduction := files.reduce_file(value, self._work_folder)):
            self._files.append(value)
            return reduction
        if type(value).__name__ == "memmap" and value.mode in ("r+", "w+"):
            raise TypeError("it would come back detached from its file; open it above harvester.state()")
        if views.is_array(value) and (reduction := self._shared.reduce(value)):
            return reduction
        if reduction := self._splitter.reduce(value):
            self._shared.keep_apart(reduction)  # It may hold another view of the value's own memory.
            if type(value).__name__ == "UntypedStorage":
                self._shared.note_storage(value)
            return reduction
        if type(value) in self.dispatch_table:
            return NotImplemented
        try:
            reduction = value.__reduce_ex__(_PROTOCOL)
        except TypeError as refusal:
            return _reduce_with_dill(value, refusal)
        if str(type(value).__module__).startswith("pandas"):
            self._shared.keep_apart(reduction)
        return reduction

    def _inner_aliases(self) -> Iterator[tuple[tuple[int, str], object]]:
        for key, value in self._outside.variables.items():
            if id(value) not in self._unseen or self._shared.has_root_of(value):
                yield key, value

    def _reduce_definition(self, value: type | FunctionType) -> Any:
        if name := self._definitions.name_of(value):
            return _definition, (name,)
        if isinstance(value, type):
            if is_named_in_script(value):
                raise TypeError(f"class {value.__qualname__} must be defined above harvester.state()")
        elif value.__globals__ is vars(sys.modules["__main__"]):
            # cloudpickle would give it a copy of the script's globals, which then goes stale.
            attributes = {name: getattr(value, name) for name in _FUNCTION_ATTRIBUTES}
            return _script_function, (value.__code__, value.__closure__), attributes, None, None, _set_all
        return super().reducer_override(value)


def _reduce_cell(cell: CellType) -> Any:
    try:
        contents = {"cell_contents": cell.cell_contents}
    except ValueError:
        contents = {}
    return _empty_cell, (), contents, None, None, _set_all


def _reduce_with_dill(value: object, refusal: TypeError) -> files.Reduction:
    def refuse_files(_: object, inner: object) -> None:
        if isinstance(inner, io.IOBase):  # dill can empty a file when it loads one.
            raise refusal

    data = io.BytesIO()
    with libraries.dill() as dill:
        fileless = type("FilelessPickler", (dill.Pickler,), {"persistent_id": refuse_files})
        try:
            fileless(data, protocol=_PROTOCOL).dump(value)
        except Exception:
            raise refusal from None
    return _from_dill, (data.getvalue(),)


# Stored checkpoints call the functions below, and the openers in `files`, by name.


def _definition(name: str) -> object:
    raise LookupError(f"{name} can be found only while a checkpoint is being loaded")


def _script_function(code: CodeType, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(code, vars(sys.modules["__main__"]), closure=closure)


def _empty_cell() -> CellType:
    return CellType()


def _set_all(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _from_dill(data: bytes) -> object:
    with libraries.dill() as dill:
        return dill.loads(data)
