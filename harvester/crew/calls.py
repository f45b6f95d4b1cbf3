"""Makes an executor's calls, one after another. `harvester.executor.packing` describes what arrives."""

import contextlib
import io
import marshal
import mmap
import os
import pickle
import sys
import traceback
from typing import Any

from harvester.crew import PARTS_FOLDER
from harvester.crew.line import Line

RAISED = 1


def main() -> None:
    line, (libraries, version, *folders) = Line(), sys.argv[1:]
    if version != (own := "{}.{}".format(*sys.version_info)):
        sys.exit(f"functions from Python {version} cannot run in Python {own}")
    sys.path[:] = [*map(os.path.abspath, folders), *sys.path, libraries]
    del sys.argv[1:]
    import cloudpickle

    home = os.getcwd()
    line.say()
    while True:
        envelope, names = line.hear()
        parts = [os.path.join(line.folder, PARTS_FOLDER, name) for name in names]
        try:
            status, value = 0, cloudpickle.dumps(_call(envelope, parts), protocol=5)
        except BaseException as error:
            status, value = RAISED, _describe(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # The call may have closed or replaced it.
                stream.flush()
        os.chdir(home)
        line.say(status, value)
        del value


def _call(envelope: bytes, parts: list[str]) -> object:
    segments, buffers = marshal.loads(envelope or _map(parts[-1]))
    function, args, kwargs = _load(segments, buffers, parts)
    return function(*args, **kwargs)


def _load(segments: list[bytes | int], buffers: list[int], parts: list[str]) -> Any:
    row = b"".join(_map(parts[each]) if isinstance(each, int) else each for each in segments)
    unpickler = pickle.Unpickler(stream := io.BytesIO(row), buffers=[_map(parts[each]) for each in buffers])
    while True:
        last = unpickler.load()
        if stream.tell() == len(row):
            return last


def _map(path: str) -> mmap.mmap:
    """A private copy, so what one call does to an argument never shows in the next."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _describe(error: BaseException) -> bytes:
    import cloudpickle

    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    told = "".join(traceback.format_exception(type(error), error, frames))
    summary = "".join(traceback.format_exception_only(error)).strip()
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    return pickle.dumps((pickled, summary, told))
