"""The forms that a handler's answer can take, and the long polls that wait for news of a job."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from harvester.protocol.messages import Reply
from harvester.protocol.transport import Peer
from harvester_coordinator.api.changed_jobs import ChangedJobs

ANY_CHANGE = "*"
"""A long poll that names this in place of a job is looked at after every event."""


class Caller(NamedTuple):
    """Identifies the connection and the request to which an answer goes."""

    peer: Peer
    number: int


class Deferred(NamedTuple):
    """An answer that needs the disk.

    `work` runs on another thread, and `then` gets its result on the main one.
    """

    work: Callable[[], Any]
    then: Callable[[Any], "Answer"]


class LongPoll(NamedTuple):
    """An answer that waits. `look` is called whenever the job changes, and must answer once time is up."""

    job: str
    look: Callable[[bool], Reply | None]
    timeout_s: float


Answer = Reply | Deferred | LongPoll | None


class LongPolls:
    def __init__(self) -> None:
        self._by_job: dict[str, dict[Peer, tuple[Caller, LongPoll, float]]] = {}
        self._changed: dict[str, None] = {}
        self._new: list[tuple[str, Peer]] = []
        self.changed_jobs = ChangedJobs()

    def add(self, caller: Caller, poll: LongPoll, now: float) -> None:
        self._by_job.setdefault(poll.job, {})[caller.peer] = caller, poll, now + poll.timeout_s
        self._new.append((poll.job, caller.peer))

    def notice(self, job: str) -> None:
        if job != ANY_CHANGE:
            self.changed_jobs.add(job)
        for name in (job, ANY_CHANGE):
            if name in self._by_job:
                self._changed[name] = None

    def note_time(self, now: float) -> None:
        for job, poll in self._by_job.items():
            self._new += [(job, peer) for peer, (_, _, until) in poll.items() if now >= until]

    def to_look(self, now: float) -> Iterator[tuple[Caller, LongPoll, bool]]:
        """Yields the polls to look at.

        One look may bring news for another, so it goes on until there is none.
        """
        while self._new or self._changed:
            if self._new:
                due = [self._new.pop()]
            else:
                job = self._changed.popitem()[0]
                due = [(job, peer) for peer in self._by_job.get(job, ())]
            for job, peer in due:
                if entry := self._by_job.get(job, {}).get(peer):
                    yield entry[0], entry[1], now >= entry[2]

    def remove(self, caller: Caller, job: str) -> None:
        del self._by_job[job][caller.peer]
        if not self._by_job[job]:
            del self._by_job[job]
