"""Prints a job's output once, however often the job moves or goes back.

A job that goes back to a checkpoint prints some lines again. Those that match what is already on the screen
are passed over. At the first that does not, the user is told, and printing goes on from there.
"""

from collections.abc import Iterator

from harvester import terminal
from harvester.channel import Channel
from harvester.client.following import of_other_ranks
from harvester.client.items import ItemPrinter, print_outcome
from harvester.messages import Output, Progress, ReadOutput
from harvester.model import Stream
from harvester_checkpoint.blobs import CHUNK_BYTES

Pieces = list[tuple[int, int]]
"""A stream as the attempts that wrote it, each with its length."""


class Transcript:
    """All of a job's output: that of its one task, of its ranks one after another, or of its items."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._is_muted = channel, False
        self._first, self._items = OutputPrinter(channel), ItemPrinter(channel)

    def mute(self) -> None:
        self._is_muted = True

    def catch_up(self, progress: Progress, *, is_last: bool = False) -> None:
        is_last |= progress.job.state.is_final
        if self._is_muted:
            return
        if progress.kind != "plain":
            self._items.catch_up(progress.job, with_gaps=is_last)
            return
        self._first.catch_up(progress)
        for theirs in of_other_ranks(self._channel, progress) if is_last else ():
            OutputPrinter(self._channel).catch_up(theirs)


class OutputPrinter:
    """One task's."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._screens = {
            Screen("stdout", terminal.STDOUT): Pieces(),
            Screen("stderr", terminal.STDERR): Pieces(),
        }

    def catch_up(self, progress: Progress) -> None:
        if progress.outcome and not progress.output:
            print_outcome(self._channel, progress.job.id, progress.outcome)
            return
        for screen, before in self._screens.items():
            pieces = [(part.attempt, part.output_bytes.get(screen.stream, 0)) for part in progress.output]
            self._screens[screen] = pieces
            screen.position = min(screen.position, _common_length(before, pieces))
            for attempt, offset, length in _spans(pieces, screen.position):
                request = ReadOutput(progress.job.id, progress.task, attempt, screen.stream, offset, length)
                screen.show(self._channel.call(request, Output).data)
            if progress.job.state.is_final or progress.outcome:
                screen.finish()


class Screen:
    """One stream, and all of it that has been shown. The limit on a job's output bounds that."""

    def __init__(self, stream: Stream, descriptor: int) -> None:
        self.stream = stream
        self.position = 0
        self._descriptor = descriptor
        self._shown = bytearray()

    def show(self, data: bytes) -> None:
        """Takes what the stream holds at `position`."""
        old = bytes(self._shown[self.position : self.position + len(data)])
        same = (
            len(old) if data.startswith(old) else next(at for at, byte in enumerate(old) if byte != data[at])
        )
        if same < len(old):
            self._go_back(self.position + same)
        terminal.write(self._descriptor, data[same:])
        self._shown += data[same:]
        self.position += len(data)

    def finish(self) -> None:
        if self.position < len(self._shown):
            self._disown(self.position)

    def _go_back(self, position: int) -> None:
        line_start = self._shown.rfind(b"\n", 0, position) + 1
        self._disown(line_start)
        del self._shown[position:]
        terminal.write(self._descriptor, bytes(self._shown[line_start:]))

    def _disown(self, position: int) -> None:
        unfinished = not self._shown.endswith(b"\n")
        terminal.write(self._descriptor, b"\n" * unfinished)
        lines = self._shown.count(b"\n", position) + unfinished
        terminal.notice(
            f"the last {lines} line(s) of {self.stream} came from work that was done again; "
            "`harvester logs` leaves them out"
        )


def _common_length(before: Pieces, after: Pieces) -> int:
    common = 0
    for old, new in zip(before, after, strict=False):
        if old[0] == new[0]:
            common += min(old[1], new[1])
        if old != new:
            break
    return common


def _spans(pieces: Pieces, start: int) -> Iterator[tuple[int, int, int]]:
    """The attempt, offset and length of each read that it takes to get from `start` to the end."""
    for attempt, length in pieces:
        for offset in range(start, length, CHUNK_BYTES):
            yield attempt, offset, min(CHUNK_BYTES, length - offset)
        start = max(0, start - length)
