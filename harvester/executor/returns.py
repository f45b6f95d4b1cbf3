"""Turns outcomes into results. What a call printed or wrote is here before its future is done."""

import sys
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TextIO

from harvester.channel import Channel
from harvester.client import items
from harvester.client.delivery import Delivery
from harvester.estate import by_path
from harvester.executor import packing
from harvester.executor.venue import Venue
from harvester.model import STREAMS, EndedBy, Outcome
from harvester.terminal import notice
from harvester.transfer import Transfer
from harvester_checkpoint.blobs import Blob
from harvester_checkpoint.manifest import Entry

_ERRORS: dict[EndedBy, type[Exception]] = {EndedBy.TIME: TimeoutError, EndedBy.MEMORY: MemoryError}


class Receiver:
    def __init__(self, channel: Channel, job: str, venue: Venue) -> None:
        self._channel, self._job, self._root = channel, job, venue.survey.root
        self._transfer = Transfer(channel, job=job)
        self._given: dict[bytes, Entry] | None = None
        self._deliveries: dict[int, Delivery] = {}
        """A worker may replace only its own files, since it has never seen another's."""

    def resolve(self, ended: list[tuple[Future[Any], Outcome]], inputs: Blob) -> None:
        for _, outcome in ended:
            if outcome.files and (made := self._transfer.read_manifest(outcome.files).entries):
                self._bring(made, outcome.task, inputs)
        for future, outcome in ended:
            for stream in STREAMS:
                if printed := b"".join(items.read(self._channel, self._job, outcome, stream)):
                    _print(printed.decode(errors="replace"), getattr(sys, stream))
            _set(future, outcome, b"".join(items.read(self._channel, self._job, outcome, "value")))

    def _bring(self, made: tuple[Entry, ...], worker: int, inputs: Blob) -> None:
        if self._given is None:
            self._given = by_path(self._transfer.read_manifest(inputs).entries)
        if not (delivery := self._deliveries.get(worker)):
            delivery = self._deliveries[worker] = Delivery(self._root, self._job, self._given)
        try:
            delivery.put_all(delivery.due(made), self._transfer)
        except OSError as error:
            notice(f"not all that the calls wrote came back: {error}")
        delivery.report_displaced()


def _print(text: str, stream: TextIO | None) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True)


def _set(future: Future[Any], outcome: Outcome, value: bytes) -> None:
    try:
        if not value or outcome.by is not EndedBy.EXIT:
            raise _ERRORS.get(outcome.by, RuntimeError)(
                f"the call failed on {outcome.machine}: {outcome.detail}"
            )
        result = packing.unpack_error(value) if outcome.exit_code else packing.unpack_result(value)
    except Exception as error:
        future.set_exception(error)
        return
    if outcome.exit_code and isinstance(result, BaseException):
        future.set_exception(result)
    else:
        future.set_result(result)
