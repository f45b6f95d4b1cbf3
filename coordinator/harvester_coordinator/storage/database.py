"""The interface to a home's database, which SQLite and PostgreSQL both stand behind.

Each kind of record has a table, with one JSON document for each record. `tables.py` declares the others.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, Protocol, cast

import msgspec
from msgspec import Struct

from harvester.errors import HarvesterError
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import (
    CentralSetting,
    Deletion,
    Job,
    Machine,
    NumberBlock,
    Reservation,
    Task,
    Usage,
)
from harvester_coordinator.membership.invitations import OpenInvitation
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.membership.people import Person
from harvester_coordinator.rollout import Rollout
from harvester_coordinator.storage.alert_record import AlertRecord
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.series import Series
from harvester_coordinator.storage.tables import PLAIN_TABLES, Table

Values = tuple[Any, ...]
Statement = tuple[str, Sequence[Sequence[object]]]
"""This is some SQL, which is executed once for each row of values."""


class Read(Protocol):
    def __call__(self, query: str, /, *values: object) -> Iterator[Values]: ...


class SiteRecord(Struct):
    """What the coordinator stores about itself: its addresses, and its own clock."""

    listen: str
    advertise: str | None = None
    clock: float = 0.0


Row = (
    SiteRecord
    | Member
    | OpenInvitation
    | Person
    | Machine
    | Job
    | Task
    | ItemLedger
    | Usage
    | Reservation
    | Rollout
    | Deletion
    | NumberBlock
    | Series
    | CentralSetting
    | AlertRecord
)

_TABLES: dict[type[Row], str] = {
    SiteRecord: "site",
    Member: "members",
    OpenInvitation: "invitations",
    Person: "people",
    Machine: "machines",
    Job: "jobs",
    Task: "tasks",
    ItemLedger: "tallies",
    Usage: "usage",
    Reservation: "reservations",
    Rollout: "rollout",
    Deletion: "deletions",
    NumberBlock: "number_blocks",
    Series: "series",
    CentralSetting: "central_settings",
    AlertRecord: "alerts",
}

_RECORD_TABLES = {name: Table(name, {"id": str, "body": str}, key=("id",)) for name in _TABLES.values()}
TABLES = [*_RECORD_TABLES.values(), *PLAIN_TABLES]


class Database(ABC):
    """Changes gather in memory until `commit`, so that one transaction serves many.

    Each change takes effect exactly once, however many commits fail on the way. Every failure is a
    `StorageError`. Only `snapshot` and `read_committed` may be called from another thread than the first.
    """

    def __init__(self) -> None:
        self._pending: dict[tuple[str, str], Row | None] = {}
        self._statements: list[Statement] = []
        self._guard: tuple[str, Values] | None = None

    @property
    def has_changes(self) -> bool:
        return bool(self._pending or self._statements)

    def has_changes_to(self, job: str) -> bool:
        """Says whether anything that is known of this job may not be on the disk yet."""
        changed = (row_id.partition(".")[0] for _, row_id in self._pending)
        return job in changed

    def load(self) -> list[Row]:
        """Returns every committed record but the series."""
        try:
            rows: list[Row] = [
                msgspec.json.decode(body, type=kind)
                for kind, table in _TABLES.items()
                if kind is not Series
                for (body,) in self._read_at_once(f"SELECT body FROM {table}")
            ]
        except StorageError as error:
            raise self._unusable(error) from error
        except (ValueError, TypeError) as error:
            raise self._damaged(str(error)) from error
        jobs = {row.id for row in rows if isinstance(row, Job)}
        parts = (
            row.job if isinstance(row, Task) else row.id for row in rows if isinstance(row, Task | ItemLedger)
        )
        if not rows or not isinstance(rows[0], SiteRecord) or jobs != set(parts):
            raise self._damaged("records are missing")
        return rows

    def read_site_record(self) -> SiteRecord:
        """Reads the site's own record alone, which is all that a standby needs."""
        try:
            ((body,),) = self._read_at_once("SELECT body FROM site")
            return msgspec.json.decode(body, type=SiteRecord)
        except StorageError as error:
            raise self._unusable(error) from error
        except ValueError as error:
            raise self._damaged(str(error)) from error

    def read_series(self, series_id: str) -> Series | None:
        """Series are too many to be loaded at the start. One that is damaged counts as missing."""
        key = _TABLES[Series], series_id
        if key in self._pending:
            return cast(Series | None, self._pending[key])
        for (body,) in self._read_at_once("SELECT body FROM series WHERE id = ?", series_id):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(body, type=Series)
        return None

    def store(self, row: Row) -> None:
        self._pending[_TABLES[type(row)], _id_of(row)] = row

    def erase(self, row: Row) -> None:
        self._pending[_TABLES[type(row)], _id_of(row)] = None

    def write(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """Adds a change to one of the plain tables, which is committed together with the records."""
        if rows:
            self._statements.append((statement, rows))

    @abstractmethod
    def read(self, query: str, *values: object) -> list[Values]:
        """Reads the plain tables, and sees all that has been written, even if it is not yet committed."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[Read]:
        """Opens a connection of its own, whose reads all see what was committed before the first of them."""

    def read_committed(self, query: str, *values: object) -> Iterator[Values]:
        """Yields rows that have been committed, without holding them all in memory."""
        with self.snapshot() as read:
            yield from read(query, *values)

    def guard_commits(self, query: str, *values: object) -> None:
        """Runs this query inside each later commit, which raises `CommitRefused` unless it finds a row."""
        self._guard = query, values

    def commit(self) -> None:
        """Makes every change durable in one transaction. On an error they stay pending, for the next try."""
        records: dict[str, list[Values]] = {}
        for (table, row_id), row in self._pending.items():
            if row is None:
                records.setdefault(f"DELETE FROM {table} WHERE id = ?", []).append((row_id,))
            else:
                body = msgspec.json.encode(row).decode()
                records.setdefault(_RECORD_TABLES[table].upsert, []).append((row_id, body))
        self._commit(list(records.items()))
        self._pending = {}
        self._statements = []

    @abstractmethod
    def close(self) -> None:
        """Drops the changes that have not been committed."""

    @abstractmethod
    def _read_at_once(self, query: str, *values: object) -> list[Values]:
        """Reads without first executing the pending statements, and so works on a full disk."""

    @abstractmethod
    def _commit(self, records: Sequence[Statement]) -> None:
        """Commits the pending statements and then these, if the guard allows it."""

    @abstractmethod
    def _unusable(self, error: StorageError) -> HarvesterError:
        """Tells the admin why the database could not be loaded, and what to do."""

    @abstractmethod
    def _damaged(self, how: str) -> HarvesterError:
        """Tells the admin that the database has lost some of its contents, and what to do."""


def _id_of(row: Row) -> str:
    match row:
        case SiteRecord() | Rollout():
            return ""
        case Member() | OpenInvitation() | Person():
            return row.key
        case (
            Machine() | Job() | ItemLedger() | Usage() | Reservation() | Deletion() | NumberBlock() | Series()
        ):
            return row.id
        case CentralSetting() | AlertRecord():
            return row.id
        case Task():
            return f"{row.job}.{row.index}"
