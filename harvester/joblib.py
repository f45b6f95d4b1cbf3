"""A joblib back end. Importing this module registers it.

with joblib.parallel_config(backend="harvester", memory="2G"):
    search.fit(x, y)
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from harvester.client.calling import ask
from harvester.errors import HarvesterError
from harvester.executor import Executor, abort
from harvester.messages import ListMachines, Machines
from harvester.model import Availability

__all__: list[str] = []


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """It keeps its workers from one `Parallel` to the next."""

    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        self._executor, self._cpus = Executor(**options), int(options.get("cpus") or 1)
        self._options = options

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Never 1 unless that is asked for, since joblib would then keep the work here."""
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs and n_jobs > 0:
            return n_jobs
        slots: int = joblib.cpu_count() // self._cpus
        with suppress(HarvesterError):
            machines = ask(ListMachines(), Machines).machines
            slots = sum(each.cpus // self._cpus for each in machines if each.state is not Availability.LOST)
        return max(2, slots + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = None, parallel: object = None, **_: object) -> int:
        self.parallel = parallel
        self.reset_batch_stats()
        return self.effective_n_jobs(n_jobs)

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
        self._executor = Executor(**self._options)


joblib.register_parallel_backend("harvester", _Backend)
