"""Reads the lasting records in pages, each of which fits in a reply."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harvester_coordinator.storage.database import Database, Values

EXPIRED_AT_ONCE_MAX = 20_000
"""Deleting more would make a commit slow enough to delay the placing of jobs."""
_PAGE_CHARACTERS = 1 << 20


class Page(NamedTuple):
    rows: list[Values]
    has_more: bool


def read_page(
    database: Database, select: str, conditions: Mapping[str, Sequence[object]], order: str, limit: int
) -> Page:
    """Reads committed rows, whose last column is the only long one. Any thread may call this.

    Each condition comes with its values, and is left out if one of them is None.
    """
    given = {sql: values for sql, values in conditions.items() if None not in values}
    query = f"{select} WHERE {' AND '.join(given)} ORDER BY {order} LIMIT {limit + 1}"
    rows: list[Values] = []
    characters = 0
    with database.snapshot() as read:
        for row in read(query, *(value for values in given.values() for value in values)):
            if len(rows) == limit or characters >= _PAGE_CHARACTERS:
                return Page(rows, has_more=True)
            rows.append(row)
            characters += len(row[-1])
    return Page(rows, has_more=False)
