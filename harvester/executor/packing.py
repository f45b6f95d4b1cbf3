"""Pickles calls so that what is large in them is sent once, and unpickles what comes back.

A *piece* is a pickle with its out-of-band buffers. A call's envelope holds the function's piece, one for its
small arguments, and one for each large argument with its places. Whatever is large is a *part*, named by its
content, for which the envelope has only a number. An envelope that is itself too large is the last part.
"""

import io
import linecache
import marshal
import pickle
import re
from collections import ChainMap, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

import cloudpickle

from harvester import crew
from harvester.messages import PART
from harvester.model import INLINE_BYTES_MAX, SHARED_PARTS_MAX, Call
from harvester.transfer import lengths
from harvester_checkpoint import manifest
from harvester_checkpoint.blobs import CHUNK_BYTES, Blob, digest_of
from harvester_checkpoint.manifest import Manifest

_BUFFER_BYTES_MIN = 64 << 10
_BUFFERS_MAX = 400
_LARGE_ARGUMENTS_MAX = 100
_UNCHANGING_KEPT = 8
_REPEATABLE_MARSHAL = 2
_BARE_FRAME = re.compile(r'(?m)^  File "(.+)", line (\d+), in .*\n(?!    )')


class Part:
    def __init__(self, blob: Blob, data: memoryview) -> None:
        self.chunks = {digest: bytes(data[start : start + size]) for digest, start, size in blob.spans()}
        self.manifest = manifest.dump(Manifest(enclosures={PART: blob}), self._keep)
        self.lengths = lengths(blob) | lengths(self.manifest)

    def _keep(self, data: bytes) -> bytes:
        self.chunks[digest := digest_of(data)] = data
        return digest


class Piece(NamedTuple):
    stream: bytes | Part
    buffers: list[Part]


class Packed(NamedTuple):
    call: Call
    parts: list[Part]


class RemoteTraceback(Exception):
    """The cause of an exception that a call has raised. Its text is the worker's traceback."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle would drop the name of a function's file, which a traceback needs."""

    dispatch_table: ClassVar = ChainMap(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code, _REPEATABLE_MARSHAL),))},
        cloudpickle.Pickler.dispatch_table,
    )


class Packer:
    """For one thread at a time. It packs a copy, so later changes to an argument do not reach the call."""

    def __init__(self) -> None:
        self._parts: WeakValueDictionary[Blob, Part] = WeakValueDictionary()
        self._unchanging: OrderedDict[int, tuple[object, Piece]] = OrderedDict()

    def pack(
        self, function: Callable[..., object] | Piece, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Packed:
        positional, named, parts = list(args), dict(kwargs), dict[Part, int]()
        large: dict[int, tuple[list[int | str], Piece]] = {}
        is_plainly_large = any(map(_is_large_and_unchanging, (*positional, *named.values())))
        stream, buffers = (b"", []) if is_plainly_large else _dump((positional, named))
        if not 0 < len(stream) <= INLINE_BYTES_MAX:
            places: list[tuple[Any, Any]] = [
                *((positional, at) for at in range(len(args))),
                *((named, at) for at in named),
            ]
            for holder, place in places:
                is_new = id(value := holder[place]) not in large and len(large) < _LARGE_ARGUMENTS_MAX
                if is_new and isinstance((piece := self.piece_of(value)).stream, Part):
                    large[id(value)] = [], piece
                if id(value) in large:
                    large[id(value)][0].append(place)
                    holder[place] = None
            stream, buffers = _dump((positional, named))

        def numbered(piece: Piece) -> tuple[bytes | int, list[int]]:
            stream = (
                parts.setdefault(piece.stream, len(parts)) if isinstance(piece.stream, Part) else piece.stream
            )
            return stream, [parts.setdefault(each, len(parts)) for each in piece.buffers]

        envelope = marshal.dumps(
            (
                numbered(function if isinstance(function, Piece) else self.piece_of(function)),
                numbered(self._piece(stream, buffers)),
                [(where, numbered(piece)) for where, piece in large.values()],
            ),
            crew.MARSHAL_VERSION,
        )
        listed = list(parts)
        if len(envelope) > 3 * INLINE_BYTES_MAX:
            envelope, listed = b"", [*listed, self._part(memoryview(envelope))]
        if len(listed) > SHARED_PARTS_MAX:
            raise ValueError(f"a call holds over {SHARED_PARTS_MAX} large arrays; join them into fewer")
        return Packed(Call(envelope, tuple(part.manifest for part in listed)), listed)

    def piece_of(self, value: object) -> Piece:
        if not _is_large_and_unchanging(value):
            return self._piece(*_dump(value))
        known = self._unchanging.pop(id(value), None) or (value, self._piece(*_dump(value)))
        self._unchanging[id(value)] = known
        if len(self._unchanging) > _UNCHANGING_KEPT:
            self._unchanging.popitem(last=False)
        return known[1]

    def _piece(self, stream: bytes, buffers: list[memoryview]) -> Piece:
        is_large = len(stream) > INLINE_BYTES_MAX
        return Piece(self._part(memoryview(stream)) if is_large else stream, [*map(self._part, buffers)])

    def _part(self, data: memoryview) -> Part:
        starts = range(0, len(data), CHUNK_BYTES)
        blob = Blob(len(data), tuple(digest_of(data[start : start + CHUNK_BYTES]) for start in starts))
        return self._parts.get(blob) or self._parts.setdefault(blob, Part(blob, data))


def unpack_result(value: bytes) -> object:
    return pickle.loads(value)


def unpack_error(value: bytes) -> BaseException:
    pickled, summary, told = pickle.loads(value)
    try:
        error: BaseException = pickle.loads(pickled)
    except Exception:
        error = RuntimeError(f"the call raised {summary}, which cannot be pickled and rebuilt")
    error.__cause__ = RemoteTraceback(f'\n"""\n{_BARE_FRAME.sub(_with_source, told)}"""')
    return error


def _with_source(frame: re.Match[str]) -> str:
    """The worker has no copy of a notebook's cells."""
    line = (
        linecache.getline(frame[1], int(frame[2])).strip()
        if frame[1] in linecache.cache or frame[1].endswith(".py")
        else ""
    )
    return frame[0] + (f"    {line}\n" if line else "")


def _is_large_and_unchanging(value: object) -> bool:
    return (type(value) is bytes or type(value) is str) and len(value) > INLINE_BYTES_MAX


def _dump(value: object) -> tuple[bytes, list[memoryview]]:
    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if len(view := buffer.raw()) < _BUFFER_BYTES_MIN or len(buffers) >= _BUFFERS_MAX:
            return True
        buffers.append(view)
        return False

    buffers: list[memoryview] = []
    _Pickler(stream := io.BytesIO(), protocol=5, buffer_callback=stays_in_band).dump(value)
    return stream.getvalue(), buffers
