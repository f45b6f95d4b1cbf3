"""Unpickles an executor's calls and makes them, after the executor's initializer."""

import io
import marshal
import mmap
import os
import pickle
from collections.abc import Collection, Iterable
from types import TracebackType
from typing import Any

from harvester.sandbox.workers import NOT_INITIALIZED, RAISED, results, script


class Caller:
    """Makes calls, and holds what a worker keeps from one call to the next.

    A call sees the script's globals as they were when it was submitted. The exception is the globals and the
    classes that the initializer has used or set: those belong to the worker from then on.
    """

    def __init__(self) -> None:
        self._folder = os.getcwd()
        self._calls_left: int | None = None
        self._is_initialized = False
        self._failure: bytes | None = None
        """This is the pickled error that answers every call, once the initializer has raised."""
        self._kept_names: list[str] = []
        self._kept_classes: list[type] = []
        script.share_with_spawned_processes()

    @property
    def is_spent(self) -> bool:
        """This is true once the worker has made its `max_tasks_per_child` calls."""
        return self._calls_left == 0

    def call(self, envelope: bytes, parts: list[str]) -> tuple[int, bytes]:
        """Returns a status, and the pickle of what the call has returned or raised."""
        try:
            segments, buffers, setup, *plain_args = marshal.loads(envelope or _map(parts[-1]))
            if setup is None:
                script.start_afresh()
            elif not self._is_initialized:
                self._initialize(parts[setup])
            if self._failure:
                return NOT_INITIALIZED, self._failure
            if self._calls_left:
                self._calls_left -= 1
            function, args, kwargs = self._load(segments, buffers, parts)
            return 0, results.dump_value(function(*args, *plain_args, **kwargs))
        except BaseException as error:
            return RAISED, results.dump_error(error, _without_our_frames(error))
        finally:
            os.chdir(self._folder)

    def _initialize(self, part: str) -> None:
        self._is_initialized = True
        script.start_afresh()
        try:
            initializer, initargs, self._calls_left, definitions = pickle.loads(_map(part))
            script.define(definitions)
            if initializer:
                initializer(*initargs)
        except BaseException as error:
            from concurrent.futures.process import BrokenProcessPool

            broken = BrokenProcessPool(f"the executor's initializer has raised {error!r}")
            broken.__cause__ = error.with_traceback(_without_our_frames(error))
            self._failure = results.dump_error(broken, None)
            return
        self._folder = os.getcwd()
        for name, value in script.namespace().items():
            if not script.is_definition(name, value):
                self._kept_names.append(name)
            elif isinstance(value, type):
                self._kept_classes.append(value)

    def _load(
        self, segments: list[bytes | int], buffers: list[int], parts: list[str]
    ) -> tuple[Any, Any, Any]:
        row = b"".join(_map(parts[each]) if isinstance(each, int) else each for each in segments)
        stream = io.BytesIO(row)
        unpickler = _Unpickler(stream, [_map(parts[each]) for each in buffers], self._kept_classes)
        namespace = script.namespace()
        kept = {name: namespace[name] for name in self._kept_names if name in namespace}
        try:
            last = unpickler.load()
            while stream.tell() < len(row):
                last = unpickler.load()
            function, args, kwargs, definitions = last
            script.define(definitions)
        finally:
            namespace.update(kept)
        return function, args, kwargs


class _Unpickler(pickle.Unpickler):
    """Leaves the kept classes alone. cloudpickle would overwrite what the initializer has set on them."""

    def __init__(self, stream: io.BytesIO, buffers: Iterable[mmap.mmap], kept: Collection[type]) -> None:
        super().__init__(stream, buffers=buffers)
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        kept = self._kept
        if kept and module.startswith("cloudpickle") and name == "_class_setstate":
            return lambda kind, state: kind if kind in kept else found(kind, state)
        return found


def _map(path: str) -> mmap.mmap:
    """Maps a file privately, so that what one call does to an argument never shows in the next."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def _without_our_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return frames
