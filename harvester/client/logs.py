"""Prints a job's output once, however often the job moves or goes back.

A job that goes back to a checkpoint prints some lines again. Those that match what is already on the screen
are passed over. At the first that does not, a file is cut back to that place. A terminal or a pipe cannot be,
so there the user is told and printing goes on, and after a pipe the command fails.
"""

import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING

from harvester.client.items import ItemPrinter, print_outcome
from harvester.client.output_file import Pieces, Place, Stdout
from harvester.client.watch import of_other_ranks
from harvester.errors import ErrorCode, RequestError
from harvester.host import terminal
from harvester.model import Stream
from harvester.protocol.messages import Output, Progress, ReadOutput
from harvester.protocol.rpc import RpcClient
from harvester_checkpoint.store.blobs import CHUNK_BYTES

if TYPE_CHECKING:
    from harvester.client.service_log import ServiceLog

Read = Callable[[int, int, int], bytes]
"""It takes an attempt, an offset and a length, and returns that part of the attempt's output."""
_LINE_BYTES_MAX = 64 << 10


class JobLog:
    """Prints all of a job's output: that of its one task, of its ranks one after another, or of its items."""

    def __init__(self, channel: RpcClient, *, only_one: bool = False) -> None:
        """With `only_one`, it prints only the rank, copy or item whose progress it is given."""
        self._channel = channel
        self._only_one = only_one
        self._is_muted = False
        self._first = OutputPrinter(channel)
        self._items = ItemPrinter(channel)

    @property
    def is_wrong(self) -> bool:
        return self._first.is_wrong

    def mute(self) -> None:
        self._is_muted = True

    def catch_up(self, progress: Progress, *, is_last: bool = False) -> None:
        is_last |= progress.job.state.is_final
        if self._is_muted:
            return
        if progress.job.copies:
            self._copies.catch_up(progress, is_last=is_last)
            return
        if self._only_one:
            self._first.catch_up(progress)
            return
        if progress.kind != "plain":
            self._items.catch_up(progress.job, with_gaps=is_last)
            return
        self._first.catch_up(progress)
        for theirs in of_other_ranks(self._channel, progress) if is_last else ():
            OutputPrinter(self._channel).catch_up(theirs)

    @cached_property
    def _copies(self) -> "ServiceLog":
        from harvester.client.service_log import ServiceLog  # `remote-run` must start quickly.

        return ServiceLog(self._channel, only_one=self._only_one)


class OutputPrinter:
    """Prints both streams of one task."""

    def __init__(self, channel: RpcClient) -> None:
        self._channel = channel
        stdout = Stdout()
        self._stdout = Screen("stdout", stdout.write, stdout.take_back)
        self._stderr = Screen("stderr", partial(terminal.write, terminal.STDERR), lambda _: False)

    @property
    def is_wrong(self) -> bool:
        """Tells whether a program has read lines from our stdout that are no part of the job's result."""
        return self._stdout.has_stale_lines and not os.isatty(terminal.STDOUT)

    def catch_up(self, progress: Progress) -> None:
        if progress.item_result and not progress.output:
            print_outcome(self._channel, progress.job.id, progress.item_result)
            return
        for screen in (self._stdout, self._stderr):
            pieces = [(part.attempt, part.output_bytes.get(screen.stream, 0)) for part in progress.output]
            is_final = progress.job.state.is_final or progress.item_result is not None
            screen.show(pieces, partial(self._read, progress, screen.stream), is_final=is_final)

    def _read(self, progress: Progress, stream: Stream, attempt: int, offset: int, length: int) -> bytes:
        request = ReadOutput(progress.job.id, progress.task, attempt, stream, offset, length)
        return self._channel.call(request, Output).data


class Screen:
    """Shows one stream. What it has shown is not kept here: the coordinator has every attempt's output."""

    def __init__(
        self,
        stream: Stream,
        write: Callable[[bytes], None],
        take_back: Callable[[int], bool],
        tell: Callable[[str], None] = terminal.notice,
        place: Place | None = None,
    ) -> None:
        self.stream = stream
        self.has_stale_lines = False
        self._write = write
        self._take_back = take_back
        self._tell = tell
        self._place = place or Place()

    def show(self, pieces: Pieces, read: Read, *, is_final: bool) -> None:
        for _ in self.show_in_steps(pieces, read, is_final=is_final):
            pass

    def show_in_steps(self, pieces: Pieces, read: Read, *, is_final: bool) -> Iterator[None]:
        """Yields after each chunk. At those moments the screen's `Place` agrees with what was written."""
        place = self._place
        place.position = min(place.position, _common_length(place.pieces, pieces))
        place.pieces = pieces
        for span in _spans_from(pieces, place.position):
            data = read(*span)
            old = self._read_shown(read, place.position, len(data))
            same = (
                len(old)
                if data.startswith(old)
                else next(at for at, byte in enumerate(old) if byte != data[at])
            )
            if same < len(data) and place.position + same < place.shown_bytes:
                self._go_back(read, place.position + same, goes_on=True)
            self._write(data[same:])
            place.position += len(data)
            if place.position >= place.shown_bytes:
                place.shown = pieces
                place.shown_bytes = place.position
            yield
        if is_final and place.position < place.shown_bytes:
            self._go_back(read, place.position, goes_on=False)

    def _read_shown(self, read: Read, start: int, length: int) -> bytes:
        data = b""
        length = min(length, self._place.shown_bytes - start)
        try:
            for attempt, offset, size in _spans_from(self._place.shown, start) if length > 0 else ():
                data += read(attempt, offset, min(size, length - len(data)))
                if len(data) == length:
                    break
        except RequestError as refusal:
            # After a power cut, the coordinator may lack output that no checkpoint had made durable.
            if refusal.cause is not ErrorCode.DAMAGED:
                raise
        return data

    def _go_back(self, read: Read, position: int, *, goes_on: bool) -> None:
        """Takes back all that was shown past a position or, where that is impossible, tells the user."""
        if not self._take_back(self._place.shown_bytes - position):
            self.has_stale_lines = True
            lines = 0
            last = b""
            for start in range(position, self._place.shown_bytes, CHUNK_BYTES):
                last = self._read_shown(read, start, CHUNK_BYTES)
                lines += last.count(b"\n")
            if not last.endswith(b"\n"):
                self._write(b"\n")
                lines += 1
            self._tell(
                f"the last {lines} line(s) of {self.stream} came from work that was done again; "
                "`harvester logs` leaves them out"
            )
            if goes_on:  # The line that differs is shown whole.
                start = max(0, position - _LINE_BYTES_MAX)
                self._write(self._read_shown(read, start, position - start).rpartition(b"\n")[2])
        self._place.shown_bytes = position


def _common_length(before: Pieces, after: Pieces) -> int:
    common = 0
    for old, new in zip(before, after, strict=False):
        if old[0] == new[0]:
            common += min(old[1], new[1])
        if old != new:
            break
    return common


def _spans_from(pieces: Pieces, start: int) -> Iterator[tuple[int, int, int]]:
    """Yields the attempt, offset and length of each read that it takes to get from `start` to the end."""
    for attempt, length in pieces:
        for offset in range(start, length, CHUNK_BYTES):
            yield attempt, offset, min(CHUNK_BYTES, length - offset)
        start = max(0, start - length)
