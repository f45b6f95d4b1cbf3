"""A batch worker's connection to its home. Results go there together, and the next batch comes back."""

import time
from collections import deque
from collections.abc import Callable
from itertools import accumulate, islice, zip_longest
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.model import AttemptKey, Call, ItemResult
from harvester.protocol import retry
from harvester.protocol.messages import BATCH_MAX, Batch, GetBatch
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import Transfer, lengths
from harvester.protocol.transport import Endpoint
from harvester_agent.runner.staging import Stager
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import Blob
from harvester_checkpoint.store.manifest import Manifest

_INLINE_BYTES_MAX = 512 << 10
_SMALL_BYTES_MAX = 4 << 20
_FOLLOWING_CALLS_MAX = 128
_FOLLOWING_BYTES_MAX = 256 << 10
_GROWTH = 8
_DISK_TROUBLE_S = 30.0

_Result = TypeVar("_Result")


class PendingResult(Struct):
    result: ItemResult
    files: Manifest = field(default_factory=Manifest)
    """This holds only what has changed."""
    attachments: dict[str, Blob] = field(default_factory=dict)
    was_sent: bool = False

    @property
    def listed(self) -> Manifest:
        return replace(self.files, attachments=self.attachments)


class BatchClient:
    """Results wait in memory, since they are a moment's work. If they are lost, their items run again."""

    def __init__(
        self,
        key: AttemptKey,
        endpoint: Endpoint,
        stager: Stager,
        check: Callable[[], None],
        before_sending: Callable[[list[PendingResult]], None],
    ) -> None:
        """The client calls `check` between steps.

        That call blocks while the guest is frozen, and raises an exception once the attempt must end.
        """
        self._key = key
        self._stager = stager
        self._check = check
        self._before_sending = before_sending
        self._channel = RpcClient(endpoint, self._on_trouble)
        self._transfer = Transfer(self._channel, lambda *_: self._check(), attempt=key)
        self._batch: deque[tuple[int, Call | None]] = deque()
        self._pending_results: list[PendingResult] = []
        self._sequence = 0
        self._done = 0
        self._inline_bytes = 0
        self._received_at = time.monotonic()
        self._lasts_s = 0.0
        self._retries = True
        self._is_dismissed = False
        self._has_calls = False

    @property
    def is_overdue(self) -> bool:
        return (
            time.monotonic() > self._received_at + 2 * self._lasts_s or self._inline_bytes > _INLINE_BYTES_MAX
        )

    def next(self) -> tuple[int, Call | None] | None:
        """Returns the next item and its call, or None once the worker is dismissed."""
        if self.is_overdue:
            self._batch.clear()
        while not (self._batch or self._is_dismissed):
            took_s = max(time.monotonic() - self._received_at, 1e-6)
            wants = int(self._done * min(_GROWTH, self._lasts_s / took_s))
            batch = self._exchange(min(max(1, wants), BATCH_MAX), None)
            self._batch = deque(zip_longest(batch.items, batch.calls))
            self._received_at = time.monotonic()
            self._lasts_s = batch.lasts_s
            self._done = 0
            self._has_calls |= bool(batch.calls)
            self._is_dismissed = batch.is_dismissed
        return self._batch.popleft() if self._batch else None

    def following_calls(self, call: Call) -> list[tuple[int, Call]]:
        """Returns the next few calls of the batch, as far as they need no other files than this one."""
        following = []
        size_bytes = 0
        for item, later in islice(self._batch, _FOLLOWING_CALLS_MAX):
            if not later or (later.shared, later.update) != (call.shared, call.update):
                break
            if (size_bytes := size_bytes + len(later.pickles)) > _FOLLOWING_BYTES_MAX:
                break
            following.append((item, later))
        return following

    def note_begun(self, item: int) -> None:
        """Takes an item out of the batch, because the worker has gone on to it."""
        if self._batch and self._batch[0][0] == item:
            self._batch.popleft()

    def add(self, pending: PendingResult) -> None:
        self._pending_results.append(pending)
        self._done += 1
        self._inline_bytes += sum(map(len, pending.result.inline.values())) + 4 * len(pending.result.detail)

    def return_results(self, keeps: int | None) -> None:
        """Sends the results, and returns the items that have not begun.

        It tries only once, since work is waiting.
        """
        if self._batch or self._pending_results:
            self._batch.clear()
            self._retries = False
            try:
                self._exchange(0, keeps)
            except HarvesterError:
                self._received_at = time.monotonic() + retry.PAUSE_S
            finally:
                self._retries = True

    def drop_results(self) -> None:
        self._pending_results = []

    def return_small_results(self) -> None:
        """Sends the results that are small, after the guest has been killed."""
        sizes = accumulate(sum(pending.listed.chunks().values()) for pending in self._pending_results)
        small = zip(self._pending_results, sizes, strict=True)
        self._pending_results = [
            pending for pending, size in small if size <= _SMALL_BYTES_MAX or not pending.listed.chunks()
        ]
        self._check = lambda: None
        self.return_results(None)

    def ask(self, step: Callable[[Transfer], _Result]) -> _Result:
        """Makes a request, and repeats it while the refusal may pass."""
        began = time.monotonic()

        def may_pass(error: RequestError) -> bool:
            is_recent_disk_trouble = (
                error.cause is ErrorCode.DISK and time.monotonic() < began + _DISK_TROUBLE_S
            )
            return self._retries and (retry.may_pass(error) or is_recent_disk_trouble)

        def wait() -> None:
            time.sleep(retry.PAUSE_S)
            self._check()

        return retry.until_accepted(lambda: step(self._transfer), may_pass, wait)

    def close(self) -> None:
        self._channel.close()

    def _exchange(self, wants: int, keeps: int | None) -> Batch:
        def send(transfer: Transfer) -> Batch:
            transfer.upload(chunks, store.get)
            return self._channel.call(GetBatch(self._key, self._sequence, results, wants, keeps), Batch)

        self._check()
        self._before_sending(self._pending_results)
        store = self._stager.store
        chunks = dict[bytes, int]()
        results = []
        for pending in self._pending_results:
            blob = None
            pending.was_sent = True
            if pending.files.entries or pending.files.obsolete or pending.attachments:
                blob = manifest.dump(listed := pending.listed, store.put)
                chunks |= lengths(blob) | listed.chunks()
            results.append(replace(pending.result, files=blob) if blob else pending.result)
        self._sequence += 1
        batch = self.ask(send)
        self._pending_results = []
        self._inline_bytes = 0
        if chunks:
            # An executor's updates leave chunks here too. Commands leave only those that have just been sent.
            self._stager.tidy(None if self._has_calls else chunks)
        return batch

    def _on_trouble(self, error: HarvesterError, _: float) -> None:
        if not self._retries:
            raise error
        self._check()
