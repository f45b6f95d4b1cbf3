"""Runs an executor's job. One thread sends calls as workers ask for them, and another collects results.

A call stays here until a worker is ready for it, so that until then it can be cancelled.
"""

import atexit
import os
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from harvester.client.submission import submit
from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.executor.folder_updates import FolderUpdates, Update
from harvester.executor.results import Receiver
from harvester.executor.serialization import Packed
from harvester.executor.target import ExecutionTarget
from harvester.host.terminal import notice
from harvester.membership.connect import connect
from harvester.model import ItemResult, JobSpec, State
from harvester.protocol import messages, retry
from harvester.protocol.messages import BATCH_MAX, CallResults, Done, GetResults, SubmitCalls
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer
from harvester.sandbox import workers
from harvester_checkpoint.store.blobs import Blob

_OFFER_BYTES_MAX = 1 << 20
_ABORT_S = 5.0
"""After a cancel, this is the time allowed for hearing that the job has ended, and for clearing up."""

_Result = TypeVar("_Result")
_Entry = tuple[Future[Any], Packed]


class Session:
    """One executor's job in the pool, with the futures that are waiting for it.

    `_changed` guards the queues and the counts, and wakes the sending thread.
    """

    def __init__(self, target: ExecutionTarget) -> None:
        self._target = target
        self._changed = threading.Condition()
        self._unsent: OrderedDict[Future[Any], Packed] = OrderedDict()
        self._sent: dict[int, _Entry] = {}
        self._count = 0
        self._wanted = 0
        self._is_closing = False
        self._is_over = False
        self._broken: str | None = None
        self._inputs: Blob | None = None
        self._spec = replace(
            target.spec, command=("python", "{}.{}".format(*sys.version_info), *target.folders)
        )
        self._updates = FolderUpdates(target.selection)
        try:
            with target.connect() as channel:
                submitted = submit(channel, self._spec, target.selection, None)
        except BaseException:
            target.close()
            raise
        if submitted.obstacle and not target.private:
            notice(f"job {submitted.job} stays queued: {submitted.obstacle}")
        self._job = submitted.job
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="harvester-collect", daemon=True)
        self._thread.start()
        atexit.register(self._finish)

    def add(self, future: Future[Any], packed: Packed) -> None:
        with self._changed:
            if self._broken:
                raise BrokenProcessPool(self._broken)
            self._unsent[future] = packed
            if self._count < self._wanted or len(self._unsent).bit_count() == 1:
                self._changed.notify()
        future.add_done_callback(self._withdraw)

    def close(self, *, cancel_futures: bool = False) -> None:
        with self._changed:
            self._is_closing = True
            unsent = list(self._unsent) if cancel_futures else []
            self._changed.notify()
        for future in unsent:
            future.cancel()

    def join(self) -> None:
        try:
            if threading.current_thread() is not self._thread:
                self._thread.join()
        except KeyboardInterrupt:
            self.abort()
            raise

    def abort(self) -> None:
        atexit.unregister(self._finish)
        self.close(cancel_futures=True)
        with suppress(HarvesterError), connect(self._target.endpoint) as channel:
            channel.call(messages.Cancel(self._job), Done)
        if threading.current_thread() is threading.main_thread():
            self._thread.join(_ABORT_S)

    def _finish(self) -> None:
        if os.getpid() == self._pid:
            self.close()
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
                self.abort()
            else:
                self.join()

    @property
    def _total(self) -> int:
        return self._count + len(self._unsent)

    def _withdraw(self, future: Future[Any]) -> None:
        if future.cancelled():
            with self._changed:
                if self._unsent.pop(future, None):
                    future.set_running_or_notify_cancel()
                if not self._unsent:
                    self._changed.notify()

    def _run(self) -> None:
        why = "its thread has failed"
        try:
            with self._target.connect() as channel:
                while (last := self._serve(channel)).is_abandoned:  # This machine may have been asleep.
                    self._begin_again(channel, replace(self._spec, inputs=last.inputs))
            why = ": ".join(filter(None, (f"job {self._job} is {last.state}", last.reason)))
        except (HarvesterError, OSError) as error:
            why = str(error)
        finally:
            with self._changed:
                self._broken = self._broken or why
                left = [*(future for future, _ in self._sent.values()), *self._unsent]
                self._unsent.clear()
            for future in left:
                if _may_run(future):
                    future.set_exception(BrokenProcessPool(self._broken))
            self._target.close()
            atexit.unregister(self._finish)

    def _begin_again(self, channel: RpcClient, spec: JobSpec) -> None:
        job = channel.call(messages.Submit(os.urandom(16).hex(), spec), messages.Submitted).job
        with self._changed:
            self._unsent = OrderedDict([*self._sent.values(), *self._unsent.items()])
            self._job = job
            self._sent = {}
            self._count = 0
            self._wanted = 0
            self._is_over = False

    def _serve(self, channel: RpcClient) -> CallResults:
        sender = threading.Thread(target=self._keep_sending, name="harvester-send", daemon=True)
        sender.start()
        receiver = Receiver(channel, self._job, self._target, self._updates)
        taken = list[int]()
        try:
            while True:
                with self._changed:
                    asked = GetResults(self._job, taken, self._total, self._wanted)
                returns = _call_until_accepted(partial(channel.call, asked, CallResults))
                with self._changed:
                    self._wanted = returns.wanted
                    self._inputs = returns.inputs
                    if any(map(_lacks_its_initializer, returns.results)):
                        self._broken = "the executor's initializer has failed"
                    self._changed.notify()
                    ended = [
                        (self._sent[each.item][0], each)
                        for each in returns.results
                        if each.item in self._sent
                    ]
                receiver.resolve(ended, returns.inputs)
                taken = [each.item for each in returns.results]
                for item in taken:
                    self._sent.pop(item, None)
                if returns.state.is_final and not taken:
                    return returns
                if self._target.private and not taken:
                    self._target.private.check(self._job, awaits_machine=returns.state is State.QUEUED)
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify()
            sender.join()

    def _keep_sending(self) -> None:
        def has_changed() -> bool:
            may_send = self._count < self._wanted if self._unsent else self._is_closing
            return self._is_over or may_send or self._total > 2 * told - self._count or self._total < told

        told = 0
        is_last = False
        try:
            with self._target.connect() as channel:
                while not is_last:
                    with self._changed:
                        self._changed.wait_for(has_changed)
                        if self._is_over:
                            return
                        is_idle = all(future.done() for future, _ in list(self._sent.values()))
                        first = self._count
                        batch = self._take_batch()
                        told = self._total
                        is_last = self._is_closing and not self._unsent
                    if batch and is_idle and self._inputs:
                        self._updates.refresh(Transfer(channel), self._inputs)
                    update = self._updates.latest if batch else None
                    calls = [
                        replace(each.call, update=update.name) if update else each.call for each in batch
                    ]
                    offer = SubmitCalls(self._job, first, calls, told, is_last)
                    _call_until_accepted(partial(_send, channel, offer, batch, update))
        except HarvesterError as error:
            self._broken = str(error)
            self.abort()

    def _take_batch(self) -> list[Packed]:
        batch = list[Packed]()
        size = 0
        while (
            self._unsent and self._count < self._wanted and len(batch) < BATCH_MAX and size < _OFFER_BYTES_MAX
        ):
            future, packed = self._unsent.popitem(last=False)
            if _may_run(future):
                self._sent[self._count] = (future, packed)
                self._count += 1
                size += len(packed.call.pickles) + 64 * len(packed.parts) + 16
                batch.append(packed)
        return batch


