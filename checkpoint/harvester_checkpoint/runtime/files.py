"""Flushes a job's open files before a checkpoint, and opens them again after one."""

import contextlib
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import IO, Any

from harvester_checkpoint.runtime import descriptors

_PLAIN = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.BufferedRandom, io.FileIO)
_DECOMPRESSORS = ("gzip", "bz2", "lzma", "zipfile")
_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/", "/usr/", "/System/")
_STANDARD_STREAMS = ("stdin", "stdout", "stderr")

Reduction = tuple[Callable[..., object], tuple[object, ...]]


def flush_all() -> None:
    flush(open_streams())


def flush(streams: list[Any]) -> None:
    import ctypes

    for stream in streams:
        if (
            isinstance(stream, _PLAIN)
            and not stream.closed
            and isinstance(_raw(stream), io.FileIO | io.BytesIO)
        ):
            stream.flush()  # Flushing a compressor would change what it writes.
    ctypes.CDLL(descriptors.C_LIBRARY).fflush(None)  # Extension modules print through C's buffers.


def writers_in(streams: list[Any], folder: str) -> list[io.FileIO]:
    """Returns the raw files in a folder that are open for writing, in the order of their descriptors."""
    raw = (stream for stream in streams if type(stream) is io.FileIO)
    return sorted((file for file in raw if _path(file).startswith(folder + os.sep)), key=io.FileIO.fileno)


def writer_positions(streams: list[Any], work_folder: str) -> dict[str, int]:
    return {_path(file): file.tell() for file in writers_in(streams, work_folder)}


def seek_writers(files: list[io.FileIO], positions: dict[str, int]) -> None:
    """Moves each of these files to the position that it had at the checkpoint.

    A script that uses `harvester.state()` resumes by running from its first line, so it has just opened them.
    """
    layers = [stream for stream in open_streams() if type(stream) in _PLAIN and stream.seekable()]
    for file in files:
        if not os.path.exists(path := _path(file)):
            raise RuntimeError(f"the top of the script opened {path}, which has a different name on each run")
        if (position := positions.get(path)) is not None:
            # Every layer keeps its own idea of the position, so the outermost must do the moving.
            above = (stream for stream in layers if _raw(stream) is file)
            min(above, key=_depth).seek(position)


def reduce_file(file: Any, work_folder: str) -> Reduction | None:
    """Returns a reduction that opens the file again without emptying it, or None for an unusual file."""
    for name in _STANDARD_STREAMS:
        if file is getattr(sys, name):
            return _standard_stream, (name, position_of(file) if name == "stdin" else None)
    if type(file) not in _PLAIN or type(raw := _raw(file)) is not io.FileIO:
        return None
    is_text = type(file) is io.TextIOWrapper
    options = {"encoding": file.encoding, "errors": file.errors} if is_text else {}
    mode = raw.mode.replace("x", "w").replace("b", "") + ("" if is_text else "b")
    if file.closed:
        return _closed, (raw.name, mode)
    path = _path(raw)
    if not os.path.exists(path):
        raise TypeError("an open file has no name on disk")
    if file.writable() and path != os.devnull and not path.startswith(work_folder + os.sep):
        raise TypeError(f"{path} is open for writing, outside the job's folder")
    if is_text:
        options["newline"] = newline_of(file)
    buffering = 0 if file is raw else 1 if is_text and file.line_buffering else -1
    return _reopen, (path, raw.name, mode, position_of(file), {**options, "buffering": buffering})


def open_streams() -> list[Any]:
    """Returns every file object that is open for writing."""
    streams = []
    for stream in instances_of(io.IOBase.__base__):
        with contextlib.suppress(ValueError, AttributeError):  # Detached, or only half made.
            if not stream.closed and stream.writable():
                streams.append(stream)
    return streams


