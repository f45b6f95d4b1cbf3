"""Records the use of each job and of the site over time, for charts.

These series decide nothing, so they stay outside the core. Only those of running jobs are in memory. They are
stored about once a minute, when their job ends, and when the coordinator stops.
"""

import math
from itertools import islice

from harvester.model import Availability
from harvester.model.views import JobSample, PoolSample
from harvester.protocol.messages import JobUse, PoolUse
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.storage.database import Database
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.series import Series

JOB_PERIODS_MAX = 120
_JOB_STEP_S = 1.0
_SITE_SPANS_S = {10.0: 3600.0, 300.0: 86400.0, 3600.0: 30 * 86400.0}
"""The site has a series for each of these steps, which reaches back for so long."""
_SITE_EVERY_S = 2.0
_JOB_QUANTITIES = 2
_SITE_QUANTITIES = 4 + len(Availability)
_STORE_AFTER_S = 60.0
_STORED_AT_ONCE_MAX = 200
"""More would make a commit slow enough to delay the placing of jobs."""


class UseHistory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._site = [
            self._read(Series(f"site:{step_s:g}", step_s, _SITE_QUANTITIES)) for step_s in _SITE_SPANS_S
        ]
        self._jobs: dict[str, Series] = {}
        self._reported: set[str] = set()
        self._unstored: dict[str, tuple[Series, float]] = {}
        """Each of these has begun a new period since it was last stored, and comes with the time of that."""
        self._site_measured_at = -math.inf

    def note_report(self, job: str) -> None:
        self._reported.add(job)

    def measure(self, views: SiteViews, wall_time: float) -> None:
        """Adds what has been reported since the last call, which is made about once a second."""
        for job in self._reported:
            if use := views.use_of_job(job):
                try:
                    series = self._jobs[job] = self._of_job(job)
                except StorageError:  # The chart only misses a point.
                    continue
                if series.add(wall_time, use):
                    series.coarsen(JOB_PERIODS_MAX)
                    self._unstored.setdefault(series.id, (series, views.now))
        self._reported.clear()
        if views.now >= self._site_measured_at + _SITE_EVERY_S:
            self._site_measured_at = views.now
            self._measure_site(views, wall_time)
        self._store_if_due(views.now)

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
        self._database.erase(_empty_series_of(job))

    def store_all(self) -> None:
        for series in (*self._site, *self._jobs.values()):
            self._database.store(series)

    def _measure_site(self, views: SiteViews, wall_time: float) -> None:
        now = views.use_of_site()
        machines = (now.machines.get(availability, 0) for availability in Availability)
        values = (now.cpus, now.busy_cpus, now.running_jobs, now.waiting_jobs, *machines)
        for series in self._site:
            if series.add(wall_time, values):
                series.keep_newest(round(_SITE_SPANS_S[series.step_s] / series.step_s))
                self._unstored.setdefault(series.id, (series, views.now))

    def _store_if_due(self, now: float) -> None:
        """Once the oldest change has waited long enough, younger ones share its commit."""
        oldest = list(islice(self._unstored.values(), _STORED_AT_ONCE_MAX))
        if oldest and now >= oldest[0][1] + _STORE_AFTER_S:
            for series, _ in oldest:
                self._database.store(series)
                del self._unstored[series.id]

    def _of_job(self, job: str) -> Series:
        return self._jobs.get(job) or self._read(_empty_series_of(job))

    def _read(self, empty: Series) -> Series:
        return self._database.read_series(empty.id) or empty


def _empty_series_of(job: str) -> Series:
    return Series(f"job:{job}", _JOB_STEP_S, _JOB_QUANTITIES)
