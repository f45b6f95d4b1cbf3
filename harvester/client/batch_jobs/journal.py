"""Changes a job's stored `Delivery` and appends to the user's files in one step, which no kill can split.

A step that marks tasks as delivered is flushed to disk, after their files. The pool and a DAG act on that
mark, so it must not outlast a power cut that the files do not. Other steps only make logs grow.
"""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from harvester.client.batch_jobs import writes
from harvester.client.batch_jobs.flushing import flush
from harvester.client.batch_jobs.records import Delivery, FollowedJob, Records
from harvester.client.batch_jobs.writes import Write, Writes
from harvester.formatting.text import printable
from harvester.host.versioned_file import VersionedFile

_NOTICES_MAX = 10

_log = logging.getLogger(__name__)


class _Pending(Struct):
    writes: list[Write]
    delivery: Delivery


class Journal:
    """Holds one job's `Delivery` as it will be once the gathered writes have been made."""

    def __init__(self, records: Records, job: FollowedJob) -> None:
        self.job = job
        self.writes = Writes()
        self.placed: set[Path] = set()
        """These results have been put in the user's folder, and the next commit flushes them."""
        self.delivery = Delivery([(0, len(job.tasks))])
        self._records = records
        self._pending = VersionedFile(records.path_of(job.number, "pending"), _Pending)
        self._stored = b""
        self._stored_progress = self._progress

    def recover(self) -> None:
        """Forgets what was gathered, and finishes a commit that was cut short."""
        self._go_back()
        if pending := self._pending.read():
            notices = self.delivery.notices
            self.delivery = pending.delivery
            self.delivery.notices = list(dict.fromkeys((*self.delivery.notices, *notices)))
            self._finish(pending.writes, again=True)

    def commit(self) -> None:
        flush(self.placed)
        self.placed.clear()
        if due := self.writes.take():
            self.check_folder()
            self._pending.write(_Pending(due, self.delivery), durable=self._has_progressed)
            self._finish(due, again=False)
        else:
            self._save()

    def check_folder(self) -> None:
        """Raises if the job's folder is gone. It is never made again, since its disk may be unmounted."""
        os.stat(os.path.join(self.job.root, ""))

    def tell(self, line: str) -> None:
        """Has the user's next command show a line, unless this job has had its share of those."""
        line = printable(line)
        if line not in self.delivery.notices:
            _log.info("%s", line)
            if len(self.delivery.notices) < _NOTICES_MAX:
                self.delivery.notices.append(line)
                with suppress(OSError):
                    self._records.leave_notice(line)

    def note_trouble(self, line: str) -> bool:
        """Goes back to what was stored, and adds why a delivery has failed. Says whether that is news."""
        self._go_back()
        line = printable(line)
        is_news = line not in self.delivery.notices and line != self.delivery.trouble
        self.delivery.trouble = line
        self.tell(line)
        self._save()
        return is_news

    @property
    def has_pending_writes(self) -> bool:
        return self._pending.path.exists()

    @property
    def _progress(self) -> tuple[object, ...]:
        return tuple(self.delivery.waiting), self.delivery.outcome

    @property
    def _has_progressed(self) -> bool:
        return self._progress != self._stored_progress

    def _go_back(self) -> None:
        self.writes.take()
        stored = self._records.delivery(self.job.number)
        self.delivery = stored or Delivery([(0, len(self.job.tasks))])
        self._stored = msgspec.msgpack.encode(self.delivery)
        self._stored_progress = self._progress

    def _finish(self, due: list[Write], *, again: bool) -> None:
        self.check_folder()
        writes.make(due, self._tell_of_lost_log, again=again)
        if self._has_progressed:
            flush([Path(write.path) for write in due])
        self._save()
        self._pending.path.unlink()

    def _save(self) -> None:
        if (encoded := msgspec.msgpack.encode(self.delivery)) != self._stored:
            self._records.save(self.job.number, self.delivery, durable=self._has_progressed)
            self._stored = encoded
            self._stored_progress = self._progress

    def _tell_of_lost_log(self, error: OSError) -> None:
        number = self.job.number
        self.tell(
            f"job {number} cannot write to {error.filename}: {error.strerror}; "
            f"`harvester logs {number}` prints its output"
        )
