"""Uploads an attempt's output, checkpoints and result to its home, over a connection of their own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from harvester.errors import ErrorCode, HarvesterError, RequestError
from harvester.host.log_file import LogFile
from harvester.model import STREAMS, Snapshot, Stream
from harvester.protocol import retry
from harvester.protocol.messages import (
    DIGESTS_PER_MESSAGE,
    FIRST_PROGRESS_S,
    Announced,
    AnnounceImage,
    Append,
    Appended,
    CommitSnapshot,
    Done,
)
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import OnProgress, Transfer, lengths
from harvester.protocol.transport import Endpoint
from harvester_agent.core import events
from harvester_agent.core.actions import Upload
from harvester_agent.core.events import Event
from harvester_agent.processes import priority
from harvester_agent.runner.attempt_store import AttemptStore
from harvester_agent.runner.transfer_gate import TransferGate
from harvester_checkpoint.store import manifest
from harvester_checkpoint.store.blobs import CHUNK_BYTES, ImageChunk, StoreError

_OUTPUT_GAP_S = 0.02
_EARLY_CHUNKS_MIN = 32
"""Sending fewer chunks at a time would spend more on the requests around them than on the chunks."""
_EARLY_CHUNKS_PER_STEP = 128

_log = logging.getLogger(__name__)


class Dismissed(Exception):
    pass


class _PutOff(Exception):
    """The upload has been paused, or a newer snapshot has taken its place. What has arrived is kept."""


class Uploader:
    """Uploads on a thread of its own.

    It waits out an outage however long that lasts, and the job never waits. Chunks are always read back from
    the attempt's store, so a slow network does not slow a save.
    """

    def __init__(
        self,
        attempt_store: AttemptStore,
        endpoint: Endpoint,
        post: Callable[[Event], None],
        gate: TransferGate,
    ) -> None:
        self.bytes_per_s = 0
        """This limits the upload of snapshots. Zero means no limit."""
        self._attempt_store = attempt_store
        self._endpoint = endpoint
        self._post = post
        self._gate = gate
        self._sent: dict[Stream, int] = dict.fromkeys(STREAMS, 0)
        self._order: Upload | None = None
        self._served: Upload | None = None
        self._complained = False
        self._unannounced: deque[ImageChunk] = deque()
        self._unsent: deque[ImageChunk] = deque()
        """These chunks have been announced, and belong to a save that is not complete yet."""
        self._travelled_bytes = 0
        """This much has been sent since the last snapshot was delivered."""
        self._suspects_damage = False
        self._has_news = threading.Event()
        self._is_urgent = threading.Event()
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"uploader-{attempt_store.key}", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Has the thread look for new output, and for an upload that may go on."""
        self._has_news.set()

    def send_early(self, chunk: ImageChunk) -> None:
        """Takes a stored chunk of a save that is under way. It is sent at once if a destination waits."""
        self._unannounced.append(chunk)
        if len(self._unannounced) >= _EARLY_CHUNKS_MIN:
            self._has_news.set()

    def upload(self, order: Upload) -> None:
        self._order = order
        self._has_news.set()
        self._is_urgent.set()

    def dismiss(self) -> None:
        for event in (self._dismissed, self._has_news, self._is_urgent):
            event.set()
        self._thread.join()

    def _run(self) -> None:
        priority.lower_this_thread()
        with RpcClient(self._endpoint, lambda *_: self._check_wanted()) as channel:
            while self._has_news.wait() and not self._dismissed.is_set():
                self._has_news.clear()
                self._is_urgent.clear()
                order = None if self._order is self._served or self._gate.is_paused else self._order
                try:
                    self._forward_output(channel)
                    is_awaited = self._announce(channel)
                    if is_awaited and not order:
                        self._send_announced(channel)
                    if order:
                        self._settle(order, self._deliver(channel, order))
                except Dismissed:
                    return
                except _PutOff:
                    continue
                except (HarvesterError, StoreError, OSError) as error:
                    self._handle_error(order, error)
                self._is_urgent.wait(_OUTPUT_GAP_S)  # A chatty job's lines travel together.

    def _handle_error(self, order: Upload | None, error: Exception) -> None:
        cause = error.cause if isinstance(error, RequestError) else None
        lacks_room = cause is ErrorCode.DISK
        passing = isinstance(error, RequestError) and retry.may_pass(error)
        if order and not passing and not (lacks_room and order.waits_for_room):
            self._settle(order, events.UploadFailed(order.key, order.snapshot.number, str(error), lacks_room))
            return
        if order and lacks_room and not self._complained:
            self._complained = True
            what = "result" if order.is_result else "checkpoint"
            self._post(events.WaitsForRoom(order.key, f"its {what} waits here, because {error}"))
        if cause is ErrorCode.INCOMPLETE:
            self._sent = dict.fromkeys(STREAMS, 0)
            self._suspects_damage = True
        _log.debug("%s: %s", self._attempt_store.key, error)
        self._dismissed.wait(retry.PAUSE_S)
        self._has_news.set()

    def _settle(self, order: Upload, outcome: Event) -> None:
        self._served = order
        self._gate.end()
        self._post(outcome)

    def _announce(self, channel: RpcClient) -> bool:
        """Tells the home where the newest chunks belong. Returns whether a destination waits for them."""
        is_awaited = False
        for start in range(0, count := len(self._unannounced), DIGESTS_PER_MESSAGE):
            chunks = [self._unannounced.popleft() for _ in range(min(DIGESTS_PER_MESSAGE, count - start))]
            self._unsent += chunks
            is_awaited = channel.call(AnnounceImage(self._attempt_store.key, chunks), Announced).is_awaited
        return is_awaited

    def _send_announced(self, channel: RpcClient) -> None:
        """Sends chunks until there is a snapshot to deliver. After any failure, the rest waits for that."""

        def check_still_early(sent_bytes: int, total_bytes: int) -> None:
            """On a slow link, the rest of a step must take its turn with the snapshot."""
            self._check_wanted()
            is_slow = time.monotonic() > began + FIRST_PROGRESS_S
            if is_slow and sent_bytes < total_bytes and self._order is not self._served:
                raise _PutOff

        while self._unsent and self._order is self._served:
            step = [self._unsent.popleft() for _ in range(min(_EARLY_CHUNKS_PER_STEP, len(self._unsent)))]
            sizes = {chunk.digest: chunk.size for chunk in step}
            began = time.monotonic()
            try:
                self._send(channel, sizes, check_still_early)
            except (RequestError, StoreError):
                self._unsent.clear()
                raise

    def _deliver(self, channel: RpcClient, order: Upload) -> events.Uploaded:
        def note_progress(sent_bytes: int, total_bytes: int) -> None:
            self._check_wanted()
            self._gate.note_progress(sent_bytes, total_bytes)
            if sent_bytes < total_bytes and (self._gate.is_paused or self._order is not order):
                raise _PutOff  # Waiting here instead would hold up the job's output.

        self._unsent.clear()
        instead = self._without_memory(order.snapshot) if order.without_memory else None
        snapshot = instead or order.snapshot
        if any(self._sent[stream] < length for stream, length in snapshot.output_bytes.items()):
            raise StoreError("some of its output is missing from this machine's disk")
        store = self._attempt_store.open_store()
        chunks = lengths(snapshot.manifest) | manifest.load(snapshot.manifest, store.get).chunks()
        self._gate.begin()
        self._send(channel, chunks, note_progress)
        channel.call(CommitSnapshot(self._attempt_store.key, snapshot), Done)
        sent_bytes = self._travelled_bytes
        self._travelled_bytes = 0
        return events.Uploaded(order.key, snapshot.number, sent_bytes, instead)

    def _without_memory(self, checkpoint: Snapshot) -> Snapshot:
        """Returns only the job's own folder. No job can go on from that, so its scratch files go too."""
        store = self._attempt_store.open_store()
        files = replace(manifest.load(checkpoint.manifest, store.get), memory=(), scratch=())
        return replace(checkpoint, manifest=manifest.dump(files, store.put), has_memory=False)

    def _send(self, channel: RpcClient, chunks: dict[bytes, int], on_progress: OnProgress) -> None:
        store = self._attempt_store.open_store()

        def read(digest: bytes) -> bytes:
            """The home names each chunk by its own hash of it, so it finds a damaged one missing."""
            data = b"" if self._suspects_damage else store.get_unverified(digest)
            return data if len(data) == chunks[digest] else store.get(digest)

        transfer = Transfer(channel, on_progress, attempt=self._attempt_store.key, pace=self._pace)
        transfer.upload(chunks, read, interlude=lambda: self._forward_output(channel))

    def _pace(self, size: int) -> None:
        """Waits long enough to keep to the rate. It does so in short steps, since the limit may be lifted."""
        self._travelled_bytes += size
        owed = float(size)
        while owed > 0 and (bytes_per_s := self.bytes_per_s):
            self._dismissed.wait(step_s := min(owed / bytes_per_s, retry.PAUSE_S))
            self._check_wanted()
            owed -= step_s * bytes_per_s + 1

    def _forward_output(self, channel: RpcClient) -> None:
        self._check_wanted()
        for stream in STREAMS:
            log = LogFile(self._attempt_store.path / stream)
            length = log.kept().stop
            while self._sent[stream] < length:
                data, kept_from = log.read(self._sent[stream], CHUNK_BYTES)
                offset = max(self._sent[stream], kept_from)
                request = Append(self._attempt_store.key, stream, offset, data, kept_from)
                self._sent[stream] = channel.call(request, Appended).length

    def _check_wanted(self) -> None:
        if self._dismissed.is_set():
            raise Dismissed
