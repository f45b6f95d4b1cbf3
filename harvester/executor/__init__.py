"""Defines `harvester.Executor`, whose Python calls are made by workers that are guests in the pool."""

import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Literal, ParamSpec, TypeVar

from harvester.executor.serialization import Packer
from harvester.executor.session import Session
from harvester.executor.target import ExecutionTarget, read_options
from harvester.sandbox.workers import script

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Executor(concurrent.futures.Executor):
    """Runs calls on the pool's idle machines or, with no pool joined, in a private pool on this one.

    The named arguments are those of `ProcessPoolExecutor`, of which `mp_context` has no effect.
    `options` are those of `remote-run`, as in `Executor(cpus=2, memory="4G")`. They hold for each worker, but
    `time` and `retries` for each call. The packages travel as they are at the first call, and the current
    folder again whenever no call is under way. A call may be made more than once, for instance after a
    desktop's owner has come back.
    """

    _pickler_class = script.Pickler

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
        *,
        max_tasks_per_child: int | None = None,
        **options: object,
    ) -> None:
        if max_workers is not None and max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None and not isinstance(max_tasks_per_child, int):
            raise TypeError("max_tasks_per_child must be an integer")
        if max_tasks_per_child is not None and max_tasks_per_child <= 0:
            raise ValueError("max_tasks_per_child must be greater than 0")
        self._request = read_options(options).replace(takes_calls=True, at_once=max_workers or 0)
        self._initializer = initializer
        self._initargs = tuple(initargs)
        self._calls_max = max_tasks_per_child
        self._packer = Packer(self._pickler_class)
        self._lock = threading.RLock()
        self._session: Session | None = None
        self._is_shut = False

    def submit(
        self, fn: Callable[_Arguments, _Result], /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> Future[_Result]:
        future: Future[_Result] = Future()
        with self._lock:
            session = self._open(fn)
            try:
                packed = self._packer.pack(fn, args, kwargs)
            except Exception as error:
                future.set_exception(error)
            else:
                session.add(future, packed)
        return future

    def map(
        self, fn: Callable[..., _Result], *iterables: Iterable[Any], chunksize: int = 1, **options: Any
    ) -> Iterator[_Result]:
        """Works as `ProcessPoolExecutor.map` does. The pool batches quick calls whatever `chunksize` is."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if any(type(each) not in (list, tuple, range) for each in iterables):
            # Such an iterable may run the program's code, which may change what the function uses.
            return super().map(fn, *iterables, **options)
        with self._lock, self._packer.repeating(fn):
            return super().map(fn, *iterables, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut = True
        if self._session:
            self._session.close(cancel_futures=cancel_futures)
            if wait:
                self._session.join()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> Literal[False]:
        if kind and issubclass(kind, KeyboardInterrupt):
            abort(self)
        else:
            self.shutdown()
        return False

    def _open(self, function: object) -> Session:
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self._session is None:
            if self._initializer or self._calls_max:
                self._packer.add_setup(self._initializer, self._initargs, self._calls_max)
            used = [function, self._initializer, *self._initargs]
            self._session = Session(ExecutionTarget(self._request, "executor", used))
            weakref.finalize(self, self._session.close)
        return self._session


def abort(executor: Executor) -> None:
    """Shuts an executor down, and ends the calls that are running too."""
    executor.shutdown(wait=False, cancel_futures=True)
    if executor._session:
        executor._session.abort()
