"""Runs Dask's workers as guests in the pool. It needs the extra `dask`."""

import asyncio
import io
import json
import logging
import threading
from contextlib import ExitStack, suppress
from typing import Any

import distributed
from distributed.deploy import Cluster as AnyCluster
from distributed.deploy import ProcessInterface, SpecCluster
from distributed.utils import get_ip
from msgspec.structs import replace

from harvester.client.submission import submit
from harvester.client.watch import current
from harvester.errors import HarvesterError
from harvester.executor.target import ExecutionTarget, read_options
from harvester.host.terminal import notice
from harvester.membership.connect import connect
from harvester.model import CheckpointMode, State
from harvester.protocol import messages
from harvester.protocol.address import Addresses
from harvester.sandbox import port_offers

__all__ = ["Cluster"]

_START = ("python", "-P", "-c", "from harvester.sandbox.workers.dask import main; main()")
_LOOK_S = 5.0

_log = logging.getLogger(__name__)


class Cluster(SpecCluster):  # type: ignore[misc]
    """A scheduler in this process, and workers in the pool, which speak TLS with a key of their own.

    With no `n_workers` it grows and shrinks with demand, up to `maximum` or the size of the pool. `options`
    are those of `remote-run`, for each worker. `host` is this machine's address, as the desktops reach it.
    """

    def __init__(
        self,
        n_workers: int | None = None,
        *,
        maximum: int | None = None,
        host: str | None = None,
        dashboard_address: str | None = None,
        **options: object,
    ) -> None:
        self._scaler = _WorkerScaler(options)
        try:
            security = distributed.Security.temporary()
            scheduler = {
                "protocol": "tls",
                "host": host or self._scaler.own_address(),
                "port": 0,
                "security": security,
                "dashboard": dashboard_address is not None,
                "dashboard_address": dashboard_address or "127.0.0.1:0",
            }
            super().__init__(
                scheduler={"cls": distributed.Scheduler, "options": scheduler},
                worker={
                    "cls": _WorkerJob,
                    "options": {"scaler": self._scaler, "security": security, "nthreads": self._scaler.cpus},
                },
                security=security,
                silence_logs=logging.WARNING,
            )
        except BaseException:
            self._scaler.close()
            raise
        self._scaler.offer_scheduler(self.scheduler_address, self.scheduler.listener.get_host_port())
        self.loop.add_callback(self._watch_jobs)
        if n_workers is None:
            self.adapt(minimum=0, maximum=maximum or self._scaler.slots())
        else:
            self.scale(n_workers)

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Keeps the job of a worker that has left a desktop, since it is on its way to another."""
        AnyCluster._update_worker_status(self, op, msg)

    async def _watch_jobs(self) -> None:
        while self.status not in (distributed.Status.closing, distributed.Status.closed):
            connected = {each["name"] for each in self.scheduler_info["workers"].values()}
            for name, worker in list(self.workers.items()):
                if (
                    name not in connected
                    and await asyncio.to_thread(worker.has_ended)
                    and self.workers.get(name) is worker
                ):
                    del self.workers[name]
                    await self._correct_state()  # It starts another, if one is still wanted.
            await asyncio.sleep(_LOOK_S)

    async def _close(self) -> None:
        await super()._close()
        await asyncio.to_thread(self._scaler.close)


class _WorkerScaler:
    """Submits and cancels the workers' jobs. Any thread may call it."""

    def __init__(self, options: dict[str, object]) -> None:
        request = read_options(options).replace(
            saving=CheckpointMode.FILES,
            checkpoint_every_s=0,
            network=True,
            listens=True,
        )
        self._target = ExecutionTarget(request, "Dask worker", [], ["distributed"])
        self._spec = replace(self._target.spec, command=_START)
        self._lock = threading.Lock()
        self._channel = connect(self._target.endpoint)
        self._obstacle = ""
        self.cpus = self._spec.cpus
        self._offers = ExitStack()

    def offer_scheduler(self, address: str, bound_to: tuple[str, int]) -> None:
        """Tells the workers' agents where the scheduler is, and lets workers on this machine reach it."""
        scheduler = address.partition("://")[2]
        self._spec = replace(self._spec, env={**self._spec.env, port_offers.SCHEDULER_VARIABLE: scheduler})
        self._offers.enter_context(port_offers.offer(port_offers.group_of(scheduler), *bound_to))

    def own_address(self) -> str:
        """Returns this machine's address on the route to the coordinator, as the desktops know that."""
        with self._lock:
            sites = self._channel.call(messages.ListSites(), messages.Sites).sites
        address = self._target.endpoint.address
        called = [
            each for site in sites for each in Addresses.parse(site.address) if each.port == address.port
        ]
        host: str = get_ip((called[0] if address.host == "127.0.0.1" and called else address).host)
        return host

    def slots(self) -> float:
        with self._lock:
            machines = self._channel.call(messages.ListMachines(), messages.Machines).machines
        able = (each for each in machines if each.network and not each.state.is_away)
        return sum(each.cpus // self.cpus for each in able) or 1

    def submit_worker(self, worker_config: dict[str, object]) -> str:
        worker_config |= {"folders": self._target.folders, "memory_limit": self._spec.memory_bytes}
        with self._lock:
            submitted = submit(
                self._channel,
                self._spec,
                self._target.selection,
                io.BytesIO(json.dumps(worker_config).encode()),
            )
        if submitted.obstacle not in ("", self._obstacle):
            notice(f"job {submitted.job} stays queued: {submitted.obstacle}")
        self._obstacle = submitted.obstacle
        return submitted.job

    def has_ended(self, job: str) -> bool:
        with self._lock, suppress(HarvesterError):
            view = current(self._channel, job).job
            if view.state is State.FAILED:
                _log.warning(
                    "a worker has failed (%s); see `harvester logs %s`", view.reason or view.exit_code, job
                )
            return view.state.is_final
        return False

    def cancel_worker(self, job: str) -> None:
        with self._lock, suppress(HarvesterError):  # Without its scheduler it ends by itself.
            self._channel.call(messages.Cancel(job), messages.Done)

    def close(self) -> None:
        with self._lock:
            self._channel.close()
        self._offers.close()
        self._target.close()


class _WorkerJob(ProcessInterface):  # type: ignore[misc]
    """One worker, as Dask's `SpecCluster` sees it. Starting it submits a job."""

    def __init__(
        self, scheduler: str, *, scaler: _WorkerScaler, security: Any, nthreads: int, name: object
    ) -> None:
        super().__init__()
        self._scaler = scaler
        self._job = ""
        keys = {"certificate": security.tls_worker_cert, "key": security.tls_worker_key}
        self._worker_config = {"scheduler_ip": scheduler, "name": name, "nthreads": nthreads, **keys}

    async def start(self) -> None:
        self._job = await asyncio.to_thread(self._scaler.submit_worker, self._worker_config)
        await super().start()

    async def close(self) -> None:
        if self._job:
            await asyncio.to_thread(self._scaler.cancel_worker, self._job)
        await super().close()

    def has_ended(self) -> bool:
        return bool(self._job) and self._scaler.has_ended(self._job)
