"""Stores the work that attempts have done, and adds it up for any period."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from harvester_coordinator.core.state.work import Work, WorkAmounts
from harvester_coordinator.storage.database import Database, Values
from harvester_coordinator.storage.tables import WORK

_KEY_LENGTH = 16
"""This much of a key tells users apart. All of it would make the table slower to read."""
_WHO = "user_key, user_name, group_name, machine"
_ROWS = f"SELECT {_WHO}, started_at, ended_at, {', '.join(WorkAmounts._fields)} FROM work_done"
_SUMS = f"SELECT {_WHO}, {', '.join(f'sum({name})' for name in WorkAmounts._fields)} FROM work_done"
_INSIDE = "started_at >= ? AND ended_at < ?"


@dataclass
class WorkSums:
    """Gathers the work of a period that a viewer may see."""

    viewer: str | None
    """This is a user's key, or None for an admin."""
    since: float
    until: float
    last_number: int = 0
    """The stored rows up to this one have been counted."""
    parts: list[tuple[str, str, str, WorkAmounts]] = field(default_factory=list)
    """Each part has its user's name, its group and its machine."""

    def add(self, works: Iterable[Work]) -> None:
        for work in works:
            is_visible = self.viewer is None or work.user[:_KEY_LENGTH] == self.viewer[:_KEY_LENGTH]
            if is_visible and (amounts := work.amounts_within(self.since, self.until)):
                self.parts.append((work.user_name, work.group, work.machine, amounts))


class WorkLog:
    """Rows are numbered in the order of their commits, and are never changed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_number: int = database.read("SELECT max(number) FROM work_done")[0][0] or 0

    def add(self, work: Work) -> None:
        self._last_number += 1
        who = work.user[:_KEY_LENGTH], work.user_name, work.group, work.machine
        row = (self._last_number, *who, work.started_at, work.ended_at, *work.amounts)
        self._database.write(WORK.insert, [row])

    def count_committed(self, sums: WorkSums) -> None:
        """Counts all that has been committed. That may take a second, and any thread may do it."""
        own = (sums.viewer[:_KEY_LENGTH],) if sums.viewer else ()
        where = "WHERE user_key = ? AND" if own else "WHERE"
        period = sums.since, sums.until
        with self._database.snapshot() as read:
            sums.last_number = next(read("SELECT max(number) FROM work_done"))[0] or 0
            for _, user, group, machine, *amounts in read(
                f"{_SUMS} {where} {_INSIDE} GROUP BY {_WHO}", *own, *period
            ):
                sums.parts.append((user, group, machine, WorkAmounts(*amounts)))
            straddling = f"{_ROWS} {where} NOT ({_INSIDE}) AND ended_at >= ? AND started_at < ?"
            sums.add(map(_as_work, read(straddling, *own, *period, *period)))

    def count_the_rest(self, sums: WorkSums) -> None:
        """Counts the few rows that have been added since `count_committed` began."""
        if sums.last_number < self._last_number:
            sums.add(map(_as_work, self._database.read(f"{_ROWS} WHERE number > ?", sums.last_number)))


def _as_work(row: Values) -> Work:
    user, user_name, group, machine, started_at, ended_at, *amounts = row
    return Work(user, user_name, group, machine, started_at, ended_at, WorkAmounts(*amounts))
