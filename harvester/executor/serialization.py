"""Pickles calls so that what is large in them is sent once, and unpickles what comes back.

A call is a row of pickles with one memo, so objects that its arguments share stay shared. The last is the
function with its arguments. Any that is large has a pickle of its own before that, which is then the same
from call to call. Whatever is large is a *part*, named by its content: such a pickle, a long string of bytes,
or an out-of-band buffer. The envelope lists the row's segments and the buffers, with a number for each part.
An envelope that is itself too large is the last part. An executor's initializer is one more part of every
call, which a worker reads only once. The calls of one `map` may share their function's pickle, and then
their arguments, which are numbers or short strings, lie at the end of the envelope.
"""

import io
import linecache
import marshal
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from harvester.model import INLINE_BYTES_MAX, Call
from harvester.protocol.messages import PART
from harvester.protocol.transfer import lengths
from harvester.sandbox import workers
from harvester.sandbox.workers import script
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import CHUNK_BYTES, Blob, digest_of
from harvester_checkpoint.store.manifest import Manifest

_BUFFER_BYTES_MIN = 64 << 10
_STRING_BYTES_MIN = 256 << 10
# Together these two limits keep a call within the number of parts that it may have.
_PARTS_OF_A_KIND_MAX = 400
_LARGE_VALUES_MAX = 100
_PLAIN_LENGTH_MAX = 256
_BARE_FRAME = re.compile(r'(?m)^  File "(.+)", line (\d+), in .*\n(?!    )')


class Part:
    """A large piece of a call. It is stored as chunks, so that calls which share it send it once."""

    def __init__(self, blob: Blob, data: memoryview) -> None:
        self.chunks = {digest: bytes(data[start : start + size]) for digest, start, size in blob.spans()}
        self.manifest = manifest.dump(Manifest(attachments={PART: blob}), self._keep)
        self.lengths = lengths(blob) | lengths(self.manifest)

    def _keep(self, data: bytes) -> bytes:
        self.chunks[digest := digest_of(data)] = data
        return digest


class Packed(NamedTuple):
    call: Call
    parts: list[Part]


class _Envelope(NamedTuple):
    fields: tuple[Any, ...]
    parts: list[Part]


class RemoteTraceback(Exception):
    """The cause of an exception that a call has raised. Its text is the worker's traceback."""


class _Row:
    """Pickles several values with one memo, and cuts the result into segments and out-of-band buffers."""

    def __init__(
        self, pickler_class: type[script.Pickler], values: Iterable[object], definitions: dict[str, object]
    ) -> None:
        self.segments: list[bytes] = []
        self.buffers: list[memoryview] = []
        self.last_size = 0
        """This is the size of the last pickle, without its long strings."""
        self._frames: list[bytes] = []
        pickler = pickler_class(self, definitions, buffer_callback=self._stays_in_band)
        for value in values:
            self.last_size = 0
            pickler.dump(value)
            self._end_segment()

    def write(self, data: bytes) -> None:
        """Takes a pickler's output. A long string arrives by itself, and becomes a segment of its own."""
        if memoryview(data).nbytes >= _STRING_BYTES_MIN and len(self.segments) < _PARTS_OF_A_KIND_MAX:
            self._end_segment()
            self.segments.append(bytes(data))
        else:
            self._frames.append(bytes(data))

    def _end_segment(self) -> None:
        self.segments.append(segment := b"".join(self._frames))
        self._frames = []
        self.last_size += len(segment)

    def _stays_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        if len(view := buffer.raw()) < _BUFFER_BYTES_MIN or len(self.buffers) >= _PARTS_OF_A_KIND_MAX:
            return True
        self.buffers.append(view)
        return False


