"""Finds and counts jobs by their user and state, so that a listing need not look at every record."""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from harvester.model import State
from harvester.protocol.messages import ListJobs
from harvester_coordinator.core.actions import Action, Erase, Store
from harvester_coordinator.core.kinds import rules_of
from harvester_coordinator.core.state.item_ledger import ItemLedger
from harvester_coordinator.core.state.records import Job, Task
from harvester_coordinator.core.state.site_state import SiteState

_SEARCHED_MAX = 500
"""A search looks at this many characters of a job's name, and as many of its command."""
_WORDS_MAX = 8
"""Each word may take a pass over all jobs, so a search uses only this many."""


class _Group(NamedTuple):
    user: str
    user_name: str
    state: State


class _Entry(NamedTuple):
    number: int
    id: str
    submitted_at: float
    latest_at: float
    """No job up to this one was submitted later. It never falls, even if the wall clock is set back."""
    text: str


class Matches(NamedTuple):
    newest: list[str]
    """These are the ids of the page, and of one more job if there is one."""
    counts: dict[State, int]


class JobIndex:
    """Keeps the jobs in groups, each in the order of submission.

    An event only marks the jobs that it has changed. They are sorted in again when the index is next read.
    Wherever a method takes a `viewer`, that is a user's key, or None for the admin, who sees every job.
    """

    def __init__(self, state: SiteState) -> None:
        self._state = state
        self._groups: dict[_Group, list[_Entry]] = {}
        self._places: dict[str, tuple[_Group, _Entry]] = {}
        self._changed = dict.fromkeys(state.jobs)
        self._latest_at = 0.0
        self._revisions = Counter[str | None]()

    def note_changes(self, actions: Iterable[Action]) -> None:
        for action in actions:
            if not isinstance(action, Store | Erase):
                continue
            match action.record:
                case Job(id=job, user=user):
                    self._note_change(job, user)
                case Task(job=job) | ItemLedger(id=job) if job in self._state.jobs:
                    self._note_change(job, self._state.jobs[job].user)

    def revision(self, viewer: str | None) -> int:
        return self._revisions[viewer]

    def counts(self, viewer: str | None) -> dict[State, int]:
        return _count(self._groups_of(viewer))

    def oldest(self, viewer: str | None, states: Iterable[State]) -> Iterator[str]:
        """Yields the jobs that are in the first of these states, then those in the second, and so on."""
        groups = self._groups_of(viewer)
        for state in states:
            alike = (entries for group, entries in groups.items() if group.state is state)
            yield from (entry.id for entry in heapq.merge(*alike))

    def find(self, viewer: str | None, request: ListJobs) -> Matches:
        groups = {
            group: self._filter(entries, request)
            for group, entries in self._groups_of(viewer).items()
            if request.user in (None, group.user_name) and group.state in (request.states or State)
        }
        backwards = (_backwards(entries, request.before) for entries in groups.values())
        newest = islice(heapq.merge(*backwards, reverse=True), request.limit + 1)
        return Matches([entry.id for entry in newest], _count(groups))

    def _filter(self, entries: list[_Entry], request: ListJobs) -> list[_Entry]:
        if request.within_s is not None:
            earliest = self._state.wall_time - request.within_s
            first = bisect_left(entries, earliest, key=lambda entry: entry.latest_at)
            entries = [entry for entry in entries[first:] if entry.submitted_at >= earliest]
        # The longest word is likely to leave the fewest jobs for the others.
        words = sorted(dict.fromkeys(request.search.casefold().split()), key=len, reverse=True)
        for word in words[:_WORDS_MAX]:
            entries = [entry for entry in entries if word in entry.text]
        return entries

    def _note_change(self, job: str, user: str) -> None:
        self._changed[job] = None
        self._revisions[user] += 1
        self._revisions[None] += 1

    def _groups_of(self, viewer: str | None) -> dict[_Group, list[_Entry]]:
        for job in self._changed:
            self._sort_in(job)
        self._changed = {}
        return {group: entries for group, entries in self._groups.items() if viewer in (None, group.user)}

    def _sort_in(self, job_id: str) -> None:
        entry = None
        if place := self._places.pop(job_id, None):
            group, entry = place
            entries = self._groups[group]
            del entries[bisect_left(entries, entry)]
            if not entries:
                del self._groups[group]
        if job := self._state.jobs.get(job_id):
            if entry is None or entry.number != job.number:  # A deleted job's id may be given out again.
                self._latest_at = max(self._latest_at, job.submitted_at)
                entry = _Entry(job.number, job.id, job.submitted_at, self._latest_at, _text_of(job))
            group = _Group(job.user, job.user_name, rules_of(self._state, job_id).leading_task().state)
            insort(self._groups.setdefault(group, []), entry)
            self._places[job_id] = group, entry


def _text_of(job: Job) -> str:
    name = job.spec.name[:_SEARCHED_MAX]
    command = " ".join(job.spec.command[:_SEARCHED_MAX])[:_SEARCHED_MAX]
    text = f"{job.id} {command}" if name in command else f"{job.id} {name} {command}"
    return text.casefold()


def _backwards(entries: list[_Entry], before: int | None) -> Iterator[_Entry]:
    stop = len(entries) if before is None else bisect_left(entries, before, key=lambda entry: entry.number)
    return (entries[index] for index in reversed(range(stop)))


def _count(groups: dict[_Group, list[_Entry]]) -> dict[State, int]:
    counts = Counter[State]()
    for group, entries in groups.items():
        counts[group.state] += len(entries)
    return dict(+counts)
