"""Describes the pool in Prometheus's text format. Each scrape asks the coordinator afresh."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from litestar import get
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from harvester.errors import Unreachable
from harvester.model import Availability, State
from harvester.protocol import messages
from harvester.web.api import MembersPool
from harvester.web.pool import Pool

_MEDIA_TYPE = "text/plain; version=0.0.4"
_HOUR_S = 3600


@get("/metrics", media_type=_MEDIA_TYPE, sync_to_thread=True, include_in_schema=False)
def metrics(pool: MembersPool) -> bytes:
    return generate_latest(_PoolCollector(pool))


class _PoolCollector(Collector):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    def collect(self) -> Iterable[Metric]:
        try:
            families = [*self._jobs(), *self._machines(), *self._sites(), *self._users()]
        except Unreachable:
            families = []
        return [
            GaugeMetricFamily("harvester_up", "Whether the coordinator answers.", 1 if families else 0),
            *families,
        ]

    def _jobs(self) -> Iterator[Metric]:
        counts = self._pool.ask(messages.ListJobs(limit=0), messages.Jobs).counts
        yield _gauge(
            "jobs",
            "Jobs that this member may see.",
            "state",
            {state: counts.get(state, 0) for state in State},
        )

    def _machines(self) -> Iterator[Metric]:
        machines = Counter(dict.fromkeys(Availability, 0))
        cpus, gpus, memory, guests = (machines.copy() for _ in range(4))
        for view in self._pool.ask(messages.ListMachines(), messages.Machines).machines:
            machines[view.state] += 1
            cpus[view.state] += view.cpus
            gpus[view.state] += view.gpus
            memory[view.state] += view.memory_bytes
            guests[view.state] += view.guests
        yield _gauge("machines", "Machines of the pool.", "state", machines)
        yield _gauge("cpus", "Cpus that machines lend, by the machine's state.", "state", cpus)
        yield _gauge("gpus", "GPUs that machines lend, by the machine's state.", "state", gpus)
        yield _gauge("memory_bytes", "Memory that machines lend, by the machine's state.", "state", memory)
        yield _gauge("guests", "Tasks on machines, by the machine's state.", "state", guests)

    def _sites(self) -> Iterator[Metric]:
        sites = self._pool.ask(messages.ListSites(), messages.Sites).sites
        yield _gauge("site_busy_cpus", "Cpus that guests hold.", "site", {s.name: s.busy_cpus for s in sites})
        waiting = {site.name: site.waiting_cpus for site in sites}
        yield _gauge("site_waiting_cpus", "Cpus that waiting tasks want.", "site", waiting)

    def _users(self) -> Iterator[Metric]:
        users = self._pool.ask(messages.ListUsers(), messages.Users).users
        for name, field, meaning in (
            ("user_share_ratio", "share", "The share of the site that is due to a user."),
            ("user_usage_ratio", "usage", "The share of the site that a user has now."),
            ("user_running_tasks", "running", "A user's tasks that have a machine."),
            ("user_waiting_tasks", "waiting", "A user's tasks that wait for one."),
        ):
            yield _gauge(name, meaning, "user", {user.name: getattr(user, field) for user in users})
        for name, field, meaning in (
            ("user_cpu_seconds", "cpu_hours", "Cpu time that a user's tasks have held."),
            ("user_lost_cpu_seconds", "lost_cpu_hours", "Cpu time whose work was lost to evictions."),
        ):
            family = CounterMetricFamily(f"harvester_{name}", meaning, labels=["user"])
            for user in users:
                family.add_metric([user.name], getattr(user, field) * _HOUR_S)
            yield family


def _gauge(name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"harvester_{name}", meaning, labels=[label])
    for labelled, value in values.items():
        family.add_metric([str(labelled)], value)
    return family
