"""Stores a home's records in SQLite, with one table for each kind and one JSON document for each record."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import msgspec
from msgspec import Struct

from harvester.errors import HarvesterError
from harvester_checkpoint.store import disk
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import (
    Deletion,
    Job,
    Machine,
    NumberBlock,
    Reservation,
    Task,
    Usage,
)
from harvester_coordinator.membership.member_record import Member
from harvester_coordinator.membership.registry import OpenInvitation
from harvester_coordinator.storage import migrations
from harvester_coordinator.storage.series import Series

DATABASE = "pool.db"
_SIGNS_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class SiteRecord(Struct):
    """What the coordinator stores about itself: its addresses, and its own clock."""

    listen: str
    advertise: str | None = None
    clock: float = 0.0


Row = (
    SiteRecord
    | Member
    | OpenInvitation
    | Machine
    | Job
    | Task
    | ItemLedger
    | Usage
    | Reservation
    | Deletion
    | NumberBlock
    | Series
)

_TABLES: dict[type[Row], str] = {
    SiteRecord: "site",
    Member: "members",
    OpenInvitation: "invitations",
    Machine: "machines",
    Job: "jobs",
    Task: "tasks",
    ItemLedger: "tallies",
    Usage: "usage",
    Reservation: "reservations",
    Deletion: "deletions",
    NumberBlock: "number_blocks",
    Series: "series",
}

_SCHEMA = """
    CREATE TABLE calls (job TEXT, item INT, has_files INT, body BLOB NOT NULL, PRIMARY KEY (job, item));
    CREATE TABLE outcomes (
        job TEXT, item INT, is_done INT, has_files INT, body BLOB NOT NULL, PRIMARY KEY (job, item)
    );
    CREATE INDEX undone ON outcomes (job, item) WHERE NOT is_done;
    CREATE INDEX with_files ON outcomes (job, item) WHERE has_files;
