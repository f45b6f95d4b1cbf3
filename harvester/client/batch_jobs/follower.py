"""Follows all of a member folder's batch jobs, in one thread and on one connection."""

import logging
import math
import threading
import time
from contextlib import suppress
from functools import cache, partial

from harvester.client.batch_jobs import drivers
from harvester.client.batch_jobs.records import Records
from harvester.client.batch_jobs.tracking import TrackedJob
from harvester.errors import HarvesterError, Unreachable
from harvester.membership.member import MemberFolder
from harvester.protocol.messages import ChangedJobs, WatchOwnJobs
from harvester.protocol.rpc import RpcClient

_PAUSE_S = 0.03
"""Changes gather for this long between two rounds, so that a busy array is delivered in batches."""
_RECONNECT_S = 1.0
_LINGER_S = 2.0
"""The follower stays this long after its last job, since one submission often follows another's end."""
_DRIVER_CHECK_S = 2.0

_log = logging.getLogger(__name__)


class Follower:
    """Asks the coordinator which jobs have changed, and visits only those. Its caller holds the lock."""

    def __init__(self, pool: MemberFolder, member: MemberFolder) -> None:
        """`pool` has the records and the key. It differs from `member` only for a private pool."""
        self._pool = pool
        self._member = member
        self._records = Records(pool)
        self._jobs: dict[int, TrackedJob] = {}
        self._revision: int | None = None
        self._is_stopped = threading.Event()
        self._answered_at = self._busy_at = time.monotonic()
        self._drivers_checked_at = -math.inf

    def stop(self) -> None:
        """Ends `run` soon. Any thread may call this."""
        self._is_stopped.set()

    def run(self, *, until_idle: bool, patience_s: float = math.inf) -> None:
        """Goes on through restarts of the coordinator, but raises if it has been away for `patience_s`."""
        is_told = False
        while self._goes_on(until_idle):
            try:
                with RpcClient(self._pool.membership().endpoint, _give_up_unless_busy) as channel:
                    while self._goes_on(until_idle):
                        self._do_round(channel)
                        is_told = False
            except Unreachable as error:
                if time.monotonic() - self._answered_at > patience_s:
                    raise
                if not is_told:
                    _log.warning("%s; trying again", error)
                    is_told = True
                self._is_stopped.wait(_RECONNECT_S)

    def _goes_on(self, until_idle: bool) -> bool:
        now = time.monotonic()
        if self._records.entries():
            self._busy_at = now
        if now > self._drivers_checked_at + _DRIVER_CHECK_S:
            self._drivers_checked_at = now
            drivers.restart_stopped(self._pool)
        return not (self._is_stopped.is_set() or (until_idle and now > self._busy_at + _LINGER_S))

    def _do_round(self, channel: RpcClient) -> None:
        has_backlog = any(job.has_backlog for job in self._jobs.values())
        reply = channel.call(WatchOwnJobs(self._revision, waits=not has_backlog), ChangedJobs)
        self._revision = reply.revision
        changed = reply.numbers
        self._answered_at = time.monotonic()
        self._load_jobs()
        for number in self._jobs if changed is None else changed:
            if job := self._jobs.get(number):
                job.note_change()
        for number in sorted(self._jobs):
            if number in self._jobs and self._jobs[number].is_due() and not self._is_stopped.is_set():
                self._visit(channel, number)
        self._is_stopped.wait(_PAUSE_S)

    def _load_jobs(self) -> None:
        followed = self._records.followed()
        self._jobs = {
            number: job for number, job in self._jobs.items() if number in followed and not job.is_replaced()
        }
        for number in followed - self._jobs.keys():
            try:
                record = self._records.job(number)
                self._records.delivery(number)
            except HarvesterError as error:
                self._records.leave_notice(
                    f"job {number} is no longer followed, and `harvester fetch {number}` brings its files: "
                    f"{error}"
                )
                record = None
            if record is None:
                self._records.unmark(str(number))
                continue
            self._jobs[number] = TrackedJob(self._records, record, self._member)
            # A write that a kill has cut short is finished before any other job adds to the same file.
            with suppress(OSError, HarvesterError):
                self._jobs[number].recover()

    def _visit(self, channel: RpcClient, number: int) -> None:
        logs_of_others = cache(partial(self._open_logs, number))
        job = self._jobs[number]
        job.visit(channel, partial(self._catch_up_with, channel), lambda path: path in logs_of_others())
        if not self._records.is_followed(number):
            del self._jobs[number]

    def _catch_up_with(self, channel: RpcClient, parents: set[str]) -> bool:
        """Delivers a job's parents before it, since its changes are made on top of theirs."""
        if not parents:
            return True
        numbers = [number for number, job in self._jobs.items() if job.view and job.view.id in parents]
        for number in numbers:
            if number in self._jobs and not self._jobs[number].is_troubled:
                self._visit(channel, number)
        return not any(self._jobs[number].is_troubled for number in numbers if number in self._jobs)

    def _open_logs(self, except_of: int) -> set[str]:
        others = (job for number, job in self._jobs.items() if number != except_of)
        return {log.path for job in others for log in job.journal.delivery.logs.values()}


def _give_up_unless_busy(error: HarvesterError, lasted_s: float) -> None:
    """A lost connection ends the round, so that the follower can meanwhile stop or restart a driver."""
    if isinstance(error, Unreachable):
        raise error
