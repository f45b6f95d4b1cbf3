"""Keeps the database on a PostgreSQL server, which several coordinators of one site can reach.

A commit is sent whole, in one round trip. Its last statement counts it in the one row of the table
`harvester`, and fails unless the count there is the one that this coordinator last saw. That has two effects:

- If the answer to a commit is lost, the row tells whether the commit took effect, so nothing is done twice.
- A coordinator whose records are stale, because another has committed since, can write nothing.
"""

import logging
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import psycopg

from harvester.config.database_url import DatabaseUrl
from harvester.errors import HarvesterError
from harvester_coordinator.storage import migrations
from harvester_coordinator.storage.database import TABLES, Database, Read, Row, Statement, Values
from harvester_coordinator.storage.errors import CommitRefused, StorageError, Unreachable
from harvester_coordinator.storage.postgres_connection import (
    Connection,
    Silent,
    as_storage_errors,
    connect,
    translate,
)

PATIENCE_S = 3.0
"""The coordinator's loop waits this long for a server that has fallen silent."""
LONG_PATIENCE_S = 60.0
"""This is for work that holds up nobody else."""
_RECONNECT_WAIT_S = 0.5
_RECONNECT_PAUSE_S = 0.25
_ROWS_FETCHED = 256
_OLDEST_FORMAT = 4

_TYPES = {str: 'TEXT COLLATE "C"', int: "BIGINT", float: "DOUBLE PRECISION", bool: "BOOLEAN", bytes: "BYTEA"}
_CREATE_HEADER = """
    CREATE TABLE harvester (
        format BIGINT, site TEXT, is_complete BOOLEAN,
        commits BIGINT NOT NULL, writer TEXT NOT NULL, statements BIGINT
    )
"""
_SET_UP_LONG_READS = "SET cursor_tuple_fraction = 1; SET enable_sort = off; SET work_mem = '64MB'"
"""Without fresh statistics, PostgreSQL would sort a million rows on disk where a hash table adds them up."""
_COUNT_COMMIT = """
    UPDATE harvester SET
        commits = CASE WHEN commits = ? THEN commits + 1 END,
        statements = ?,
        writer = CASE WHEN EXISTS ({guard}) THEN ? END
"""
"""A condition that does not hold puts NULL in a column that forbids it, which aborts the transaction."""
_NO_GUARD = ("SELECT 1", ())
_SET_UP = "SET enable_seqscan = off; SET idle_in_transaction_session_timeout = '5s'"
"""A plan that was made while a table was empty is kept when it has grown, so it must use the index."""

_log = logging.getLogger(__name__)


class Contents(NamedTuple):
    site: str
    """This is the public key of the coordinator whose records these are."""
    is_complete: bool
    """This is false while the records are being copied in."""