def open_readers() -> list[Any]:
    """Returns the outermost layer of each file that is open only for reading, apart from a library's own."""
    archive = getattr(sys.modules.get("zipfile"), "ZipFile", None)
    layers: dict[int, list[Any]] = {}
    in_archives = set()
    for found in instances_of(io.IOBase.__base__, archive):
        with contextlib.suppress(ValueError, AttributeError, OSError):  # Detached, closed, or only half made.
            if archive and isinstance(found, archive):
                in_archives.add(id(_raw(found.fp)))  # An archive seeks before each read.
            elif _is_reader(found):
                layers.setdefault(id(_raw(found)), []).append(found)
    return [min(group, key=_depth) for raw, group in layers.items() if raw not in in_archives]


def instances_of(*bases: type | None) -> list[Any]:
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if any(base in kind.__mro__ for base in bases)}
    return [each for each in everything if type(each) in kinds]


def is_on_disk(stream: object) -> bool:
    """Returns whether a stream reads a file's own bytes, with no decompressor between."""
    return type(_raw(stream)) is io.FileIO


def is_same_file(first: object, second: object) -> bool:
    """Returns whether two objects are layers of one open file."""
    return isinstance(first, _PLAIN) and isinstance(second, _PLAIN) and _raw(first) is _raw(second)


def _is_reader(stream: Any) -> bool:
    if type(stream) not in _PLAIN and type(stream).__module__ not in _DECOMPRESSORS:
        return False
    if stream.closed or stream.writable() or not stream.seekable():
        return False
    if type(raw := _raw(stream)) is not io.FileIO:
        return type(raw).__module__ in _DECOMPRESSORS
    path = _path(raw)
    return not (path.startswith(_SYSTEM_FOLDERS) or "site-packages" in path)


def _depth(stream: object) -> int:
    return _PLAIN.index(type(stream)) if type(stream) in _PLAIN else len(_PLAIN)


def _raw(file: Any) -> Any:
    buffer = getattr(file, "buffer", file)
    return getattr(buffer, "raw", buffer)


def _path(file: io.FileIO) -> str:
    # The name that a file was opened under may be relative to a folder that the job has since left.
    return descriptors.path_of(file.fileno())


def newline_of(file: io.TextIOWrapper) -> str | None:
    """Returns the `newline` that a text file was opened with.

    It has no such attribute, but refers to the value.
    """
    held = (value for value in gc.get_referents(file) if type(value) is str)
    return next((value for value in held if value in ("", "\n", "\r", "\r\n")), None)


def position_of(file: Any) -> int:
    with contextlib.suppress(OSError):
        return int(file.tell())
    # `for line in file` turns `tell` off, so count the characters that are left. The whole is counted
    # through another descriptor first, so that text which cannot be decoded leaves this one as it was.
    options = {"encoding": file.encoding, "errors": file.errors, "newline": newline_of(file)}
    with open(descriptors.path_to_twin(file.fileno()), **options) as twin:
        whole = _pass_over(twin)
    done = whole - _pass_over(file)
    file.seek(0)
    file.flush()  # This turns `tell` on again.
    _pass_over(file, done)
    return int(file.tell())


def _pass_over(file: IO[Any], most: int = sys.maxsize) -> int:
    count = 0
    while count < most and (text := file.read(min(most - count, 1 << 20))):
        count += len(text)
    return count


def _standard_stream(name: str, position: int | None) -> object:
    if position is not None:
        getattr(sys, name).seek(position)
    return getattr(sys, name)


def _reopen(path: str, name: object, mode: str, position: int, options: dict[str, Any]) -> IO[Any]:
    def as_it_is(path: str, flags: int) -> int:
        return os.open(path, flags & ~(os.O_TRUNC | os.O_CREAT))

    file = open(path, mode, opener=as_it_is, **options)  # noqa: SIM115
    file.seek(position)
    _raw(file).name = name
    return file


def _closed(name: object, mode: str) -> IO[Any]:
    with open(os.devnull, mode) as file:
        _raw(file).name = name
    return file
