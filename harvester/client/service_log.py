"""Prints a service's output, which is all that the latest runs of its copies have printed."""

from harvester.errors import ErrorCode, RequestError
from harvester.formatting.units import format_size
from harvester.host import terminal
from harvester.model import OutputSegment, Stream
from harvester.protocol.messages import Output, Progress, ReadOutput
from harvester.protocol.rpc import RpcClient
from harvester_checkpoint.store.blobs import CHUNK_BYTES

_DESCRIPTORS: dict[Stream, int] = {"stdout": terminal.STDOUT, "stderr": terminal.STDERR}


class ServiceLog:
    """Prints each byte once. With several copies, it prints whole lines, each after its copy's number."""

    def __init__(self, channel: RpcClient, *, only_one: bool) -> None:
        self._channel = channel
        self._only_one = only_one
        self._printed: dict[tuple[int, int, Stream], int] = {}
        """This gives the bytes that have been printed, for each copy, attempt and stream."""

    def catch_up(self, progress: Progress, *, is_last: bool) -> None:
        printed = {}
        for copy, segments in enumerate(progress.output_of_copies):
            for segment in segments if copy == progress.task or not self._only_one else ():
                is_complete = is_last or segment is not segments[-1]
                for stream in _DESCRIPTORS:
                    printed[copy, segment.attempt, stream] = self._print(
                        progress, copy, segment, stream, is_complete=is_complete
                    )
        self._printed = printed

    def _print(
        self, progress: Progress, copy: int, segment: OutputSegment, stream: Stream, *, is_complete: bool
    ) -> int:
        """Prints what is new in one attempt's stream, and returns how far that has come."""
        offset = self._printed.get((copy, segment.attempt, stream), 0)
        end = segment.output_bytes.get(stream, 0)
        is_labelled = not self._only_one and len(progress.output_of_copies) > 1
        while offset < end:
            length = min(CHUNK_BYTES, end - offset)
            request = ReadOutput(progress.job.id, copy, segment.attempt, stream, offset, length)
            try:
                output = self._channel.call(request, Output)
            except RequestError as refusal:
                if refusal.cause is not ErrorCode.DAMAGED:
                    raise
                return end  # The attempt has meanwhile become too old to be kept.
            if output.kept_from > offset:
                dropped = format_size(output.kept_from - offset)
                terminal.notice(
                    f"{dropped} of copy {copy}'s {stream} is left out here, as too old to be kept"
                )
                offset = output.kept_from
                continue
            data = output.data
            if is_labelled:
                whole_lines = data[: data.rfind(b"\n") + 1]
                if not (whole_lines or is_complete or length == CHUNK_BYTES):
                    break
                data = whole_lines or data
            offset += len(data)
            terminal.write(_DESCRIPTORS[stream], _labelled(data, copy) if is_labelled else data)
        return offset


def _labelled(data: bytes, copy: int) -> bytes:
    return b"".join(b"[copy %d] %s\n" % (copy, line) for line in data.removesuffix(b"\n").split(b"\n"))
