"""Saves open files layer by layer: the raw file, its buffer, and its text wrapper or decompressor."""

import io
import os
import stat
import sys
from typing import Any

from harvester_checkpoint.frames import memory
from harvester_checkpoint.frames.heap.instances import native_base
from harvester_checkpoint.frames.heap.recipe import Call, Recipe, Recipes, call_method, set_attributes
from harvester_checkpoint.frames.refusal import Unsavable
from harvester_checkpoint.runtime import descriptors, files, raw

_STANDARD = (0, 1, 2)

# These are offsets in a `TextIOWrapper`.
_DECODER = 56
_MAY_TELL = 95
_DECODED = 120
_DECODED_AND_READ = 128
_UNWRITTEN = 136
_UNDECODED = 152

_UNNAMED_BYTES_MAX = 256 << 20


def _raw(file: io.FileIO) -> Recipe:
    if file.closed:
        return _ended(file)
    number = file.fileno()
    if number in _STANDARD:
        return Recipe(io.FileIO, (number, file.mode, file.closefd))
    path = descriptors.path_of(number) or os.devnull
    status = os.fstat(number)
    if not file.closefd or not (stat.S_ISREG(status.st_mode) or path == os.devnull):
        raise Unsavable(f"{path}, which is open and is no plain file", "close it before the long loop")
    if path != os.devnull and not (os.path.exists(path) and os.path.samestat(os.stat(path), status)):
        if sys.platform == "win32" or not file.readable() or status.st_size > _UNNAMED_BYTES_MAX:
            raise Unsavable("an open file that has no name on disk", "use a file in the job's folder")
        return Recipe(_nameless, (os.pread(number, status.st_size, 0), file.mode, number, file.tell()))
    size = None if file.writable() else status.st_size
    return Recipe(_reopen, (path, file.mode.replace("x", "w"), number, file.tell(), size))


def _reopen(path: str, mode: str, number: int, position: int, size: int | None) -> io.FileIO:
    def as_it_is(path: str, flags: int) -> int:
        opened = os.open(path, flags & ~(os.O_TRUNC | os.O_CREAT))
        if number in descriptors.all_open():
            return opened
        os.dup2(opened, number, inheritable=False)  # The job may have kept the number.
        os.close(opened)
        return number

    file = io.FileIO(path, mode, opener=as_it_is)
    if size not in (None, os.fstat(file.fileno()).st_size):
        raise OSError(f"{path} is another file here")
    file.seek(position)
    return file


def _nameless(content: bytes, mode: str, number: int, position: int) -> io.FileIO:
    path = os.path.join(os.environ["TMPDIR"], os.urandom(8).hex())
    with open(path, "xb") as file:
        file.write(content)
    try:
        return _reopen(path, mode.replace("x", "w"), number, position, None)
    finally:
        os.unlink(path)


def _buffered(file: Any) -> Recipe:
    if file.closed:
        return _ended(file)
    if not isinstance(file.raw, io.FileIO | io.BytesIO):
        raise Unsavable("a buffer on top of a filter", "use a plain file")
    return Recipe(
        _layer, (type(file), file.raw), [(call_method, "seek", file.tell())] if file.seekable() else []
    )


def _text(file: io.TextIOWrapper) -> Recipe:
    if file.closed:
        return _ended(file)
    if memory.field(file, _UNWRITTEN) is not None:
        raise Unsavable(
            "a text file on top of a compressor or a filter", "write a plain file, and convert it at the end"
        )
    options = file.encoding, file.errors, files.newline_of(file), file.line_buffering, file.write_through
    return Recipe(_layer, (type(file), file.buffer, *options), placing(file))


def placing(file: io.TextIOWrapper) -> list[Call]:
    """Returns the steps that restore a text file's read-ahead.

    `tell` would fail inside `for line in file`.
    """
    if not file.readable():
        return []
    ahead = memory.fields(file, _DECODED, _UNDECODED)
    counts = memory.word(id(file) + _DECODED_AND_READ).value, memory.byte_at(id(file) + _MAY_TELL)
    return [(_give_back, ahead, *counts, memory.field(file, _DECODER).getstate())]


def _give_back(
    file: object, ahead: dict[int, object], read: int, may_tell: int, decoders_state: object
) -> None:
    memory.field(file, _DECODER).setstate(decoders_state)
    memory.fill(file, ahead)
    memory.word(id(file) + _DECODED_AND_READ).value = read
    raw.bytes_at(id(file) + _MAY_TELL, 1)[0] = may_tell


def _layer(kind: Any, *arguments: object) -> object:
    base: Any = native_base(kind)
    base.__init__(layer := base.__new__(kind), *arguments)
    return layer


def _ended(file: Any) -> Recipe:
    return Recipe(_closed, (type(file), getattr(file, "name", "")))


def _closed(kind: type, name: str) -> object:
    layer: Any = io.FileIO(os.devnull, "r+")
    layer.name = name
    if kind is not io.FileIO:
        layer = _layer(kind, layer)
    layer.close()
    return layer


def _compressed(file: Any) -> Recipe:
    """Saves a compressed file by its position.

    A decompressor's state is hidden, so the file is read again.
    """
    if file.closed:
        plain = {name: value for name, value in vars(file).items() if type(value) in (str, int)}
        return Recipe(_closed_compressed, (type(file), plain), is_whole=True)
    source = getattr(file, "fileobj", None) or file._fp
    if file.writable() or not source.seekable():
        raise Unsavable(
            "a compressed file that is open for writing", "write it plainly, and compress it at the end"
        )
    ownership = {name: vars(file)[name] for name in ("myfileobj", "_closefp") if name in vars(file)}
    return Recipe(
        _decompressing, (type(file), source, file.tell()), [(set_attributes, ownership)], is_whole=True
    )


def _closed_compressed(kind: type, attributes: dict[str, object]) -> object:
    (file := _decompressing(kind, io.BytesIO(), 0)).close()
    vars(file).update(attributes)
    return file


def _decompressing(kind: Any, source: Any, position: int) -> Any:
    source.seek(0)
    file = kind(fileobj=source, mode="rb") if hasattr(kind, "mtime") else kind(source, "rb")
    file.seek(position)
    return file


RECIPES: Recipes = {
    "_io.FileIO": _raw,
    **{f"_io.Buffered{kind}": _buffered for kind in ("Reader", "Writer", "Random")},
    "_io.TextIOWrapper": _text,
    **dict.fromkeys(("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile"), _compressed),
}
