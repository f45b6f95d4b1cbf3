"""Declares the tables that hold what is too much to keep in memory as records.

To add one, declare it here and list it in `PLAIN_TABLES`. It is then created, backed up and moved with the
rest. Its statements must be SQL that both SQLite and PostgreSQL accept, with `?` for each value:

- Write `Table.upsert` or `INSERT ... ON CONFLICT`, and never `REPLACE`.
- There is no `rowid`, and no column numbers itself.
- Give each column values of its own type. PostgreSQL takes no 1 for `True`.
- Use no name that PostgreSQL reserves, such as `user`, `group` or `end`.
- `INDEXED BY` may be used. It is left out for PostgreSQL.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from harvester_coordinator.core.state.work import WorkAmounts


@dataclass(frozen=True)
class Table:
    """Describes a table without regard to the back end."""

    name: str
    columns: Mapping[str, type]
    """Each column's type is `str`, `int`, `float`, `bool` or `bytes`. Any but the key's may hold `None`."""
    key: tuple[str, ...]
    indexes: Mapping[str, str] = field(default_factory=dict)
    """This maps each index's name to the SQL that follows the table's name in `CREATE INDEX`."""

    @cached_property
    def insert(self) -> str:
        """This statement adds a row, given a value for each column."""
        return f"INSERT INTO {self.name} VALUES ({', '.join('?' for _ in self.columns)})"

    @cached_property
    def upsert(self) -> str:
        """This statement adds a row, or replaces the one that has the same key."""
        changes = ", ".join(f"{name} = excluded.{name}" for name in self.columns if name not in self.key)
        action = f"UPDATE SET {changes}" if changes else "NOTHING"
        return f"{self.insert} ON CONFLICT ({', '.join(self.key)}) DO {action}"

    def upsert_of(self, rows: int) -> str:
        """Returns `upsert` for so many rows at once, whose keys must all differ."""
        values = self.insert.partition(" VALUES ")[2]
        return self.upsert.replace(values, ", ".join([values] * rows))

    def creation(self, types: Mapping[type, str]) -> list[str]:
        """Returns the statements that create the table, given a back end's name for each type."""
        columns = ", ".join(f"{name} {types[kind]}" for name, kind in self.columns.items())
        return [
            f"CREATE TABLE {self.name} ({columns}, PRIMARY KEY ({', '.join(self.key)}))",
            *(f"CREATE INDEX {name} ON {self.name} {what}" for name, what in self.indexes.items()),
        ]


CALLS = Table("calls", {"job": str, "item": int, "has_files": bool, "body": bytes}, key=("job", "item"))

OUTCOMES = Table(
    "outcomes",
    {"job": str, "item": int, "is_done": bool, "has_files": bool, "body": bytes},
    key=("job", "item"),
    indexes={"undone": "(job, item) WHERE NOT is_done", "with_files": "(job, item) WHERE has_files"},
)

AUDIT = Table(
    "audit",
    {
        "number": int,
        "clock": float,
        "at": float,
        **dict.fromkeys(("actor", "action", "subject", "detail"), str),
        **dict.fromkeys(("job", "user_key", "user_name", "machine"), str),
    },
    key=("number",),
    indexes={"audit_by_user": "(user_key, number)"},
)
"""`clock` is the home's own, so that a wrong date makes nothing expire. `at` is by the wall clock."""

PAST_JOBS = Table(
    "past_jobs",
    {
        "submitted_at": float,
        "number": int,
        "clock": float,
        "ended_at": float,
        **dict.fromkeys(("user_key", "user_name", "body"), str),
    },
    key=("submitted_at", "number"),
    indexes={"past_jobs_by_clock": "(clock)"},
)

_WORK_COLUMNS = {
    **dict.fromkeys(("user_key", "user_name", "group_name", "machine"), str),
    **dict.fromkeys(("started_at", "ended_at", *WorkAmounts._fields), float),
}
WORK = Table(
    "work_done",
    {"number": int, **_WORK_COLUMNS},
    key=("number",),
    indexes={"work_by_user": f"({', '.join(_WORK_COLUMNS)})"},
)
"""A report reads only the index, whose order saves SQLite from sorting every row."""

PLAIN_TABLES = [
    AUDIT,
    CALLS,
    OUTCOMES,
    PAST_JOBS,
    WORK,
]
