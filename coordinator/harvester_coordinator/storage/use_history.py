"""Records the use of each job and of the site over time, for charts.

These series decide nothing, so they stay outside the core. Only those of running jobs are in memory. They are
stored once a minute, when their job ends, and when the coordinator stops.
"""

import math

from harvester.model import Availability
from harvester.model.views import JobSample, PoolSample
from harvester.protocol.messages import JobUse, PoolUse
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.storage.database import Database
from harvester_coordinator.storage.series import Series

JOB_PERIODS_MAX = 120
_JOB_STEP_S = 1.0
_SITE_SPANS_S = {10.0: 3600.0, 300.0: 86400.0, 3600.0: 30 * 86400.0}
"""The site has a series for each of these steps, which reaches back for so long."""
_SITE_EVERY_S = 2.0
_STORE_EVERY_S = 60.0


class UseHistory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._site = [self._read(f"site:{step_s:g}", step_s) for step_s in _SITE_SPANS_S]
        self._jobs: dict[str, Series] = {}
        self._reported: set[str] = set()
        self._unstored: dict[str, Series] = {}
        """These have begun a new period since they were last stored."""
        self._site_measured_at = -math.inf
        self._stored_at: float | None = None

    def note_report(self, job: str) -> None:
        self._reported.add(job)

    def measure(self, views: SiteViews, wall_time: float) -> None:
        """Adds what has been reported since the last call, which is made about once a second."""
        for job in self._reported:
            if use := views.use_of_job(job):
                series = self._jobs[job] = self._of_job(job)
                if series.add(wall_time, (round(use[0], 2), use[1])):
                    series.coarsen(JOB_PERIODS_MAX)
                    self._unstored[series.id] = series
        self._reported.clear()
        if views.now >= self._site_measured_at + _SITE_EVERY_S:
            self._site_measured_at = views.now
            self._measure_site(views.use_of_site(), wall_time)
        if self._stored_at is None:
            self._stored_at = views.now
        elif views.now >= self._stored_at + _STORE_EVERY_S:
            self._stored_at = views.now
            self._store_new_periods()

    def job_use(self, job: str) -> JobUse:
        series = self._of_job(job)
        samples = [JobSample(each.at, each.means[0], int(each.peaks[1])) for each in series.periods]
        return JobUse(series.step_s, samples)

    def pool_use(self, span_s: float, wall_time: float) -> PoolUse:
        series = next((each for each in self._site if _SITE_SPANS_S[each.step_s] >= span_s), self._site[-1])
        samples = []
        for period in series.periods:
            if period.at + series.step_s > wall_time - span_s:
                cpus, busy_cpus, running_jobs, waiting_jobs, *counts = period.means
                machines = dict(zip(Availability, counts, strict=True))
                samples.append(PoolSample(period.at, machines, cpus, busy_cpus, running_jobs, waiting_jobs))
        return PoolUse(series.step_s, samples)

    def finish_job(self, job: str) -> None:
        if series := self._jobs.pop(job, None):
            self._unstored.pop(series.id, None)
            self._database.store(series)

    def forget_job(self, job: str) -> None:
        self.finish_job(job)
        self._database.erase(Series(_id_of_job(job), _JOB_STEP_S))

    def store_all(self) -> None:
        for series in (*self._site, *self._jobs.values()):
            self._database.store(series)

    def _measure_site(self, now: PoolSample, wall_time: float) -> None:
        machines = (now.machines.get(availability, 0) for availability in Availability)
        values = (now.cpus, now.busy_cpus, now.running_jobs, now.waiting_jobs, *machines)
        for series in self._site:
            if series.add(wall_time, values):
                del series.periods[: -round(_SITE_SPANS_S[series.step_s] / series.step_s)]
                self._unstored[series.id] = series

    def _store_new_periods(self) -> None:
        for series in self._unstored.values():
            self._database.store(series)
        self._unstored.clear()

    def _of_job(self, job: str) -> Series:
        return self._jobs.get(job) or self._read(_id_of_job(job), _JOB_STEP_S)

    def _read(self, series_id: str, step_s: float) -> Series:
        return self._database.read_series(series_id) or Series(series_id, step_s)


def _id_of_job(job: str) -> str:
    return f"job:{job}"
