"""Keeps the database in a SQLite file on the coordinator's own disk."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from harvester.errors import HarvesterError
from harvester_checkpoint.store import disk
from harvester_coordinator.storage import migrations
from harvester_coordinator.storage.database import TABLES, Database, Read, Statement, Values
from harvester_coordinator.storage.errors import CommitRefused, StorageError

DATABASE = "pool.db"
_SIGNS_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_TYPES = {str: "TEXT", int: "INT", float: "REAL", bool: "INT", bytes: "BLOB"}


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


class SqliteDatabase(Database):
    """On a full disk this database still opens and can be read. Its commits then fail until there is room."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        super().__init__()
        self._path = path
        self._executed = 0
        """This many of the statements have been executed in the open transaction."""
        if not create and (not path.exists() or path.stat().st_size == 0):
            raise self._damaged("it is missing or empty")
        try:
            with _as_storage_errors():
                self._connect()
                self._prepare(create)
        except StorageError as error:
            raise self._unusable(error) from error

    def read(self, query: str, *values: object) -> list[Values]:
        with _as_storage_errors():
            if self._executed < len(self._statements):
                with self._rolling_back():
                    self._execute_statements()
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def snapshot(self) -> Iterator[Read]:
        with _as_storage_errors(), closing(connect(self._path)) as connection:
            connection.execute("BEGIN")

            def read(query: str, *values: object) -> Iterator[Values]:
                with _as_storage_errors():
                    # `yield from` would close the cursor when it is dropped, perhaps after its connection.
                    yield from iter(connection.execute(query, values).fetchone, None)

            yield read

    def close(self) -> None:
        self._connection.close()

    def _read_at_once(self, query: str, *values: object) -> list[Values]:
        with _as_storage_errors():
            return self._connection.execute(query, values).fetchall()

    def _commit(self, records: Sequence[Statement]) -> None:
        with _as_storage_errors(), self._rolling_back():
            self._execute_statements()
            for statement, rows in records:
                self._connection.executemany(statement, rows)
            if self._guard and not self._connection.execute(*self._guard).fetchall():
                raise CommitRefused("another coordinator has taken over")
            self._connection.commit()
        self._executed = 0

    @contextmanager
    def _rolling_back(self) -> Iterator[None]:
        if self._is_exclusive:  # The disk was full when the database was opened, and may have room now.
            self._connection.close()
            self._connect()
        if self._is_exclusive:
            raise StorageError("database or disk is full")
        try:
            yield
        except (sqlite3.Error, CommitRefused):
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
        if version != 0:
            migrations.check_format(str(self._path), version, oldest=min(migrations.STEPS))
        ask("PRAGMA journal_mode = WAL")
        if version < migrations.FORMAT:
            try:
                self._upgrade(version)
            except (ValueError, KeyError, TypeError) as error:
                raise self._damaged(repr(error)) from error

    def _upgrade(self, version: int) -> None:
        """Brings the file to today's format in one transaction. Version 0 is an empty file."""
        with self._connection as connection:
            connection.execute("BEGIN")
            for old in range(version or migrations.FORMAT, migrations.FORMAT):
                migrations.STEPS[old](connection)
            present = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            for table in (table for table in TABLES if table.name not in present):
                for statement in table.creation(_TYPES):
                    connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {migrations.FORMAT}")

    def _unusable(self, error: StorageError) -> HarvesterError:
        """Only what SQLite found in the file counts as damage, whose advice is to give up the pool."""
        primary_code = getattr(error.__cause__, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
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


@contextmanager
def _as_storage_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StorageError(str(error)) from error
