"""Keeps one attempt's chunks, output and recovery record on disk, until its home has recorded its end."""

from collections.abc import Callable, Iterator
from pathlib import Path

from harvester.host.versioned_file import DamagedFile, VersionedFile
from harvester.model import AttemptKey
from harvester.model.migrations import Document, rename, upgrade_checkpoint, upgrade_result, upgrade_spec
from harvester_agent.core.events import RecoveryRecord
from harvester_agent.runner.uncached_chunks import UncachedChunkStore
from harvester_checkpoint.store import disk

_CHUNKS = "chunks"


def _from_format_1(document: Document) -> Document:
    record: Document = document["legacy"]
    assignment = record["assignment"]
    ending = record["ending"]
    rename(record, parcel="snapshot")
    rename(assignment, inherited="parent_outputs")
    rename(ending, passage="migration_stats")
    upgrade_spec(assignment["spec"])
    if assignment["checkpoint"]:
        upgrade_checkpoint(assignment["checkpoint"], assignment["spec"])
    if ending["result"]:
        upgrade_result(ending["result"])
        record["snapshot"] = ending["result"]
    elif record["snapshot"]:
        upgrade_checkpoint(record["snapshot"], assignment["spec"])
    return record


class AttemptStore:
    """One attempt's folder.

    Nothing in it is synced: damage is found when it is read, and the task runs again.
    """

    def __init__(
        self, root: Path, key: AttemptKey, is_owner_there: Callable[[], bool] = lambda: False
    ) -> None:
        self.key = key
        self._is_owner_there = is_owner_there
        self._store: UncachedChunkStore | None = None
        self.path = root / f"{key.home}.{key}"
        self._record = VersionedFile(self.path / "record", RecoveryRecord, upgrades=[_from_format_1])

    @classmethod
    def all_in(cls, root: Path) -> Iterator["AttemptStore"]:
        for path in sorted(root.glob("*.*.*.*")):
            home, job, task, attempt = path.name.split(".")
            yield cls(root, AttemptKey(home, job, int(task), int(attempt)))

    def open_store(self) -> UncachedChunkStore:
        self._store = self._store or UncachedChunkStore(self.path / _CHUNKS, self._is_owner_there)
        return self._store

    def persist(self, recovery_record: RecoveryRecord) -> None:
        self._record.write(recovery_record, durable=False)

    def recover(self) -> RecoveryRecord | None:
        """Returns None if the record is missing or spoiled. One that is newer or cannot be read raises."""
        try:
            return self._record.read()
        except (NotADirectoryError, DamagedFile):
            return None

    def remove(self) -> None:
        self._store = None
        disk.remove(self.path)
