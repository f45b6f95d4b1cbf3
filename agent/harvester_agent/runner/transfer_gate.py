"""Reports the progress of an attempt's long transfer, and pauses it while its home gives others the link."""

import math
import threading
import time
from collections.abc import Callable

from harvester.model import AttemptKey
from harvester.protocol.messages import FIRST_PROGRESS_S, PROGRESS_EVERY_S, TransferProgress
from harvester_agent.core import events
from harvester_agent.core.events import Event

_LOOK_EVERY_S = 0.1


class TransferGate:
    """Serves one transfer at a time. Any thread may call `set_paused`, and the transfer's own the rest."""

    def __init__(self, key: AttemptKey, post: Callable[[Event], None]) -> None:
        self._key = key
        self._post = post
        self._is_open = threading.Event()
        self._is_open.set()
        self._report_at = math.inf
        self._is_reported = False
        self._moved_bytes = 0
        self._last_done_bytes = 0
        self._last_total_bytes = 0

    @property
    def is_paused(self) -> bool:
        return not self._is_open.is_set()

    def set_paused(self, is_paused: bool) -> None:
        if is_paused:
            self._is_open.clear()
        else:
            self._is_open.set()

    def begin(self) -> None:
        self._report_at = time.monotonic() + FIRST_PROGRESS_S
        self._last_total_bytes = 0

    def note_progress(self, done_bytes: int, total_bytes: int) -> None:
        """Takes the figures of a `Transfer`, which start afresh with each list of chunks."""
        is_the_same_list = total_bytes == self._last_total_bytes and done_bytes >= self._last_done_bytes
        self._moved_bytes += done_bytes - (self._last_done_bytes if is_the_same_list else 0)
        self._last_done_bytes = done_bytes
        self._last_total_bytes = total_bytes
        has_just_ended = self._is_reported and done_bytes == total_bytes
        if (now := time.monotonic()) >= self._report_at or has_just_ended:
            self._report_at = now + PROGRESS_EVERY_S
            self._is_reported = True
            progress = TransferProgress(self._moved_bytes, total_bytes - done_bytes)
            self._post(events.Transferring(self._key, progress))

    def wait(self, check: Callable[[], None]) -> None:
        """Waits while the transfer is paused. `check` may raise to give up."""
        while not self._is_open.wait(_LOOK_EVERY_S):
            check()

    def end(self) -> None:
        if self._is_reported:
            self._is_reported = False
            self._post(events.Transferring(self._key, None))
