"""Takes one followed job from its submission to its delivery, and copes with what may go wrong on the way."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from harvester.client.batch_jobs import ranges, task_logs, writes
from harvester.client.batch_jobs.journal import Journal
from harvester.client.batch_jobs.listeners import Listener, listener_of
from harvester.client.batch_jobs.recording import submission_lock
from harvester.client.batch_jobs.records import FollowedJob, Outcome, Records
from harvester.client.batch_jobs.task_delivery import TaskDelivery
from harvester.client.delivery.leftovers import clear_up
from harvester.errors import ErrorCode, RequestError, Unreachable
from harvester.host import locks
from harvester.membership.member import MemberFolder
from harvester.model import State
from harvester.model.views import JobView
from harvester.protocol.messages import ENDED_PER_NEWS_MAX, WANTED_RANGES_MAX, AskNews, Done, News, Received
from harvester.protocol.rpc import RpcClient

_IN_FLIGHT_S = 30.0
"""The submission of a command that has died may reach the coordinator's records for this long."""
_RETRY_S = 2.0
_RETRY_S_MAX = 120.0
_GIVE_UP_AFTER_S = 600.0
_GATHER_S_MAX = 0.5
"""A large array's results gather for this long, since a visit costs as much as a dozen of them."""
_GATHER_S_PER_TASK_LEFT = 0.0003
"""They gather for less time towards the array's end, so that its last ones are not held up."""

_log = logging.getLogger(__name__)


