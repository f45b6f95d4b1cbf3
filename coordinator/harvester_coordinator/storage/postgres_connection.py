"""Connects to PostgreSQL so that it takes the same SQL and values as SQLite, and so that no call hangs."""

import functools
import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.abc import Buffer, PQGen
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import Int8BinaryDumper

from harvester.config.database_url import DatabaseUrl
from harvester_coordinator.storage.errors import StorageError, Unreachable

_LOOK_EVERY_S = 0.1
_DEFAULTS = {"connect_timeout": "5", "target_session_attrs": "read-write"}
_SET_UP = """
    SET jit = off;
    SET tcp_keepalives_idle = 10;
    SET tcp_keepalives_interval = 5;
    SET tcp_keepalives_count = 3;
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""

_Result = TypeVar("_Result")


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """Gives up on a server that stays silent for `patience_s`, however long a call that is moving takes."""

    patience_s: float

    def wait(self, gen: PQGen[_Result], *_: Any, **options: Any) -> _Result:
        return super().wait(self._watched(gen), **{**options, "interval": _LOOK_EVERY_S})

    def _watched(self, operation: PQGen[_Result]) -> PQGen[_Result]:
        # Waits are counted, not timed, so that a pause of this process is not held against the server.
        silent_s = 0.0
        try:
            wanted = next(operation)
            while silent_s < self.patience_s:
                ready = yield wanted
                silent_s = 0.0 if ready else silent_s + _LOOK_EVERY_S
                wanted = operation.send(ready)
        except StopIteration as end:
            result: _Result = end.value
            return result
        # This makes whatever psycopg still tries on the connection fail at once.
        with suppress(OSError), socket.socket(fileno=socket.dup(self.pgconn.socket)) as link:
            link.shutdown(socket.SHUT_RDWR)
        raise Silent(f"it has not answered for {self.patience_s:g} s")


class Silent(psycopg.OperationalError):
    """The server has said nothing for too long. It may be cut off, or only slow."""


def connect(url: DatabaseUrl, patience_s: float, name: str = "harvester") -> Connection:
    """Returns a connection in autocommit mode, whose statements need `translate`."""
    try:
        given = conninfo_to_dict(url.with_password)
    except (psycopg.Error, ValueError):
        # The library's own words would quote the password.
        raise StorageError(
            "its URL has a parameter that PostgreSQL does not know, or a % that should be written %25"
        ) from None
    parameters: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "UTF8", "application_name": name}
    with as_storage_errors():
        connection = Connection.connect(
            autocommit=True, context=_ADAPTERS, cursor_factory=psycopg.RawCursor, **parameters
        )
        connection.server_cursor_factory = psycopg.RawServerCursor
        connection.patience_s = patience_s
        try:
            connection.execute(_SET_UP)
        except psycopg.Error:
            connection.close()
            raise
    return connection


@functools.lru_cache(maxsize=256)
def translate(statement: str) -> bytes:
    """Numbers each `?` that is outside quotes, and leaves out SQLite's `INDEXED BY`."""
    numbers = iter(range(1, len(statement) + 1))
    numbered = re.sub(r"('[^']*')|\?", lambda match: match[1] or f"${next(numbers)}", statement)
    return re.sub(r" INDEXED BY \w+", "", numbered).encode()


@contextmanager
def as_storage_errors() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as last:
        error = last
        while isinstance(error.__context__, psycopg.Error):  # Leaving a pipeline that has failed fails too.
            error = error.__context__
        # The rest of the server's message may quote a row.
        words = error.diag.message_primary or " ".join(str(error).split())
        raise (Unreachable if _is_lost(error) else StorageError)(words) from error


def _is_lost(error: psycopg.Error) -> bool:
    """Says whether the connection has ended, as opposed to the server refusing a statement."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.diag.severity_nonlocalized in ("FATAL", "PANIC")


class _TextDumper(Dumper):
    """PostgreSQL's text cannot hold NUL, so that is escaped, in a way that keeps the order of texts."""

    def dump(self, obj: str) -> bytes:
        return obj.encode().replace(b"\1", b"\1\2").replace(b"\0", b"\1\1")


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return re.sub(b"\1([\1\2])", lambda match: bytes([match[1][0] - 1]), data).decode()


class _NumericLoader(Loader):
    """Reads a sum or an average of whole numbers as SQLite would give it, and not as a `Decimal`."""

    def load(self, data: Buffer) -> int | float:
        return float(text) if b"." in (text := bytes(data)) else int(text)


logging.getLogger("psycopg").setLevel(logging.ERROR)  # It would warn of those later failures.

_ADAPTERS = AdaptersMap(psycopg.adapters)
_ADAPTERS.register_dumper(str, _TextDumper)
_ADAPTERS.register_dumper(int, Int8BinaryDumper)
_ADAPTERS.register_loader("text", _TextLoader)
_ADAPTERS.register_loader("numeric", _NumericLoader)
