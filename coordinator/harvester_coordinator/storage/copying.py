"""Copies every table from one database to another, of either back end, and checks the copy."""

from collections.abc import Callable, Iterator

import msgspec
from blake3 import blake3

from harvester.errors import HarvesterError
from harvester_coordinator.storage.database import TABLES, Database, Read, Values
from harvester_coordinator.storage.tables import Table

_COMMIT_BYTES = 1 << 20


def copy_tables(
    source: Database, target: Database, make_room: Callable[[int], None] = lambda _: None
) -> None:
    """Fills empty tables with the source's rows of one instant. `make_room` hears each commit's size."""
    copied = {}
    with source.snapshot() as read:
        for table in TABLES:
            copied[table.name] = _copy_table(table, read, target, make_room)
    with target.snapshot() as read:
        for table in TABLES:
            if sum(_hash(encoded) for _, encoded in _rows(table, read)) != copied[table.name]:
                raise HarvesterError(f"the copy of the table {table.name} differs from it; try again")


def _copy_table(table: Table, read: Read, target: Database, make_room: Callable[[int], None]) -> int:
    """Returns the sum of the rows' hashes, which does not depend on their order."""
    checksum = 0
    size = 0
    rows: list[Values] = []

    def commit() -> None:
        make_room(size)
        target.write(table.insert, rows)
        target.commit()

    for row, encoded in _rows(table, read):
        checksum += _hash(encoded)
        size += len(encoded)
        rows.append(row)
        if size >= _COMMIT_BYTES:
            commit()
            size = 0
            rows = []
    if rows:
        commit()
    return checksum


def _rows(table: Table, read: Read) -> Iterator[tuple[Values, bytes]]:
    """Yields each row and its encoding, in the same form for both back ends. SQLite has no booleans."""
    kinds = list(table.columns.values())
    for stored in read(f"SELECT {', '.join(table.columns)} FROM {table.name}"):
        row = tuple(
            bool(value) if kind is bool and value is not None else value
            for kind, value in zip(kinds, stored, strict=True)
        )
        yield row, msgspec.msgpack.encode(row)


def _hash(data: bytes) -> int:
    return int.from_bytes(blake3(data).digest())
