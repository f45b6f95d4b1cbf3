"""Copies the streams of a job's tasks into their log files, as they grow."""

from collections.abc import Callable, Iterator
from functools import partial

from harvester.client.batch_jobs.records import Delivery, FollowedJob, LogPlace
from harvester.client.batch_jobs.writes import Writes, stamp_of
from harvester.client.logs import Screen
from harvester.client.output_file import Pieces
from harvester.formatting.text import printable
from harvester.model import STREAMS, Stream
from harvester.protocol.messages import Output, ReadOutput, TaskNews
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store.blobs import Blob
from harvester_checkpoint.store.manifest import Manifest

_IN_THE_RESULT = -1
"""This stands in place of an attempt, for output that a batch worker has handed in with the result."""
_ATTEMPTS_PER_TASK = 1 << 32
"""An item may run as one task and later as another, so a piece's source is a number that holds both."""


class TaskOutput:
    """Reads one task's streams, wherever they are kept."""

    def __init__(self, channel: RpcClient, job: str, news: TaskNews, result: Manifest | None) -> None:
        self.news = news
        self._channel = channel
        self._job = job
        self._inline = news.result.inline if news.result else {}
        enclosed = news.result.enclosed if news.result else ()
        attachments = result.attachments if result else {}
        self._enclosed: dict[str, Blob] = {
            name: attachments[name] for name in enclosed if name in attachments
        }

    def pieces(self, stream: Stream) -> Pieces:
        if stream in self._inline:
            return [(_IN_THE_RESULT, len(self._inline[stream]))]
        if stream in self._enclosed:
            return [(_IN_THE_RESULT, self._enclosed[stream].size)]
        first = self.news.task * _ATTEMPTS_PER_TASK
        return [(first + part.attempt, part.output_bytes.get(stream, 0)) for part in self.news.output]

    def length(self, stream: Stream) -> int:
        return sum(length for _, length in self.pieces(stream))

    def read(self, stream: Stream, source: int, offset: int, length: int) -> bytes:
        if source != _IN_THE_RESULT:
            task, attempt = divmod(source, _ATTEMPTS_PER_TASK)
            return self._channel.call(
                ReadOutput(self._job, task, attempt, stream, offset, length), Output
            ).data
        if stream in self._inline:
            return self._inline[stream][offset : offset + length]
        transfer = Transfer(self._channel, job=self._job)
        return b"".join(transfer.read_part(self._enclosed[stream], offset, length))


class LogWriter:
    """Gathers the writes to one job's logs, and notes in its `Delivery` how far each has got."""

    def __init__(
        self, job: FollowedJob, delivery: Delivery, writes: Writes, is_in_use: Callable[[str], bool]
    ) -> None:
        """`is_in_use` says whether a running task of another job has this log."""
        self._job = job
        self._delivery = delivery
        self._writes = writes
        self._is_in_use = is_in_use

    def catch_up(self, output: TaskOutput) -> Iterator[None]:
        """Yields after each chunk, so that the caller can store what has been gathered."""
        news = output.news
        for stream in STREAMS:
            if path := getattr(self._job.tasks[news.item], stream):
                place = self._open(self._name_of(news, stream), path)
                screen = Screen(
                    stream,
                    partial(self._write, place),
                    partial(self._take_back, place),
                    partial(self._tell_of_stale_lines, news.item, place),
                    place.stream,
                )
                read = partial(output.read, stream)
                yield from screen.show_in_steps(output.pieces(stream), read, is_final=bool(news.result))

    def holds_only(self, news: TaskNews, stream: Stream) -> bool:
        """Says whether a stream's file holds nothing but what this task has printed to it."""
        place = self._delivery.logs.get(self._name_of(news, stream))
        if place is None:
            return False
        size, _ = stamp_of(place.path) or (0, 0)
        return place.run_start == 0 and place.run_stop == size

    def close(self, news: TaskNews) -> None:
        """The logs get today's date, so that no job that was submitted meanwhile takes them for stale."""
        for stream in STREAMS:
            place = self._delivery.logs.pop(self._name_of(news, stream), None)
            if place and place.run_stop:
                self._writes.append(place.path, b"")

    def tell(self, position: int, line: str) -> None:
        """Adds a notice to a task's stderr file, or else to its stdout file."""
        logs = self._job.tasks[position]
        if path := logs.stderr or logs.stdout:
            self._empty_if_stale(path)
            self._writes.append(path, f"harvester: {printable(line)}\n".encode(errors="backslashreplace"))

    def _name_of(self, news: TaskNews, stream: Stream) -> str:
        return f"{news.item}.{stream}" if self._job.sweep else f"rank-{news.task}.{stream}"

    def _open(self, name: str, path: str) -> LogPlace:
        if name not in self._delivery.logs:
            self._empty_if_stale(path)
            self._writes.append(path, b"")
            self._delivery.logs[name] = LogPlace(path)
        return self._delivery.logs[name]

    def _empty_if_stale(self, path: str) -> None:
        stale = self._job.stale_logs.get(path)
        if stale and path not in self._writes and stamp_of(path) == stale and not self._is_in_use(path):
            self._writes.cut(path, 0)

    def _write(self, place: LogPlace, data: bytes) -> None:
        if data:
            length = self._writes.length_of(place.path)
            if length != place.run_stop:
                place.run_start = length
            self._writes.append(place.path, data)
            place.run_stop = length + len(data)

    def _take_back(self, place: LogPlace, count: int) -> bool:
        if count > place.run_stop - place.run_start or self._writes.length_of(place.path) != place.run_stop:
            return False
        place.run_stop -= count
        self._writes.cut(place.path, place.run_stop)
        return True

    def _tell_of_stale_lines(self, position: int, place: LogPlace, line: str) -> None:
        place.run_start = place.run_stop
        self.tell(position, line)


def rewind_to_disk(delivery: Delivery) -> None:
    """After a power cut, a file may lack the last bytes that were written to it. They are fetched again."""
    for place in delivery.logs.values():
        size, _ = stamp_of(place.path) or (0, 0)
        if place.run_start <= size < place.run_stop:
            place.stream.shown_bytes -= place.run_stop - size
            place.stream.position = min(place.stream.position, place.stream.shown_bytes)
            place.run_stop = size