class Packer:
    """Pickles calls, for one thread at a time. Later changes to an argument do not reach the call."""

    def __init__(self, pickler_class: type[script.Pickler]) -> None:
        self._pickler_class = pickler_class
        self._parts: WeakValueDictionary[Blob, Part] = WeakValueDictionary()
        self._strings: dict[int, tuple[bytes, Part]] = {}
        """These are the long strings of the last call, which the next need not hash again."""
        self._large: set[int] = set()
        """These are the ids of the last call's large values. They are only a hint."""
        self._setup: Part | None = None
        self._repeated: object = None
        self._repeated_envelope: _Envelope | None = None

    def add_setup(self, initializer: object, initargs: Sequence[object], calls_max: int | None) -> None:
        """Makes every later call carry what a worker must know before its first."""
        stream = io.BytesIO()
        definitions: dict[str, object] = {}
        self._pickler_class(stream, definitions).dump((initializer, initargs, calls_max, definitions))
        self._setup = self._part(stream.getbuffer())

    @contextmanager
    def repeating(self, function: object) -> Iterator[None]:
        """Pickles this function only once within the block, where nothing that it uses may change."""
        self._repeated = function
        self._repeated_envelope = None
        try:
            yield
        finally:
            self._repeated = None
            self._repeated_envelope = None

    def pack(self, function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Packed:
        if function is self._repeated and not kwargs and all(map(_is_plain, args)):
            self._repeated_envelope = self._repeated_envelope or self._pickle(function, (), {})
            return self._close(self._repeated_envelope, args)
        return self._close(self._pickle(function, args, kwargs), ())

    def _pickle(self, function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> _Envelope:
        values = [function, *args, *kwargs.values()][:_LARGE_VALUES_MAX]
        definitions: dict[str, object] = {}
        whole = function, args, kwargs, definitions
        large = [value for value in values if id(value) in self._large]
        row = _Row(self._pickler_class, [*large, whole], definitions)
        if row.last_size > INLINE_BYTES_MAX:
            large = [
                value
                for value in values
                if _Row(self._pickler_class, [value], {}).last_size > INLINE_BYTES_MAX
            ]
            row = _Row(self._pickler_class, [*large, whole], definitions) if large else row
        self._large = set(map(id, large))
        long = (segment for segment in row.segments if len(segment) > INLINE_BYTES_MAX)
        self._strings = {
            id(each): self._strings.get(id(each)) or (each, self._part(memoryview(each))) for each in long
        }
        parts: dict[Part, int] = {}
        segments = [
            parts.setdefault(known[1], len(parts)) if (known := self._strings.get(id(each))) else each
            for each in row.segments
        ]
        buffers = [parts.setdefault(self._part(each), len(parts)) for each in row.buffers]
        setup = parts.setdefault(self._setup, len(parts)) if self._setup else None
        return _Envelope((segments, buffers, setup), list(parts))

    def _close(self, pickled: _Envelope, plain_args: Sequence[Any]) -> Packed:
        envelope = marshal.dumps((*pickled.fields, *plain_args), workers.MARSHAL_VERSION)
        listed = list(pickled.parts)
        if len(envelope) > 3 * INLINE_BYTES_MAX:
            listed.append(self._part(memoryview(envelope)))
            envelope = b""
        return Packed(Call(envelope, tuple(part.manifest for part in listed)), listed)

    def _part(self, data: memoryview) -> Part:
        starts = range(0, len(data), CHUNK_BYTES)
        blob = Blob(len(data), tuple(digest_of(data[start : start + CHUNK_BYTES]) for start in starts))
        return self._parts.get(blob) or self._parts.setdefault(blob, Part(blob, data))


def _is_plain(value: Any) -> bool:
    """Tells whether a value is small and immutable, and is the same after `marshal` as after `pickle`."""
    kind = type(value)
    if kind is int:
        return bool(value.bit_length() <= 8 * _PLAIN_LENGTH_MAX)
    if kind is str or kind is bytes:
        return len(value) <= _PLAIN_LENGTH_MAX
    return kind is float or kind is bool or value is None


class _Unpickler(pickle.Unpickler):
    """Leaves our own classes alone. cloudpickle would give them the worker's copies of their methods."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return lambda kind, state: kind if _is_ours(kind) else found(kind, state)
        return found


def _is_ours(kind: type) -> bool:
    try:
        return attrgetter(kind.__qualname__)(sys.modules.get(kind.__module__)) is kind
    except AttributeError:
        return False


def unpack_result(value: bytes) -> Any:
    return _Unpickler(io.BytesIO(value)).load()


def unpack_error(value: bytes) -> BaseException:
    pickled, summary, told = pickle.loads(value)
    try:
        error: BaseException = unpack_result(pickled)
    except Exception:
        error = RuntimeError(f"the call raised {summary}, which cannot be pickled and rebuilt")
    cause = RemoteTraceback(f'\n"""\n{_BARE_FRAME.sub(_with_source, told)}"""')
    BaseException.__setattr__(error, "__cause__", cause)  # A frozen dataclass would refuse an assignment.
    return error


def _with_source(frame: re.Match[str]) -> str:
    """Adds the source line to a frame of a traceback, since the worker has no copy of a notebook's cells."""
    line = (
        linecache.getline(frame[1], int(frame[2])).strip()
        if frame[1] in linecache.cache or frame[1].endswith(".py")
        else ""
    )
    return frame[0] + (f"    {line}\n" if line else "")
