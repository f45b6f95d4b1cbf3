"""The audit record: who did what, and when. Entries are only ever added, until they are too old to keep."""

import logging
import shlex
import time
from collections.abc import Sequence

from harvester.formatting.redaction import redact, redact_command
from harvester.formatting.text import clip, printable
from harvester_coordinator.core.state.records import Job
from harvester_coordinator.storage.database import Database
from harvester_coordinator.storage.tables import AUDIT

DETAIL_LENGTH_MAX = 10_000
_SUBJECT_LENGTH_MAX = 300

_log = logging.getLogger(__name__)


class AuditLog:
    """An entry is committed together with the change that it tells of."""

    def __init__(self, database: Database, now: float) -> None:
        self._database = database
        self._now = now
        self._last_number: int = database.read("SELECT max(number) FROM audit")[0][0] or 0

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
        """Adds an entry, and writes it to the daemon's log. The detail is a text, or a command's words.

        The job's user may read an entry that names a job. Only admins may read any other.
        """
        subject = clip(printable(subject), _SUBJECT_LENGTH_MAX)
        detail = redact(detail) if isinstance(detail, str) else shlex.join(redact_command(detail))
        detail = clip(printable(detail), DETAIL_LENGTH_MAX)
        about = (job.id, job.user, job.user_name) if job else ("", "", "")
        self._last_number += 1
        row = (self._last_number, self._now, time.time(), actor, action, subject, detail, *about, machine)
        self._database.write(AUDIT.insert, [row])
        _log.info("%s: %s %s%s", actor, action, subject, f": {clip(detail, 200)}" if detail else "")
