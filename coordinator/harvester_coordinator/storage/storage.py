"""The coordinator's disk as one object, with the one path by which changes become durable."""

import math
from collections.abc import Iterable
from pathlib import Path

from harvester.host.log_file import UNFENCED, FileChanges
from harvester_coordinator.core import actions
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.rollout import Rollout
from harvester_coordinator.storage.audit_log import AuditLog
from harvester_coordinator.storage.chunks import ChunkRepository
from harvester_coordinator.storage.database import Database, Row, SiteRecord
from harvester_coordinator.storage.item_table import ItemTable, ItemTableReader
from harvester_coordinator.storage.job_history import JobHistory
from harvester_coordinator.storage.output import OutputFiles
from harvester_coordinator.storage.use_history import UseHistory
from harvester_coordinator.storage.work_log import WorkLog

_EXPIRE_EVERY_S_MAX = 30.0


class Storage:
    """Gathers changes to records and items until `commit`.

    Chunks and output are written at once, and are durable before any record that names them is stored.
    """

    def __init__(
        self,
        folder: Path,
        database: Database,
        rows: Iterable[Row],
        quota_bytes: int,
        changes: FileChanges = UNFENCED,
    ) -> None:
        self.folder = folder
        self.site_record = next(row for row in rows if isinstance(row, SiteRecord))
        self.rollout = next((row for row in rows if isinstance(row, Rollout)), None)
        self.chunks = ChunkRepository(folder / "chunks", quota_bytes, changes)
        self.output = OutputFiles(folder / "output", changes)
        self.items = ItemTable(database)
        self.committed_items = ItemTableReader(database)
        self.use_history = UseHistory(database)
        self.audit = AuditLog(database, self.site_record.clock)
        self.history = JobHistory(database)
        self.work = WorkLog(database)
        self._expired_at = -math.inf
        self._database = database

    def store(self, row: Row) -> None:
        self._database.store(row)

    def apply(self, action: actions.Action) -> None:
        """Carries out one of the core's actions if it concerns the disk, and ignores any other."""
        match action:
            case actions.Store(record):
                self._database.store(record)
                if isinstance(record, Job) and record.finished_at is not None:
                    self.use_history.finish_job(record.id)
            case actions.Erase(record):
                self._database.erase(record)
                if isinstance(record, ItemLedger):
                    self.items.forget_job(record.id)
                elif isinstance(record, Job):
                    self.use_history.forget_job(record.id)
            case actions.StoreResults(job_id, results):
                self.items.add_results(job_id, results)
            case actions.Audit(job, what, detail, machine):
                self.audit.append(job.user_name, what, job.id, detail, job, machine)
            case actions.StoreWork(work):
                self.work.add(work)
            case actions.StorePastJob(job, summary):
                self.history.add(job, summary)
                exit_code = "" if summary.exit_code is None else f", exit {summary.exit_code}"
                self.audit.append(job.user_name, "job end", job.id, f"{summary.state}{exit_code}", job)

    def fill_history(self, views: SiteViews) -> None:
        """Adds the jobs that ended under a release which kept no history."""
        if self.history.is_empty():
            for job in views.jobs.values():
                if job.finished_at is not None:
                    self.history.add(job, views.past_job(job))

    def expire_records(self, now: float, keep_for_s: float) -> None:
        """Deletes the audit entries and past jobs that are too old. It is called about once a second."""
        self.audit.now = now
        if now > keep_for_s and now >= self._expired_at + min(_EXPIRE_EVERY_S_MAX, keep_for_s / 2):
            self._expired_at = now
            self.audit.expire(now - keep_for_s)
            self.history.expire(now - keep_for_s)

    def has_changes_to(self, job: str) -> bool:
        return self._database.has_changes_to(job)

    def commit(self, now: float) -> None:
        """Makes all changes durable together, with the home's clock. After an error they remain pending."""
        if self._database.has_changes:
            self.site_record.clock = now
            self._database.store(self.site_record)
            self._database.commit()

    def close(self) -> None:
        self._database.close()