""" + "".join(
    f"CREATE TABLE {table} (id TEXT PRIMARY KEY, body TEXT NOT NULL);" for table in _TABLES.values()
)


def connect(path: Path, *, exclusive: bool = False) -> sqlite3.Connection:
    """Opens a connection whose commits survive a power cut, also on macOS.

    An exclusive one shuts out all others. It needs no `-shm` file, so it can read on a full disk.
    """
    connection = sqlite3.connect(path)
    try:
        if exclusive:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except sqlite3.Error:
        connection.close()
        raise
    return connection


class Database:
    """Changes gather in memory until `commit`, so that one write to the disk serves many.

    On a full disk it still opens and can be read. Its commits then fail until there is room.
    """

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._path = path
        self._pending: dict[tuple[str, str], Row | None] = {}
        self._statements: list[tuple[str, Sequence[Sequence[object]]]] = []
        self._executed = 0
        """This many of the statements have been executed in the open transaction."""
        if not create and (not path.exists() or path.stat().st_size == 0):
            raise self._damaged("it is missing or empty")
        try:
            self._connect()
            self._prepare(create)
        except sqlite3.DatabaseError as error:
            raise self._unusable(error) from error

    @property
    def has_changes(self) -> bool:
        return bool(self._pending or self._statements)

    def has_changes_to(self, job: str) -> bool:
        """Says whether anything that is known of this job may not be on the disk yet."""
        changed = (row_id.partition(".")[0] for _, row_id in self._pending)
        return job in changed

    def load(self) -> list[Row]:
        try:
            rows: list[Row] = [
                msgspec.json.decode(body, type=kind)
                for kind, table in _TABLES.items()
                if kind is not Series
                for (body,) in self._connection.execute(f"SELECT body FROM {table}")
            ]
        except sqlite3.DatabaseError as error:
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

    def read_series(self, series_id: str) -> Series | None:
        """Series are too many to be loaded at the start. One that is damaged counts as missing."""
        key = _TABLES[Series], series_id
        if key in self._pending:
            return cast(Series | None, self._pending[key])
        for (body,) in self._connection.execute("SELECT body FROM series WHERE id = ?", (series_id,)):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(body, type=Series)
        return None

    def store(self, row: Row) -> None:
        self._pending[_TABLES[type(row)], _id_of(row)] = row

    def erase(self, row: Row) -> None:
        self._pending[_TABLES[type(row)], _id_of(row)] = None

    def write(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """Adds a change to the tables of items, which is committed together with the records."""
        if rows:
            self._statements.append((statement, rows))

    def read(self, question: str, *values: object) -> sqlite3.Cursor:
        """Sees all that has been written, even if it is not yet committed."""
        if self._executed < len(self._statements):
            with self._rolling_back():
                self._execute_statements()
        return self._connection.execute(question, values)

    def commit(self) -> None:
        """Makes every change durable in one transaction. On an error they stay pending, for the next try."""
        with self._rolling_back():
            self._execute_statements()
            for (table, row_id), row in self._pending.items():
                if row is None:
                    self._connection.execute(f"DELETE FROM {table} WHERE id = ?", (row_id,))
                else:
                    body = msgspec.json.encode(row).decode()
                    self._connection.execute(f"REPLACE INTO {table} VALUES (?, ?)", (row_id, body))
            self._connection.commit()
        self._pending = {}
        self._statements = []
        self._executed = 0

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _rolling_back(self) -> Iterator[None]:
        if self._is_exclusive:  # The disk was full when the database was opened, and may have room now.
            self._connection.close()
            self._connect()
        if self._is_exclusive:
            raise sqlite3.OperationalError("database or disk is full")
        try:
            yield
        except sqlite3.Error:
            self._executed = 0
            self._connection.rollback()
            raise

    def _execute_statements(self) -> None:
        for statement, rows in self._statements[self._executed :]:
            self._connection.executemany(statement, rows)
        self._executed = len(self._statements)

    def _connect(self) -> None:
        try:
            self._connection = connect(self._path)
            self._is_exclusive = False
        except sqlite3.OperationalError:
            # The `-shm` file could not be made. Any other cause is raised again here.
            self._connection = connect(self._path, exclusive=True)
            self._is_exclusive = True

    def _prepare(self, create: bool) -> None:
        ask = self._connection.execute
        if (verdict := ask("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise self._damaged(verdict)
        version = ask("PRAGMA user_version").fetchone()[0]
        if version == 0 and not create:
            raise self._damaged("it holds no pool")
        if 0 < version < min(migrations.STEPS):
            raise HarvesterError(f"{self._path} has format {version}, which no release of Harvester has used")
        if version > migrations.FORMAT:
            raise HarvesterError(
                f"{self._path} is from a newer Harvester (format {version}); upgrade this one"
            )
        ask("PRAGMA journal_mode = WAL")
        if version == 0:
            self._connection.executescript(
                f"BEGIN; {_SCHEMA} PRAGMA user_version = {migrations.FORMAT}; COMMIT;"
            )
            return
        try:
            migrations.upgrade(self._connection, version)
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(repr(error)) from error

    def _unusable(self, error: sqlite3.DatabaseError) -> HarvesterError:
        """Only what SQLite found in the file counts as damage, whose advice is to give up the pool."""
        primary_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if primary_code in _SIGNS_OF_DAMAGE:
            return self._damaged(str(error))
        if disk.is_full(self._path.parent):
            return HarvesterError(f"cannot open {self._path}: the disk is full; free some space there")
        return HarvesterError(
            f"cannot open {self._path} ({error}); check its disk, its permissions and who else has it open"
        )

    def _damaged(self, how: str) -> HarvesterError:
        return HarvesterError(
            f"the database {self._path} is damaged ({how}), and the coordinator will not start empty; "
            f"restore {self._path.parent.parent} from a backup, "
            f"or move {self._path.parent.parent} aside to found a new pool"
        )


def _id_of(row: Row) -> str:
    match row:
        case SiteRecord():
            return ""
        case Member() | OpenInvitation():
            return row.key
        case (
            Machine() | Job() | ItemLedger() | Usage() | Reservation() | Deletion() | NumberBlock() | Series()
        ):
            return row.id
        case Task():
            return f"{row.job}.{row.index}"
