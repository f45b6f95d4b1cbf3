"""Turns outcomes into results. What a call printed or wrote is here before its future is done."""

import sys
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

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

_ERRORS: dict[EndedBy, type[Exception]] = {EndedBy.TIME: TimeoutError, EndedBy.MEMORY: MemoryError}


class Receiver:
    def __init__(self, channel: Channel, job: str, venue: Venue) -> None:
        self._channel, self._job, self._root = channel, job, venue.survey.root
        self._transfer = Transfer(channel, lambda *_: None, job=job)
        self._delivery: Delivery | None = None

    def resolve(self, ended: list[tuple[Future[Any], Outcome]], inputs: Blob) -> None:
        for blob in filter(None, (outcome.files for _, outcome in ended)):
            self._bring_files(blob, inputs)
        for future, outcome in ended:
            for stream in STREAMS:
                if printed := b"".join(items.read(self._channel, self._job, outcome, stream)):
                    with suppress(OSError, ValueError):
                        print(printed.decode(errors="replace"), end="", file=getattr(sys, stream), flush=True)
            _set(future, outcome, b"".join(items.read(self._channel, self._job, outcome, "value")))

    def _bring_files(self, blob: Blob, inputs: Blob) -> None:
        if not (made := self._transfer.read_manifest(blob).entries):
            return
        if self._delivery is None:
            self._delivery = Delivery(
                self._root, self._job, by_path(self._transfer.read_manifest(inputs).entries)
            )
        try:
            self._delivery.put_all(self._delivery.due(made), self._transfer)
        except OSError as error:
            notice(f"a file that a call wrote did not come back: {error}")
        self._delivery.report_displaced()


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