def _may_run(future: Future[Any]) -> bool:
    return future.running() or (
        (future.cancelled() or not future.done()) and future.set_running_or_notify_cancel()
    )


def _lacks_its_initializer(result: ItemResult) -> bool:
    """Tells the worker's answer from its death with the same exit code, after which there is no value."""
    return result.exit_code == workers.NOT_INITIALIZED and "value" in (*result.inline, *result.enclosed)


def _send(channel: RpcClient, offer: SubmitCalls, batch: list[Packed], update: Update | None) -> None:
    if update:
        update.send(Transfer(channel))
    for part in dict.fromkeys(part for packed in batch for part in packed.parts):
        try:
            Transfer(channel).upload(part.lengths, part.chunks.__getitem__)
        except RequestError as refusal:  # It may be over the quota, which waiting would not mend.
            if _is_passing(refusal):
                raise
            raise HarvesterError(f"an argument could not be sent: {refusal}") from None
    channel.call(offer, Done)


def _is_passing(refusal: RequestError) -> bool:
    """Says whether the coordinator's disk is full, or it lacks chunks that can be sent again."""
    return refusal.cause in (ErrorCode.DISK, ErrorCode.INCOMPLETE)


def _call_until_accepted(ask: Callable[[], _Result]) -> _Result:
    return retry.until_accepted(ask, _is_passing, wait=lambda: time.sleep(retry.PAUSE_S))