class PostgresDatabase(Database):
    """While the server cannot be reached, calls fail at once, and another thread tries to connect again."""

    def __init__(self, url: DatabaseUrl, *, patience_s: float = PATIENCE_S) -> None:
        """Opens the database without changing it. `contents` is None if it holds no site."""
        super().__init__()
        self.url = url
        self._usual_patience_s = self._patience_s = patience_s
        self._writer = secrets.token_hex(8)
        self._commits = 0
        self._statements_committed = 0
        """This counts the statements that have left `_statements`, over all of this object's commits."""
        self._executed = 0
        """This many of the statements have been executed in the open transaction."""
        self._is_in_doubt = False
        """A commit has failed, and may have taken effect all the same."""
        self._may_be_slow = False
        self._reconnection: Future[Connection] | None = None
        self._trouble = "the connection was lost"
        try:
            self._connection: Connection | None = self._connect()
            self.contents = self._inspect()
        except StorageError as error:
            raise self._unusable(error) from error

    def create(self, site: str) -> None:
        """Makes empty tables for a site, in place of any incomplete ones. `complete` must follow."""
        with self._session() as connection, connection.transaction():
            if self.contents:
                names = ", ".join(table.name for table in TABLES)
                connection.execute(translate(f"DROP TABLE IF EXISTS harvester, {names}"))
            connection.execute(_CREATE_HEADER)
            connection.execute(
                "INSERT INTO harvester VALUES ($1, $2, false, 0, '', 0)", (migrations.FORMAT, site)
            )
            for statement in (each for table in TABLES for each in table.creation(_TYPES)):
                connection.execute(translate(statement))
        self._commits = 0
        self.contents = Contents(site, is_complete=False)

    def complete(self) -> None:
        """Marks the database as fit for a coordinator to start from."""
        (row,) = self._read_at_once("UPDATE harvester SET is_complete = true RETURNING site, is_complete")
        self.contents = Contents(*row)

    def load(self) -> list[Row]:
        """Also makes this the coordinator whose commits are accepted, until another has committed."""
        try:
            ((self._commits,),) = self._read_at_once("SELECT commits FROM harvester")
        except StorageError as error:
            raise self._unusable(error) from error
        return super().load()

    def shut_out_other_writers(self) -> None:
        """Makes sure that no commit which another coordinator has begun takes effect after this returns.

        Such a commit may have passed its guard already. Counting one more commit either waits for it or
        makes it fail. The guard holds here too, or a deposed leader could shut out its successor.
        """
        guard, guard_values = self._guard or _NO_GUARD
        count = f"UPDATE harvester SET commits = commits + 1, writer = '' WHERE EXISTS ({guard}) RETURNING 1"
        if self._read_at_once(guard, *guard_values):
            self.end_other_transactions()
        if not self._read_at_once(count, *guard_values):
            raise CommitRefused("another coordinator has taken over")

    def end_other_transactions(self) -> None:
        """Disconnects whoever holds locks on the site's records, such as a leader that froze in a commit."""
        self._read_at_once(
            """
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE pid <> pg_backend_pid() AND usename = session_user AND pid IN (
                SELECT pid FROM pg_locks JOIN pg_class ON pg_class.oid = relation
                WHERE database = datid AND datname = current_database() AND mode = 'RowExclusiveLock'
                AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'harvester'::regclass)
            ) AND application_name LIKE 'harvester %'
            """
        )

    def read(self, query: str, *values: object) -> list[Values]:
        self._settle_doubt()
        if self._executed == len(self._statements):
            return self._read_at_once(query, *values)
        with self._session() as connection:
            with connection.pipeline():
                self._execute(connection, self._statements[self._executed :])
                cursor = connection.execute(translate(query), values)
            self._executed = len(self._statements)
            return cursor.fetchall()

    @contextmanager
    def snapshot(self) -> Iterator[Read]:
        with closing(connect(self.url, LONG_PATIENCE_S)) as connection:
            with as_storage_errors():
                connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
                connection.execute(_SET_UP_LONG_READS)

            def read(query: str, *values: object) -> Iterator[Values]:
                with as_storage_errors(), connection.cursor(f"rows_{secrets.token_hex(8)}") as cursor:
                    cursor.itersize = _ROWS_FETCHED
                    yield from cursor.execute(translate(query), values)

            yield read

    def close(self) -> None:
        self._disconnect()
        if self._reconnection:
            self._reconnection.add_done_callback(_close_connection)

    def _read_at_once(self, query: str, *values: object) -> list[Values]:
        with self._session() as connection:
            return connection.execute(translate(query), values).fetchall()

    def _commit(self, records: Sequence[Statement]) -> None:
        self._settle_doubt()
        statements = self._statements_committed + len(self._statements)
        guard, guard_values = self._guard or _NO_GUARD
        count = _COUNT_COMMIT.format(guard=guard), [(self._commits, statements, *guard_values, self._writer)]
        with self._session() as connection:
            self._is_in_doubt = True
            was_counted = True
            try:
                with connection.pipeline():
                    self._execute(connection, [*self._statements[self._executed :], *records, count])
                    connection.execute("COMMIT")
            except psycopg.errors.NotNullViolation as error:
                if error.diag.column_name == "writer":
                    raise CommitRefused("another coordinator has taken over") from error
                if error.diag.column_name != "commits":
                    raise
                was_counted = False
        if not was_counted:
            self._roll_back()
            self._settle_doubt()  # This raises, unless an earlier try of ours has arrived late.
            self._commit(records)
            return
        self._is_in_doubt = False
        self._commits += 1
        self._statements_committed = statements
        self._executed = 0
        self._patience_s = self._usual_patience_s

    def _execute(self, connection: Connection, statements: Sequence[Statement]) -> None:
        cursor = connection.cursor()
        if not self._executed:
            cursor.execute("BEGIN")
        for statement, rows in statements:
            cursor.executemany(translate(statement), rows)

    def _settle_doubt(self) -> None:
        """Drops the pending statements that have been committed after all. Records may be written twice."""
        if not self._is_in_doubt:
            return
        ((commits, writer, statements),) = self._read_at_once(
            "SELECT commits, writer, statements FROM harvester"
        )
        if commits != self._commits:
            if writer != self._writer or commits < self._commits:
                raise CommitRefused(
                    "another coordinator has written to it, or it has been restored from a copy"
                )
            del self._statements[: statements - self._statements_committed]
            self._commits = commits
            self._statements_committed = statements
        self._is_in_doubt = False

    @contextmanager
    def _session(self) -> Iterator[Connection]:
        """Yields the connection. After a failure no transaction is open, and a lost connection is dropped."""
        connection = self._connection or self._reconnect()
        connection.patience_s = self._patience_s
        try:
            with as_storage_errors():
                yield connection
        except StorageError as error:
            if isinstance(error, Unreachable):
                self._may_be_slow = isinstance(error.__cause__, Silent)
                self._trouble = str(error)
                _log.warning("lost the database %s: %s", self.url, error)
                self._disconnect()
            else:
                self._roll_back()
            raise

    def _roll_back(self) -> None:
        self._executed = 0
        if self._connection:
            try:
                self._connection.rollback()
            except psycopg.Error:
                self._disconnect()

    def _disconnect(self) -> None:
        self._executed = 0
        if self._connection:
            self._connection.close()
            self._connection = None

    def _reconnect(self) -> Connection:
        if self._reconnection is None:
            self._reconnection = self._connect_soon(0)
            wait([self._reconnection], _RECONNECT_WAIT_S)
        if not self._reconnection.done():
            raise Unreachable(self._trouble)
        if error := self._reconnection.exception():
            self._may_be_slow = False
            self._patience_s = self._usual_patience_s
            if self._trouble != str(error):
                _log.warning("cannot reach the database %s: %s", self.url, error)
            self._trouble = str(error)
            self._reconnection = self._connect_soon(_RECONNECT_PAUSE_S)
            raise Unreachable(self._trouble)
        if self._may_be_slow:
            # The server was there all along. Without more time, a very large change could never be made.
            self._patience_s *= 2
        self._connection = self._reconnection.result()
        self._reconnection = None
        _log.info("connected to the database again")
        return self._connection

    def _connect_soon(self, pause_s: float) -> Future[Connection]:
        future: Future[Connection] = Future()

        def try_once() -> None:
            time.sleep(pause_s)
            try:
                future.set_result(self._connect())
            except StorageError as error:
                future.set_exception(error)

        threading.Thread(target=try_once, name="database", daemon=True).start()
        return future

    def _connect(self) -> Connection:
        connection = connect(self.url, self._usual_patience_s, f"harvester {self._writer}")
        try:
            with as_storage_errors():
                connection.execute(_SET_UP)
                # The server may not know that our last connection is gone, and keep its locks.
                connection.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE application_name = current_setting('application_name') AND pid <> pg_backend_pid()"
                )
        except StorageError:
            connection.close()
            raise
        return connection

    def _inspect(self) -> Contents | None:
        ((encoding, is_present),) = self._read_at_once(
            "SELECT current_setting('server_encoding'), to_regclass('harvester') IS NOT NULL"
        )
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise HarvesterError(
                f"the database {self.url} has the encoding {encoding}, which cannot hold every name; "
                "make one with `createdb --encoding UTF8 --template template0`"
            )
        if not is_present:
            return None
        # The format is read first and alone, because a newer one may have other columns.
        if len(formats := self._read_at_once("SELECT format FROM harvester")) != 1:
            raise self._damaged("the table harvester does not have exactly one row")
        migrations.check_format(f"the database {self.url}", formats[0][0], oldest=_OLDEST_FORMAT)
        ((site, is_complete, self._commits),) = self._read_at_once(
            "SELECT site, is_complete, commits FROM harvester"
        )
        return Contents(site, is_complete)

    def _unusable(self, error: StorageError) -> HarvesterError:
        return HarvesterError(
            f"cannot use the database {self.url}: {error}; "
            "check the URL, that the server is running, and that it lets this user in"
        )

    def _damaged(self, how: str) -> HarvesterError:
        return HarvesterError(
            f"the database {self.url} is damaged ({how}), and the coordinator will not start empty; "
            "restore the pool from a backup"
        )


def _close_connection(future: Future[Connection]) -> None:
    with suppress(StorageError):
        future.result().close()
