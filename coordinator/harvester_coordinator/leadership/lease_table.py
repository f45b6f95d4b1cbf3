"""Keeps the lease in one row of the site's PostgreSQL database, and judges it by that server's clock.

Each change to the row is a single statement outside any transaction, and commits only read the row. So a
coordinator that is paused at any moment holds no lock that could delay a takeover.
"""

from harvester.config.database_url import DatabaseUrl
from harvester_coordinator.leadership.lease import LEASE_S
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.postgres_connection import (
    Connection,
    as_storage_errors,
    connect,
    translate,
)

IS_CURRENT_EPOCH = "SELECT 1 FROM lease WHERE epoch = ?"
"""Every commit runs this query in its own transaction, and fails unless it finds a row."""

_PATIENCE_S = 2.0
_CREATE = """
    CREATE TABLE IF NOT EXISTS lease (
        is_the_row BOOLEAN PRIMARY KEY, epoch BIGINT NOT NULL, expires_at TIMESTAMPTZ NOT NULL
    );
    INSERT INTO lease VALUES (true, 0, '-infinity') ON CONFLICT DO NOTHING
"""
_EXPIRY = f"clock_timestamp() + interval '{LEASE_S} seconds'"
_ACQUIRE = f"""
    UPDATE lease SET
        epoch = greatest(epoch + 1, extract(epoch FROM clock_timestamp())::BIGINT), expires_at = {_EXPIRY}
    WHERE expires_at < clock_timestamp() RETURNING epoch
"""
"""An epoch is at least the date in seconds, so it also rises when a site is restored from an older copy."""
_RENEW = f"UPDATE lease SET expires_at = {_EXPIRY} WHERE epoch = ? RETURNING epoch"
_RELEASE = "UPDATE lease SET expires_at = '-infinity' WHERE epoch = ? RETURNING epoch"


class LeaseTable:
    """Has a connection of its own, for one thread. Each method raises `StorageError` if it gets no answer."""

    def __init__(self, url: DatabaseUrl) -> None:
        self._url = url
        self._connection: Connection | None = None

    def acquire(self) -> int | None:
        """Returns the new epoch, or None if another coordinator's lease has not expired."""
        return self._update(_ACQUIRE)

    def renew(self, epoch: int) -> int | None:
        """Returns the epoch, or None if another coordinator has taken over."""
        return self._update(_RENEW, epoch)

    def release(self, epoch: int) -> None:
        self._update(_RELEASE, epoch)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _update(self, statement: str, *values: object) -> int | None:
        try:
            with as_storage_errors():
                if self._connection is None:
                    self._connection = connect(self._url, _PATIENCE_S, "harvester-lease")
                    self._connection.execute(_CREATE)
                row = self._connection.execute(translate(statement), values).fetchone()
        except StorageError:
            self.close()
            raise
        return row[0] if row else None
