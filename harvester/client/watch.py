"""Watches a job until it ends, and tells the user what happens to it."""

import time
from collections.abc import Callable, Iterator

from harvester.client import git_hint, items
from harvester.host.terminal import notice
from harvester.jobs import history_text
from harvester.model import State
from harvester.protocol.messages import Progress, Watch
from harvester.protocol.rpc import RpcClient

_ARRAY_PAUSE_S = 0.1


def current(channel: RpcClient, job: str) -> Progress:
    return channel.call(Watch(job), Progress)


def of_other_ranks(channel: RpcClient, first: Progress) -> Iterator[Progress]:
    for rank in range(1, sum(first.job.tasks.values()) if first.kind == "plain" else 0):
        yield channel.call(Watch(first.job.id, task=rank), Progress)


def follow(channel: RpcClient, job: str, task: int = 0, label: int | None = None) -> Iterator[Progress]:
    """Yields a job's progress at every change, and every few seconds, until it or the chosen item ends."""
    yield (progress := channel.call(Watch(job, task=task, label=label), Progress))
    while not (progress.job.state.is_final or progress.item_result):
        if progress.kind == "array" and State.QUEUED in progress.job.tasks:
            time.sleep(_ARRAY_PAUSE_S)
        yield (progress := channel.call(Watch(progress.job.id, progress.revision, task, label), Progress))


class EventPrinter:
    """Prints what happens to a job as notices: its moves, why it waits, and how it ends."""

    def __init__(self, channel: RpcClient, *, from_start: bool, is_kept: bool = True) -> None:
        self._channel = channel
        self._is_kept = is_kept
        self._told: int | None = 0 if from_start else None
        self._waiting_because = ""
        self._meter = items.Meter()

    def tell(self, progress: Progress, in_between: Callable[[], None] = lambda: None) -> None:
        """Prints what is new. `in_between` prints what belongs after the events and before the verdict."""
        job = progress.job
        for entry in progress.history:
            if entry.number > (self._told or 0) and (self._told is not None or progress.kind != "plain"):
                notice(f"job {job.id}: {history_text.describe(entry.event)}")
        self._told = progress.history[-1].number if progress.history else 0
        in_between()
        waiting_because = job.reason if progress.awaits_machine else ""
        if waiting_because not in ("", self._waiting_because):
            notice(f"job {job.id} is {job.state}: {waiting_because}")
        # An array waits between its tasks, which is too often to tell.
        if waiting_because or progress.kind == "plain":
            self._waiting_because = waiting_because
        if job.state is State.CANCELLED:
            notice(f"job {job.id} was cancelled")
        elif job.state.is_final and job.reason:
            notice(f"job {job.id} {'failed' if job.state is State.FAILED else 'is done'}: {job.reason}")
        if progress.kind == "array" and job.state.is_final:
            items.sum_up(self._channel, progress, is_kept=self._is_kept)
        elif progress.kind == "array":
            self._meter.show(job)
        if job.hint:
            notice(f"job {job.id}: {job.hint}")
        if job.state.is_final:
            git_hint.give(self._channel, progress)
