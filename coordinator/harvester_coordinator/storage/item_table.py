"""Stores the calls and results of items.

There may be millions, so they stay on disk until they are wanted.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import msgspec

from harvester.model import Call, ItemResult, State
from harvester_checkpoint.store.blobs import Blob
from harvester_coordinator.storage.database import Database, Values
from harvester_coordinator.storage.tables import CALLS, OUTCOMES, Table

_PAGE_ROWS = 4096
_PAGE_BYTES = 2 << 20
_ROWS_AT_ONCE = 16
"""A statement costs PostgreSQL much more than a row does."""
_VALUES_MAX = 900
"""SQLite before 3.32 takes fewer than 1,000 values in a statement."""

_encode = msgspec.msgpack.encode
_read_result = msgspec.msgpack.Decoder(ItemResult).decode
_read_call = msgspec.msgpack.Decoder(Call).decode


class ItemTable:
    """What is written here is committed with the records. A read sees all that was written before it."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_results(self, job: str, results: list[ItemResult]) -> None:
        rows = [
            (job, each.item, each.state is State.DONE, bool(each.files), _encode(each)) for each in results
        ]
        self._upsert(OUTCOMES, rows)
        self._delete(CALLS, job, (each.item for each in results))

    def add_calls(self, job: str, first: int, calls: list[Call]) -> None:
        rows = [(job, item, bool(call.manifests), _encode(call)) for item, call in enumerate(calls, first)]
        self._upsert(CALLS, rows)

    def forget(self, job: str, items: Iterable[int]) -> None:
        self._delete(OUTCOMES, job, items)

    def forget_job(self, job: str) -> None:
        for table in ("outcomes", "calls"):
            self._database.write(f"DELETE FROM {table} WHERE job = ?", [(job,)])

    def calls(self, job: str, items: list[int]) -> list[Call]:
        """Returns the calls of these items in order, as many as fit in a message."""
        sizes = self._of_calls("length(body)", job, items[:_PAGE_ROWS])
        page = list(_page((item, sizes[item]) for item in items[:_PAGE_ROWS]))
        bodies = self._of_calls("body", job, page)
        return [_read_call(bodies[item]) for item in page]

    def result(self, job: str, item: int) -> ItemResult | None:
        rows = self._database.read("SELECT body FROM outcomes WHERE job = ? AND item = ?", job, item)
        return _read_result(rows[0][0]) if rows else None

    def results(
        self,
        job: str,
        first: int,
        *,
        stop: int = sys.maxsize,
        only_undone: bool = False,
        limit: int = _PAGE_ROWS,
    ) -> list[ItemResult]:
        table = "outcomes INDEXED BY undone WHERE NOT is_done AND" if only_undone else "outcomes WHERE"
        source = f"FROM {table} job = ? AND item >= ? AND item < ? ORDER BY item LIMIT ?"
        # The sizes are read first, so that no more than a page of bodies is ever in memory.
        sizes = self._database.read(
            f"SELECT item, length(body) {source}", job, first, stop, min(limit, _PAGE_ROWS)
        )
        if not (page := list(_page(sizes))):
            return []
        rows = self._database.read(f"SELECT body {source}", job, first, stop, len(page))
        return [_read_result(body) for (body,) in rows]

    def undone(self, job: str) -> list[int]:
        query = "SELECT item FROM outcomes INDEXED BY undone WHERE job = ? AND NOT is_done ORDER BY item"
        return [item for (item,) in self._database.read(query, job)]

    def _upsert(self, table: Table, rows: Sequence[Values]) -> None:
        latest = list({row[:2]: row for row in rows}.values())  # One statement may not change a row twice.
        grouped = len(latest) - len(latest) % _ROWS_AT_ONCE
        groups = [
            tuple(chain(*latest[start : start + _ROWS_AT_ONCE])) for start in range(0, grouped, _ROWS_AT_ONCE)
        ]
        self._database.write(table.upsert_of(_ROWS_AT_ONCE), groups)
        self._database.write(table.upsert, latest[grouped:])

    def _delete(self, table: Table, job: str, items: Iterable[int]) -> None:
        """Deletes each range of consecutive items with one statement."""
        ranges = []
        for _, numbered in groupby(enumerate(sorted(set(items))), key=lambda pair: pair[1] - pair[0]):
            consecutive = [item for _, item in numbered]
            ranges.append((job, consecutive[0], consecutive[-1]))
        self._database.write(f"DELETE FROM {table.name} WHERE job = ? AND item BETWEEN ? AND ?", ranges)

    def _of_calls(self, column: str, job: str, items: list[int]) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for start in range(0, len(items), _VALUES_MAX):
            some = items[start : start + _VALUES_MAX]
            query = (
                f"SELECT item, {column} FROM calls WHERE job = ? AND item IN ({', '.join('?' * len(some))})"
            )
            found |= {row[0]: row[1] for row in self._database.read(query, job, *some)}
        return found


class ItemTableReader:
    """Reads the items that have been committed. Any thread may use it."""

    def __init__(self, database: Database) -> None:
        self._read = database.read_committed

    def results_with_files(self, job: str) -> Iterator[ItemResult]:
        query = "SELECT body FROM outcomes INDEXED BY with_files WHERE job = ? AND has_files ORDER BY item"
        return (_read_result(body) for (body,) in self._read(query, job))

    def manifests(self) -> Iterator[tuple[str, Blob]]:
        """Yields every manifest of an item, with its job.

        Calls come first, since one that ends becomes a result.
        """
        for job, body in self._read("SELECT job, body FROM calls WHERE has_files"):
            yield from ((job, blob) for blob in _read_call(body).manifests)
        for job, body in self._read("SELECT job, body FROM outcomes INDEXED BY with_files WHERE has_files"):
            yield from ((job, blob) for blob in [_read_result(body).files] if blob)


def _page(sizes: Iterable[Values]) -> Iterator[int]:
    """Takes items with their sizes, and yields the first of them, as many as fit in a message."""
    total = 0
    for item, size in sizes:
        yield item
        if (total := total + size) >= _PAGE_BYTES:
            return