class TrackedJob:
    """One job in the follower's memory. All that must outlast the process is in its journal."""

    def __init__(self, records: Records, job: FollowedJob, member: MemberFolder) -> None:
        self.journal = Journal(records, job)
        self.view: JobView | None = None
        self.due_at: float | None = 0.0
        """The job is looked at from this time on. None leaves it until the coordinator reports a change."""
        self._gathers_until = 0.0
        self._records = records
        self._job = job
        self._member = member
        self._needs_recovery = True
        self._is_cleared_up = False
        self._troubled_since: float | None = None
        self._unknown_since: float | None = None
        self._marked_ns: int | None = None

    @property
    def is_troubled(self) -> bool:
        return self._troubled_since is not None

    def is_replaced(self) -> bool:
        """Says whether the submitter has dropped this record, as it does before it tries again."""
        return self.view is None and self._records.job(self._job.number) != self._job

    @property
    def has_backlog(self) -> bool:
        """Says whether the job is about to be visited, even if the coordinator reports no further change."""
        return self.due_at is not None and self.due_at <= self._gathers_until

    def note_change(self) -> None:
        """The coordinator has reported a change. A job in trouble keeps the time of its next try."""
        if not self.is_troubled:
            self.due_at = self._gathers_until

    def is_due(self) -> bool:
        if self.is_troubled and self._records.marked_ns(self._job.number) != self._marked_ns:
            return True
        return self.due_at is not None and self.due_at <= time.monotonic()

    @cached_property
    def _listener(self) -> Listener:
        return listener_of(self._job)

    def recover(self) -> None:
        if self._needs_recovery:
            self.journal.recover()
            task_logs.rewind_to_disk(self.journal.delivery)
            self._needs_recovery = False

    def visit(
        self,
        channel: RpcClient,
        catch_up_with: Callable[[set[str]], bool],
        is_log_in_use: Callable[[str], bool],
    ) -> None:
        """Delivers all that is new.

        `catch_up_with` delivers the jobs with these ids, and says whether it could.
        """
        self.due_at = None
        self._gathers_until = 0.0
        self._marked_ns = self._records.marked_ns(self._job.number)
        try:
            self._deliver(channel, catch_up_with, is_log_in_use)
        except Unreachable:
            self._needs_recovery = True
            self.due_at = 0.0
            raise
        except Exception as error:  # Whatever is wrong with one job, the others must go on.
            self._needs_recovery = True
            self.due_at = time.monotonic() + _RETRY_S
            with suppress(OSError):  # The member's own disk may be the one that is full.
                if isinstance(error, RequestError) and error.cause is ErrorCode.NOT_FOUND:
                    self._handle_absence()
                else:
                    self._handle_trouble(error)
        else:
            self._troubled_since = None

    def _deliver(
        self,
        channel: RpcClient,
        catch_up_with: Callable[[set[str]], bool],
        is_log_in_use: Callable[[str], bool],
    ) -> None:
        if self.view is None:  # Even if its folder is gone, it must be known whether the job has ended.
            self.view = channel.call(AskNews(self._job.key, []), News).job
        self.recover()
        delivery = self.journal.delivery
        trouble = delivery.trouble
        delivery.trouble = ""
        while True:
            news = channel.call(AskNews(self._job.key, delivery.waiting[:WANTED_RANGES_MAX]), News)
            self.view = news.job
            if news.retry_key != delivery.retry_key:
                self._note_retry(news.retry_key)
                continue
            ended_count = sum(task.result is not None for task in news.tasks)
            has_ended_tasks = ended_count > 0
            if has_ended_tasks and not catch_up_with({parent.job for parent in news.parents}):
                self.due_at = time.monotonic() + _RETRY_S
                return
            if has_ended_tasks and not self._is_cleared_up:
                clear_up(Path(self._job.root), self._member)
                self._is_cleared_up = True
            tasks = TaskDelivery(channel, self._member, self.journal, news, self._listener, is_log_in_use)
            tasks.deliver()
            if trouble:
                self.journal.tell(f"job {self._job.number}'s files could be delivered after all")
            if news.job.state.is_final and not (has_ended_tasks and delivery.waiting):
                delivery.undone = ranges.with_ranges(delivery.undone, delivery.waiting)
                tasks.end_unstarted()
                self.journal.commit()
                is_in_place = not delivery.notices  # Every conflict leaves a notice.
                channel.call(Received(news.job.id, news.retry_key, is_in_place), Done)
                self._finish(Outcome(news.job.state, news.job.exit_code, news.job.reason, news.job.id))
                return
            if news.job.state.is_final:
                continue
            if has_ended_tasks:
                self._plan_next_visit(ended_count)
            return

    def _plan_next_visit(self, ended_count: int) -> None:
        """More tasks may have ended than one reply holds, but other jobs go first."""
        if ended_count < ENDED_PER_NEWS_MAX:
            left_count = sum(stop - start for start, stop in self.journal.delivery.waiting)
            self._gathers_until = time.monotonic() + min(_GATHER_S_MAX, left_count * _GATHER_S_PER_TASK_LEFT)
        self.due_at = self._gathers_until

    def _note_retry(self, key: str) -> None:
        delivery = self.journal.delivery
        delivery.waiting = ranges.with_ranges(delivery.waiting, delivery.undone)
        delivery.undone = []
        delivery.outcome = None
        delivery.retry_key = key
        delivery.retried_ns = time.time_ns()

    def _finish(self, outcome: Outcome) -> None:
        self.journal.delivery.outcome = outcome
        self.journal.commit()
        if self._records.marked_ns(self._job.number) != self._marked_ns:
            self.due_at = 0.0  # It may have been retried since the coordinator was asked.
            return
        self._records.unmark(str(self._job.number))
        _log.info("job %d is %s, and no longer followed", self._job.number, outcome.state)

    def _handle_absence(self) -> None:
        """The job is still being submitted, or never was, or has been deleted."""
        now = time.monotonic()
        self._unknown_since = self._unknown_since or now
        if not (self.view or self._records.delivery(self._job.number)):
            if now - self._unknown_since < _IN_FLIGHT_S:
                return
            with locks.if_free(submission_lock(self._records.member)) as is_nobody_submitting:
                if not is_nobody_submitting or self.is_replaced():
                    self._unknown_since = now
                    return
        self.journal.note_trouble(
            f"job {self._job.number} is not in the pool, so nothing more of it will come; "
            "it was deleted, or its submission was cut short"
        )
        self._finish(Outcome(State.FAILED, reason=self.journal.delivery.trouble))

    def _handle_trouble(self, error: Exception) -> None:
        number = self._job.number
        cause = str(error)
        if isinstance(error, OSError) and error.strerror:
            cause = f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error.strerror
        line = (
            f"job {number}'s files cannot be delivered ({cause}); the pool keeps them for "
            f"`harvester wait {number}` or `harvester fetch {number} --to DIR`"
        )
        if self._troubled_since is None:
            self._troubled_since = time.monotonic()
            _log.warning("job %d: %s", number, cause, exc_info=not isinstance(error, OSError))
        if self.journal.note_trouble(line):
            self._add_to_log(line)
        lasted_s = time.monotonic() - self._troubled_since
        self.due_at = time.monotonic() + min(_RETRY_S + lasted_s / 2, _RETRY_S_MAX)
        if lasted_s > _GIVE_UP_AFTER_S and (self.view is None or self.view.state.is_final or self._is_gone()):
            self._finish(
                Outcome(
                    State.FAILED, reason=self.journal.delivery.trouble, job=self.view.id if self.view else ""
                )
            )

    def _is_gone(self) -> bool:
        return not os.path.isdir(self._job.root)

    def _add_to_log(self, line: str) -> None:
        """Tries to put a line in the stderr file of the first task that is not delivered."""
        delivery = self.journal.delivery
        if delivery.waiting and not self.journal.has_pending_writes and not self._is_gone():
            direct = writes.Writes()
            task_logs.LogWriter(self._job, delivery, direct, lambda _: True).tell(
                delivery.waiting[0][0], line
            )
            writes.make(direct.take(), lambda _: None)
