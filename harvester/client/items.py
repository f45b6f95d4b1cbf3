"""Shows an array's tasks: their output in order, how far they have got, and which have failed."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester.formatting.units import format_duration
from harvester.host import terminal
from harvester.host.terminal import notice
from harvester.jobs.item_command import Rows
from harvester.model import ItemResult, ResultStream, State
from harvester.model.views import JobView
from harvester.protocol.messages import ItemResults, ListItemResults, Output, Progress, ReadOutput
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store.blobs import CHUNK_BYTES

_FAILURES_EXPLAINED = 5
_SPANS_LISTED = 20
_BAR_WIDTH = 20
_LINE_EVERY_S = 30.0
"""Without a terminal for a bar, a line of progress is printed this often."""


def read(channel: RpcClient, job: str, outcome: ItemResult, name: ResultStream) -> Iterator[bytes]:
    if name in outcome.inline:
        yield outcome.inline[name]
    elif name in outcome.enclosed and outcome.files:
        transfer = Transfer(channel, job=job)
        if blob := transfer.read_manifest(outcome.files).attachments.get(name):
            yield from transfer.read(blob)
    elif name != "value":
        for segment in outcome.segments:
            for offset in range(0, length := segment.output_bytes.get(name, 0), CHUNK_BYTES):
                size = min(CHUNK_BYTES, length - offset)
                yield channel.call(
                    ReadOutput(job, outcome.task, segment.attempt, name, offset, size), Output
                ).data


def print_outcome(channel: RpcClient, job: str, outcome: ItemResult) -> None:
    for data in read(channel, job, outcome, "stdout"):
        terminal.write(terminal.STDOUT, data)
    for data in read(channel, job, outcome, "stderr"):
        terminal.write(terminal.STDERR, data)


class ItemPrinter:
    """Prints each task's output whole, once all before it have ended, so that every run prints the same."""

    def __init__(self, channel: RpcClient) -> None:
        self._channel = channel
        self._next = 0

    def catch_up(self, job: JobView, *, with_gaps: bool) -> None:
        while with_gaps or self._next < _ended(job):
            asked = ListItemResults(job.id, self._next, "all" if with_gaps else "unbroken")
            if not (results := self._channel.call(asked, ItemResults).results):
                return
            for outcome in results:
                print_outcome(self._channel, job.id, outcome)
            self._next = results[-1].item + 1


class Meter:
    """Shows how many of an array's tasks have ended, and estimates the time that is left."""

    def __init__(self) -> None:
        self._start: tuple[float, int] | None = None
        self._told_at = time.monotonic()

    def show(self, job: JobView) -> None:
        now = time.monotonic()
        ended = _ended(job)
        total = sum(job.tasks.values())
        if job.state is State.RUNNING:
            self._start = self._start or (now, ended)
        words = [f"{ended:,} of {total:,} tasks"]
        words += (
            f"{job.tasks[state]:,} {state}" for state in (State.FAILED, State.RUNNING) if state in job.tasks
        )
        if self._start and ended > self._start[1]:
            left_s = (total - ended) * (now - self._start[0]) / (ended - self._start[1])
            words.append(f"about {format_duration(_rounded(left_s))} left")
        filled = _BAR_WIDTH * ended // total
        line = ", ".join(words)
        is_drawn = terminal.show_status(f"[{'#' * filled:-<{_BAR_WIDTH}}] {100 * ended // total:3}% {line}")
        if not is_drawn and now > self._told_at + _LINE_EVERY_S:
            self._told_at = now
            notice(f"job {job.id}: {line}")


def sum_up(channel: RpcClient, progress: Progress, *, is_kept: bool) -> None:
    """Reports how an array has ended.

    `is_kept` is false in a private pool, which cannot be asked afterwards.
    """
    job = progress.job
    total = sum(progress.job.tasks.values())
    counts = ", ".join(f"{job.tasks[state]:,} {state}" for state in State if state in job.tasks)
    notice(f"job {job.id}: of {total:,} {'task' if total == 1 else 'tasks'}, {counts}")
    page = (
        channel.call(ListItemResults(job.id, only="failed"), ItemResults)
        if State.FAILED in job.tasks
        else None
    )
    pairs = zip(page.labels, page.results, strict=True) if page else ()
    if failures := [(label, outcome) for label, outcome in pairs if outcome.state is State.FAILED]:
        with suppress(HarvesterError):
            _explain(channel, progress, failures[:_FAILURES_EXPLAINED])
        if len(failures) > _FAILURES_EXPLAINED:
            is_all = len(failures) == job.tasks[State.FAILED]
            notice(f"the failed tasks are {_as_ranges([label for label, _ in failures], is_all)}")
    if is_kept and job.state is not State.DONE:
        if failures:
            notice(f"`harvester logs {job.id} --task {failures[0][0]}` shows that task's output")
        notice(f"`harvester retry {job.id}` reruns the tasks that have not succeeded")


def _explain(channel: RpcClient, progress: Progress, failures: list[tuple[int, ItemResult]]) -> None:
    transfer = Transfer(channel, job=progress.job.id)
    rows = Rows(transfer.read_manifest(progress.inputs))
    for label, outcome in failures:
        row = rows.of(outcome.item, transfer)
        tail = b""
        for data in read(channel, progress.job.id, outcome, "stderr"):
            tail = (tail + data)[-CHUNK_BYTES:]
        last_words = "".join(tail.decode(errors="replace").strip().splitlines()[-1:])
        which = f"task {label}" + (f" ({clip(', '.join(row), 60)})" if row else "")
        how = (
            "failed" if outcome.exit_code is None else f"exited with {outcome.exit_code} on {outcome.machine}"
        )
        notice(": ".join(filter(None, (f"{which} {how}", outcome.detail or clip(last_words, 200)))))


def _as_ranges(labels: list[int], is_all: bool) -> str:
    runs = [
        [label for _, label in run] for _, run in groupby(enumerate(labels), lambda each: each[1] - each[0])
    ]
    listed = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_SPANS_LISTED])
    return listed if is_all and len(runs) <= _SPANS_LISTED else f"{listed} and more"


def _ended(job: JobView) -> int:
    return sum(count for state, count in job.tasks.items() if state.is_final)


def _rounded(seconds: float) -> int:
    unit = 60 if seconds > 120 else 1
    return max(1, round(seconds / unit)) * unit
