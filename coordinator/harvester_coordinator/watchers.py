"""Clients that wait for news of a job."""

import zlib
from typing import NamedTuple

import msgspec

from harvester.messages import Progress
from harvester.model import Segment
from harvester.wire import Peer
from harvester_coordinator.core import explain
from harvester_coordinator.core.pool import Pool
from harvester_coordinator.output import OutputFiles

_HOLD_S = 5.0


class Caller(NamedTuple):
    """Where an answer goes."""

    peer: Peer
    number: int


class _Watch(NamedTuple):
    caller: Caller
    job: str
    seen: int | None
    task: int
    until: float


class Watchers:
    def __init__(self, pool: Pool, output: OutputFiles) -> None:
        self._pool = pool
        self._output = output
        self._watches: dict[Peer, _Watch] = {}
        self._changed: set[str] = set()

    def add(self, caller: Caller, job: str, seen: int | None, task: int, now: float) -> None:
        self._watches[caller.peer] = _Watch(caller, job, seen, task, now + _HOLD_S)
        self.notice(job)

    def notice(self, job: str) -> None:
        self._changed.add(job)

    def take_due(self, now: float) -> list[tuple[Caller, Progress]]:
        due = []
        for peer, watch in list(self._watches.items()):
            if watch.job not in self._pool.jobs:
                del self._watches[peer]
            elif watch.job in self._changed or now >= watch.until:
                progress = self._progress(watch.job, watch.task)
                if progress.revision != watch.seen or now >= watch.until:
                    due.append((self._watches.pop(peer).caller, progress))
        self._changed.clear()
        return due

    def _progress(self, job_id: str, index: int) -> Progress:
        pool = self._pool
        job = pool.jobs[job_id]
        task = pool.tasks[job_id][index]
        started = [attempt for attempt in task.attempts if attempt.started]
        # Until another attempt starts, all that the last one printed is worth seeing.
        if task.result or not started:
            output = task.output_up_to(task.result)
        else:
            last = started[-1]
            output = [
                *task.output_up_to(last.base),
                Segment(last.number, self._output.lengths(pool.key_of(task, last))),
            ]
        newest = task.result or task.checkpoint
        files = newest.parcel.manifest if newest else None
        progress = Progress(
            explain.job_view(pool, job),
            output,
            task.history,
            job.spec.inputs,
            files,
            not (task.outcome or any(each.live for each in pool.tasks[job_id])),
            bool(task.held),
        )
        return msgspec.structs.replace(progress, revision=zlib.crc32(msgspec.msgpack.encode(progress)))
