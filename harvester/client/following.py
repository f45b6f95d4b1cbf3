"""Watches a job until it ends, and tells the user what happens to it."""

from collections.abc import Callable, Iterator

from harvester.channel import Channel
from harvester.messages import Progress, Watch
from harvester.model import State
from harvester.terminal import notice


def current(channel: Channel, job: str) -> Progress:
    return channel.call(Watch(job), Progress)


def of_other_ranks(channel: Channel, first: Progress) -> Iterator[tuple[int, Progress]]:
    for rank in range(1, sum(first.job.tasks.values())):
        yield rank, channel.call(Watch(first.job.id, task=rank), Progress)


def follow(channel: Channel, job: str, task: int = 0) -> Iterator[Progress]:
    """At every change, and at least every few seconds. The last is final."""
    yield (progress := channel.call(Watch(job, task=task), Progress))
    while not progress.job.state.is_final:
        yield (progress := channel.call(Watch(progress.job.id, progress.revision, task), Progress))


class Narrator:
    def __init__(self, *, from_start: bool) -> None:
        self._told: int | None = 0 if from_start else None
        self._waiting_because = ""

    def tell(self, progress: Progress, in_between: Callable[[], None] = lambda: None) -> None:
        """`in_between` prints what belongs after the news and before the verdict."""
        job = progress.job
        for number, line in progress.history:
            if self._told is not None and number > self._told:
                notice(f"job {job.id}: {line}")
        self._told = progress.history[-1][0] if progress.history else 0
        in_between()
        waiting_because = job.reason if progress.awaits_machine else ""
        if waiting_because not in ("", self._waiting_because):
            notice(f"job {job.id} is {job.state}: {waiting_because}")
        self._waiting_because = waiting_because
        if job.state is State.CANCELLED:
            notice(f"job {job.id} was cancelled")
        elif job.state.is_final and job.reason:
            notice(f"job {job.id} {'failed' if job.state is State.FAILED else 'is done'}: {job.reason}")
