"""Completes futures from their calls' results.

What a call printed or wrote arrives before its future is done.
"""

import io
import sys
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TextIO

from harvester.client import items
from harvester.client.delivery import leftovers, notices, steps
from harvester.client.delivery.plan import Result
from harvester.executor import serialization
from harvester.executor.folder_updates import FolderUpdates, Update
from harvester.executor.target import ExecutionTarget
from harvester.jobs import changes
from harvester.model import STREAMS, EndReason, ItemResult
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer
from harvester_checkpoint.store.blobs import Blob
from harvester_checkpoint.store.manifest import Entry, Manifest

_ERRORS: dict[EndReason, type[Exception]] = {
    EndReason.TIME: TimeoutError,
    EndReason.MEMORY: MemoryError,
    EndReason.EXIT: BrokenProcessPool,
}


class Receiver:
    """Delivers the files and the output of ended calls, and then sets their futures."""

    def __init__(self, channel: RpcClient, job: str, target: ExecutionTarget, updates: FolderUpdates) -> None:
        self._channel = channel
        self._job = job
        self._root = target.selection.root
        self._member = target.member
        self._transfer = Transfer(channel, job=job)
        self._updates = updates
        self._trees: dict[int, dict[bytes, Entry]] = {}
        """This holds each worker's folder as it last was. A worker sends only what has changed since."""
        self._applied: dict[int, Update | None] = {}
        """This holds the update that each of those folders includes."""
        self._copies: dict[int, set[bytes]] = {}
        """This holds the fingerprints of what has been put here for each worker, which it may replace."""
        self._all_copies: set[bytes] = set()
        leftovers.clear_up(self._root, self._member)

    def resolve(self, ended: list[tuple[Future[Any], ItemResult]], inputs: Blob) -> None:
        troubles: dict[int, OSError] = {}
        for _, result in ended:
            files = self._transfer.read_manifest(result.files) if result.files else None
            if files and (files.entries or files.obsolete):
                try:
                    self._bring(files, result.task, inputs)
                except OSError as error:
                    troubles[result.task] = error
        for future, result in ended:
            for stream in STREAMS if result.enclosed or result.inline.keys() != {"value"} else ():
                if printed := b"".join(items.read(self._channel, self._job, result, stream)):
                    _print(printed, getattr(sys, stream))
            if result.task in troubles:
                future.set_exception(troubles[result.task])  # Run here, the call would have met it too.
            else:
                _set(future, result, b"".join(items.read(self._channel, self._job, result, "value")))

    def _bring(self, files: Manifest, worker: int, inputs: Blob) -> None:
        if worker not in self._trees:
            self._trees[worker] = dict(self._updates.inputs(self._transfer, inputs))
        if (update := self._updates.latest) and update is not self._applied.get(worker):
            self._trees[worker] = changes.updated(self._trees[worker], update.listed)
            self._applied[worker] = update
        tree = self._trees[worker]
        copies = self._copies.setdefault(worker, set())
        made = changes.by_path(files.entries)
        result = Result(self._job, tree, made, files.obsolete)
        plan = steps.deliver(self._channel, result, self._root, self._member, copies, self._all_copies)
        replaced = [tree.pop(old.path) for old in files.obsolete if old.path in tree]
        self._updates.note_delivery([*replaced, *made.values()], plan)
        tree |= made
        copies.update(map(changes.fingerprint, plan.placed))
        self._all_copies.update(map(changes.fingerprint, plan.placed))
        notices.report_surprises(plan, self._job)


def _print(printed: bytes, stream: TextIO | None) -> None:
    """Passes on the very bytes, unless the stream takes only text, as a notebook's does."""
    with suppress(OSError, ValueError):
        if type(stream) is io.TextIOWrapper:
            stream.flush()
            stream.buffer.write(printed)
            stream.buffer.flush()
        else:
            print(printed.decode(errors="replace"), end="", file=stream, flush=True)


def _set(future: Future[Any], result: ItemResult, value: bytes) -> None:
    try:
        if not value or result.by is not EndReason.EXIT:
            raise _ERRORS.get(result.by, RuntimeError)(
                f"the call failed on {result.machine}: {result.detail}"
            )
        unpack = serialization.unpack_error if result.exit_code else serialization.unpack_result
        unpacked = unpack(value)
    except Exception as error:
        future.set_exception(error)
        return
    if result.exit_code and isinstance(unpacked, BaseException):
        future.set_exception(unpacked)
    else:
        future.set_result(unpacked)
