"""Chooses records by the ids and the filters of a command line. A record must meet all of them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester.model import Sweep
from harvester.slurm_commands.records import JobState, Record, runs_of

_ID = re.compile(
    r"(?P<number>[0-9]{1,18})"
    r"(?:_(?:(?P<task>[0-9]{1,18})|\[(?P<ranges>[0-9,:-]+)(?:%[0-9]+)?\]|\*))?"
    r"(?:\.(?P<step>batch|extern|[0-9]+))?"
)
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?::([1-9][0-9]{0,17}))?)?")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


@dataclass(frozen=True)
class JobId:
    """An id as it is typed: `12`, `12_3`, `12_[1-4,7]` or `12.batch`."""

    text: str
    number: int
    tasks: tuple[range, ...] = ()
    step: str = ""

    def names(self, record: Record) -> bool:
        if not self.tasks:
            return self.number in (record.number, record.task_number)
        is_among = any(task in span for task in record.tasks for span in self.tasks)
        return self.number == record.number and is_among


def read_ids(words: Iterable[str]) -> tuple[JobId, ...]:
    ids: list[JobId] = []
    for word in words:
        texts = [text for text in _COMMA_OUTSIDE_BRACKETS.split(word.strip()) if text]
        ids += map(_read_id, texts or [word])
    return tuple(ids)


def _read_id(text: str) -> JobId:
    if not (found := _ID.fullmatch(text)):
        raise HarvesterError(f"Invalid job id {text}")
    spans = []
    listed = found["task"] or found["ranges"]
    for part in listed.split(",") if listed else ():
        bounds = _RANGE.fullmatch(part)
        if not bounds or int(bounds[2] or bounds[1]) < int(bounds[1]):
            raise HarvesterError(f"Invalid job id {text}")
        spans.append(range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1, int(bounds[3] or 1)))
    return JobId(text, int(found["number"]), tuple(spans), found["step"] or "")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """An empty field lets every record pass. So does None for the states, where an empty set lets none."""

    ids: tuple[JobId, ...] = ()
    users: Collection[str] = ()
    names: Collection[str] = ()
    partitions: Collection[str] = ()
    accounts: Collection[str] = ()
    machines: Collection[str] = ()
    states: frozenset[JobState] | None = None

    def admits(self, record: Record) -> bool:
        return (
            (not self.ids or any(each.names(record) for each in self.ids))
            and (not self.users or record.user in self.users)
            and (not self.names or record.name in self.names)
            and (not self.partitions or record.partition in self.partitions)
            and (not self.accounts or record.detail("account") in self.accounts)
            and (not self.machines or any(machine in self.machines for machine in record.machines))
            and (self.states is None or record.state in self.states)
        )


class Target(NamedTuple):
    """What one request to the pool is to reach."""

    job: str
    number: int
    tasks: Sweep | None
    """This is None for the whole job."""


def targets_of(chosen: Iterable[Record], records: Iterable[Record]) -> Iterator[Target]:
    """Groups the chosen records by job. `records` has all records of those jobs, chosen or not."""
    unfinished = Counter(record.number for record in records if record.state.is_alive)
    for number, group in groupby(chosen, key=lambda record: record.number):
        rows = list(group)
        tasks = sorted(task for row in rows for task in row.tasks)
        spans = tuple((run[0], len(run), 1) for run in runs_of(tasks))
        is_whole = not tasks or len(rows) == unfinished[number]
        yield Target(rows[0].pool_id, number, None if is_whole else Sweep(spans))
