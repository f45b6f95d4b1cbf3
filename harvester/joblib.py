"""Provides a joblib back end. Importing this module registers it.

with joblib.parallel_config(backend="harvester", memory="2G"):
    search.fit(x, y)
"""

import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from harvester.errors import HarvesterError
from harvester.executor import Executor, abort
from harvester.membership.connect import ask
from harvester.protocol.messages import ListMachines, Machines
from harvester.sandbox.workers import script

__all__: list[str] = []


_FOR_LOCAL_WORKERS = (
    *("context", "idle_worker_timeout", "max_nbytes", "mmap_mode", "prefer", "require", "temp_folder"),
    "verbose",
)
"""`Parallel` passes these to every back end, or takes them for its own. They mean nothing to a pool."""


class _Pickler(script.Pickler):
    """Makes arrays read-only if they are mapped from a file.

    joblib's own workers share such an array with the program. Here a write would go to a copy, and be lost.
    """

    def reducer_override(self, value: Any) -> Any:
        numpy = sys.modules.get("numpy")
        mapped = value
        while numpy and isinstance(mapped, numpy.ndarray):
            if isinstance(mapped, numpy.memmap) and mapped.mode in ("r+", "w+"):
                view = numpy.asarray(value, order="K" if value.flags.forc else "C").view()
                view.flags.writeable = False
                return view.__reduce_ex__(script.PROTOCOL)
            mapped = mapped.base
        return super().reducer_override(value)


class _Executor(Executor):
    _pickler_class = _Pickler


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """A back end that keeps its workers from one `Parallel` to the next, while their options hold."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        options.pop("idle_worker_timeout", None)
        self._given = options
        self._options = options
        """These are the executor's options: the given ones, and what the latest `Parallel` has added."""
        self._executor = _Executor(**options)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return self._workers_for(n_jobs, self._options)

    def _workers_for(self, n_jobs: int | None, options: dict[str, Any]) -> int:
        """Returns the number of workers.

        It is 1 only on request, since joblib would then keep the work here.
        """
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs and n_jobs > 0:
            return n_jobs
        cpus = int(options.get("cpus") or 1)
        slots: int = joblib.cpu_count() // cpus
        with suppress(HarvesterError):
            machines = ask(ListMachines(), Machines).machines
            slots = sum(each.cpus // cpus for each in machines if not each.state.is_away)
        return max(2, slots + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = None, parallel: object = None, **keywords: Any) -> int:
        self.parallel = parallel
        self.reset_batch_stats()
        options = self._given | {name: keywords[name] for name in keywords.keys() - _FOR_LOCAL_WORKERS}
        workers = self._workers_for(n_jobs, options)
        if n_jobs not in (None, -1):
            options["max_workers"] = min(workers, options.get("max_workers") or workers)
        if self.inner_max_num_threads:
            threads = [f"{name}={self.inner_max_num_threads}" for name in self.MAX_NUM_THREADS_VARS]
            options["env"] = [*threads, *_as_list(options.get("env") or [])]
        if not _are_the_same(options, self._options):
            self._options = options
            self._renew()
        return workers

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Future[Any]], None] | None = None
    ) -> Future[Any]:
        future = self._executor.submit(func)
        if callback:
            future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        abort(self._executor)
        self._renew()

    def _renew(self) -> None:
        self._executor.shutdown(wait=False)
        self._executor = _Executor(**self._options)


def _as_list(option: object) -> list[Any]:
    if isinstance(option, Mapping):
        return [f"{name}={value}" for name, value in option.items()]
    return list(option) if isinstance(option, list | tuple) else [option]


def _are_the_same(options: dict[str, Any], others: dict[str, Any]) -> bool:
    """Compares `initargs` by identity, since they may be arrays, whose `==` gives no plain answer."""
    without = {"initargs": None}
    return options.get("initargs") is others.get("initargs") and options | without == others | without


joblib.register_parallel_backend("harvester", _Backend)
