"""Frees the coordinator's disk of what is no longer needed."""

import gc
import logging
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor, Future
from itertools import accumulate, chain

from harvester.host import locks
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.core import events
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.storage.backup import SWEEP_LOCK
from harvester_coordinator.storage.storage import Storage

_FEW_JOBS = 5000
_RELEASE = "release"
"""The release that is on offer is kept as a job's files are, under this in place of a job's id."""

_log = logging.getLogger(__name__)


class GarbageCollector:
    """Deletes the chunks and output that no record names, and overdue jobs whose room is needed.

    It reads the database by itself, so call `sweep` only when all changes are committed.
    """

    def __init__(
        self, views: SiteViews, storage: Storage, workers: Executor, post: Callable[[events.Event], None]
    ) -> None:
        """`post` hands an event to the core from any thread."""
        self._views = views
        self._storage = storage
        self._repository = storage.chunks
        self._output = storage.output
        self._items = storage.committed_items
        self._workers = workers
        self._post = post
        self._sweep_lock = storage.folder / SWEEP_LOCK
        self._sweep_lock.touch(0o600)  # A backup by root must find it there, or it would be root's.
        self._sweeping: Future[None] | None = None
        self._wanted_bytes: dict[str, int] = {}
        """Maps users to the room that their refused writes need, until the next sweep tries to make it."""
        self._unmet_bytes: dict[str, int] = {}
        """Maps users to the room that the last sweep could not make."""
        self._recount_output()

    @property
    def is_room_wanted(self) -> bool:
        return bool(self._wanted_bytes)

    def make_room(self, user: str, wanted_bytes: int) -> bool:
        """Asks the next sweep to delete overdue jobs for a refused write. Returns False if that is no use."""
        if wanted_bytes >= self._unmet_bytes.get(user, math.inf):
            return False
        if not any(self._views.overdue_jobs(user)):
            return False
        self._wanted_bytes[user] = max(wanted_bytes, self._wanted_bytes.get(user, wanted_bytes))
        return True

    def sweep(self) -> bool:
        """Begins a sweep on another thread. Returns False if the last one is still running."""
        if self._sweeping and not self._sweeping.done():
            return False
        if self._sweeping and (error := self._sweeping.exception()):
            _log.warning("could not collect old files: %s", error)
        self._repository.begin_sweep()
        views = self._views
        if len(views.jobs) < _FEW_JOBS:
            gc.collect()
        manifests: dict[str, dict[str, list[Blob]]] = {}
        for job in views.jobs.values():
            manifests.setdefault(job.user, {})[job.id] = views.all_manifests(job)
        if rollout := self._storage.rollout:
            manifests.setdefault(rollout.uploader, {})[_RELEASE] = [rollout.manifest]
        users = {job: views.jobs[job].user for job in views.ledgers}
        overdue = {user: list(views.overdue_jobs(user)) for user in manifests}
        self._sweeping = self._workers.submit(
            self._sweep, manifests, users, overdue, self._wanted_bytes, views.oldest_attempts_kept()
        )
        self._wanted_bytes = {}
        self._unmet_bytes = {}
        return True

    def _sweep(
        self,
        manifests: dict[str, dict[str, list[Blob]]],
        users: dict[str, str],
        overdue: dict[str, list[str]],
        wanted_bytes: dict[str, int],
        oldest_attempts: dict[tuple[str, int], int],
    ) -> None:
        """Runs on another thread. `manifests` is by user and then by job, and `users` is by job."""
        try:
            with locks.if_free(self._sweep_lock) as no_backup_runs:
                if not no_backup_runs:
                    return
                for job, blob in (each for each in self._items.manifests() if each[0] in users):
                    manifests[users[job]][job].append(blob)
                self._output.sweep(self._views.jobs, oldest_attempts)
                printed = self._recount_output()
                self._repository.sweep({user: chain(*jobs.values()) for user, jobs in manifests.items()})
            for user, jobs in overdue.items():
                if jobs:
                    self._enforce_quota(user, manifests[user], printed, jobs, wanted_bytes.get(user, 0))
        finally:
            self._repository.end_sweep()

    def _recount_output(self) -> Counter[str]:
        """Tells the chunk repository how much output each user has, and returns how much each job has."""
        by_job = self._output.bytes_by_job()
        by_user: Counter[str] = Counter()
        for job_id, size in by_job.items():
            if job := self._views.jobs.get(job_id):
                by_user[job.user] += size
        self._repository.recount_output(by_user)
        return by_job

    def _enforce_quota(
        self,
        user: str,
        manifests: dict[str, list[Blob]],
        printed: Counter[str],
        overdue: list[str],
        wanted_bytes: int,
    ) -> None:
        """Has the oldest overdue jobs deleted, as few as leave the wanted room within the user's quota."""
        free_bytes = self._repository.free_bytes(user)
        if free_bytes >= wanted_bytes:
            return
        kept = (blob for job in manifests.keys() - set(overdue) for blob in manifests[job])
        chunk_sizes = self._repository.bytes_freed(user, kept, [manifests[job] for job in overdue])
        sizes = (size + printed[job] for job, size in zip(overdue, chunk_sizes, strict=True))
        free_after = list(accumulate(sizes, initial=free_bytes))
        if free_after[-1] < wanted_bytes:
            # The write would be refused anyway, so no result is given up for its sake.
            self._unmet_bytes[user] = wanted_bytes
            wanted_bytes = min(0, free_after[-1])
        if count := bisect_left(free_after, wanted_bytes):
            self._post(events.RoomNeeded(user, overdue[:count]))
