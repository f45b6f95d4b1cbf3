"""Keeps the large buffers of `harvester.state()` out of the pickle, which would otherwise copy them."""

import ctypes
import io
import marshal
import sys
from array import array
from collections.abc import Callable, Iterator
from typing import Any

from harvester_checkpoint.runtime import raw
from harvester_checkpoint.runtime.files import Reduction
from harvester_checkpoint.runtime.image import Image, Place
from harvester_checkpoint.runtime.image_writer import LARGE_BYTES, ImageWriter

_INDEX = 1
_IN_A_BYTEARRAY = 16
"""A large `bytearray` starts at this offset in its page."""

ReadInto = Callable[[Place, Any], None]


class PickleSplitter:
    """Takes a pickler's output, and gives each large buffer a part of the image to itself.

    The pickle is therefore in several parts, which an index lists.
    """

    def __init__(self, image_writer: ImageWriter) -> None:
        self._image_writer = image_writer
        image_writer.reserve()
        self._text = [image_writer.begin()]
        self._out_of_band: list[Place] = []

    def write(self, data: Any) -> None:
        """Adds to the pickle.

        A pickler passes a large `bytes` or `bytearray` as it is, and that is not copied.
        """
        if type(data) in (bytes, bytearray) and len(data) >= LARGE_BYTES:
            self._text += (self._image_writer.defer(data), self._image_writer.begin())
        else:
            self._image_writer.write(data.raw() if hasattr(data, "raw") else data)

    def keeps_in_band(self, buffer: Any) -> bool:
        if len(view := buffer.raw()) < LARGE_BYTES:
            return True
        self._out_of_band.append(self._image_writer.defer_for_mapping(view, like=_IN_A_BYTEARRAY))
        return False

    def reduce(self, value: Any) -> Reduction | None:
        """Returns a reduction for the large objects that would otherwise make a copy of themselves."""
        kind = type(value)
        if kind is array and len(value) * value.itemsize >= LARGE_BYTES:
            return _array, (
                read_into,
                self._image_writer.defer_for_mapping(memoryview(value).cast("B")),
                value.typecode,
            )
        if kind.__module__ == "numpy" and kind is sys.modules["numpy"].ndarray:
            is_of_times = value.dtype.kind in "mM" and value.dtype.isnative and value.nbytes >= LARGE_BYTES
            return (_view, (value.view("i8"), value.dtype)) if is_of_times else None
        return self._reduce_storage(value) if kind.__module__ == "torch.storage" else None

    def finish(self) -> None:
        self._image_writer.begin(_INDEX)
        self._image_writer.write(marshal.dumps((self._text, self._out_of_band)))

    def _reduce_storage(self, value: Any) -> Reduction | None:
        storage = getattr(value, "_untyped_storage", value)
        if type(storage).__name__ != "UntypedStorage" or storage.device.type != "cpu":
            return None
        if storage is not value:  # Tensors that share memory have one untyped storage.
            return _typed_storage, (storage, value.dtype)
        if storage.nbytes() < LARGE_BYTES:
            return _small_storage, (ctypes.string_at(storage.data_ptr(), storage.nbytes()),)
        memory = raw.bytes_at(storage.data_ptr(), storage.nbytes(), storage)
        return _storage, (read_into, self._image_writer.defer_for_mapping(memory))


class PickleJoiner(io.RawIOBase):
    """Joins the parts of a pickle again, for an unpickler to read."""

    def __init__(self, image: Image) -> None:
        with image.open(_INDEX) as index:
            parts, self._out_of_band = marshal.load(index)
        self._image = image
        self._parts = iter(parts)
        self._file = image.open(next(self._parts))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._file.readinto(buffer)) and (part := next(self._parts, None)) is not None:
            self._file.close()
            self._file = self._image.open(part)
        return count

    def close(self) -> None:
        self._file.close()
        super().close()

    def buffers(self) -> Iterator[bytearray]:
        for place in self._out_of_band:
            self._image.read_into(place, buffer := raw.blank_bytearray(place[2]))
            yield buffer


# Stored checkpoints call the functions below by name.


def read_into(place: Place, buffer: Any) -> None:
    raise LookupError("the image can be read only while a checkpoint is being loaded")


def _array(read: ReadInto, place: Place, code: str) -> object:
    made = array(code, bytes(array(code).itemsize)) * (place[2] // array(code).itemsize)
    read(place, raw.bytes_at(made.buffer_info()[0], place[2]))
    return made


def _view(numbers: Any, dtype: object) -> object:
    return numbers.view(dtype)


def _storage(read: ReadInto, place: Place) -> object:
    storage = __import__("torch").UntypedStorage(place[2])
    read(place, raw.bytes_at(storage.data_ptr(), place[2]))
    return storage


def _small_storage(content: bytes) -> object:
    storage = __import__("torch").UntypedStorage(len(content))
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage


def _typed_storage(storage: object, dtype: object) -> object:
    return sys.modules["torch"].storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
