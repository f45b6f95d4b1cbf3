"""The audit record: who did what, and when. Entries are only ever added, until they are too old to keep."""

import logging
import shlex
import time
from collections.abc import Sequence

from harvester.formatting.redaction import redact, redact_command
from harvester.formatting.text import clip, printable
from harvester.protocol.messages import RECORDS_PER_PAGE_MAX, Audit, AuditEntry, ListAudit
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.storage.database import Database
from harvester_coordinator.storage.job_redaction import secrets_of
from harvester_coordinator.storage.record_pages import EXPIRED_AT_ONCE_MAX, read_page
from harvester_coordinator.storage.tables import AUDIT

_DETAIL_LENGTH_MAX = 10_000
_SUBJECT_LENGTH_MAX = 300
_LOGGED_LENGTH_MAX = 200
_ROW_BYTES = 200
_BURST_BYTES = 100 << 20
_BYTES_A_SECOND = 5000
"""A user's commands may fill the record at this rate, after a burst that is enough for any real use."""

_log = logging.getLogger(__name__)


class AuditLog:
    """An entry is committed together with the change that it tells of."""

    def __init__(self, database: Database, now: float) -> None:
        self.now = now
        """Entries are stamped with this time of the home's own clock, and expire by it."""
        self._database = database
        self._last_number: int = database.read("SELECT max(number) FROM audit")[0][0] or 0
        self._paid_off_at: dict[str, float] = {}
        """At the allowed rate, each actor would have had to wait until this time for their entries."""

    def record(
        self,
        actor: str,
        action: str,
        subject: str,
        detail: str | Sequence[str] = "",
        *,
        job: Job | None = None,
        machine: str = "",
    ) -> None:
        """Adds an entry, with its secrets hidden. The detail is a text, or a command's words.

        The job's user may read an entry that names a job. Only admins may read any other.
        """
        if isinstance(detail, str):
            text = redact(detail)
        else:
            text = shlex.join(redact_command(detail, secrets_of(job) if job else ()))
        self.append(actor, action, subject, text, job, machine)
        waits_from = max(self.now, self._paid_off_at.get(actor, 0.0))
        self._paid_off_at[actor] = waits_from + (_ROW_BYTES + len(text)) / _BYTES_A_SECOND

    def is_flooded_by(self, actor: str) -> bool:
        return self._paid_off_at.get(actor, 0.0) > self.now + _BURST_BYTES / _BYTES_A_SECOND

    def append(
        self, actor: str, action: str, subject: str, detail: str, job: Job | None, machine: str = ""
    ) -> None:
        """Adds an entry that is known to hold no secret, and writes it to the daemon's log."""
        subject = clip(printable(subject), _SUBJECT_LENGTH_MAX)
        detail = clip(printable(detail), _DETAIL_LENGTH_MAX)
        about = (job.id, job.user, job.user_name) if job else ("", "", "")
        self._last_number += 1
        row = (self._last_number, self.now, time.time(), actor, action, subject, detail, *about, machine)
        self._database.write(AUDIT.insert, [row])
        what = f"job {job.id} of {job.user_name}" if job else subject
        news = f": {clip(detail, _LOGGED_LENGTH_MAX)}" if detail else ""
        _log.info("%s, %s%s%s", action, what, "" if job and actor == job.user_name else f", by {actor}", news)

    def expire(self, before: float) -> None:
        """Deletes the oldest of the entries that were made before this time of the home's clock."""
        oldest = f"number < (SELECT min(number) FROM audit) + {EXPIRED_AT_ONCE_MAX}"
        self._database.write(f"DELETE FROM audit WHERE {oldest} AND clock < ?", [(before,)])

    def page(self, viewer: str | None, request: ListAudit) -> Audit:
        """The viewer is a user's key, or None for an admin. Any thread may call this."""
        conditions = {
            "number > ?": (request.after,),
            "at >= ?": (request.since.resolve(time.time()),),
            "user_key = ?": (viewer,),
            "(? IN (actor, user_name) OR (job = '' AND subject = ?))": (request.user, request.user),
            "job = ?": (request.job,),
            "(machine = ? OR (job = '' AND subject = ?))": (request.machine, request.machine),
        }
        select = "SELECT number, at, actor, action, subject, detail FROM audit"
        rows, has_more = read_page(self._database, select, conditions, "number", RECORDS_PER_PAGE_MAX)
        return Audit([AuditEntry(*row[1:]) for row in rows], rows[-1][0] if has_more else None)
