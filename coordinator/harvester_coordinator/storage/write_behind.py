"""Stores chunks after their upload has been answered, so that the network and the disk work at once."""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

_THREADS = 8
"""A disk commits several files that are synced together almost as fast as one."""
_WRITES_MAX = 32
"""Each write holds about one chunk in memory."""


class WriteBehind:
    """A bounded queue of writes. Every method may be called from any thread.

    A write that fails is not reported. Its chunks are then missing, so their sender is asked for them again.
    From then on each caller writes for itself and so gets the error, until a write succeeds.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "write-behind")
        self._changed = threading.Condition()
        self._unwritten: list[Collection[bytes]] = []
        self._is_failing = False

    def submit(self, digests: Collection[bytes], write: Callable[[], None]) -> None:
        """Has `write` store these chunks soon. It waits while the queue is full."""
        if self._is_failing:
            write()
            self._is_failing = False
            return
        with self._changed:
            self._changed.wait_for(lambda: len(self._unwritten) < _WRITES_MAX)
            self._unwritten.append(digests)
        self._threads.submit(self._run, digests, write)

    def wait_for(self, digests: set[bytes] | frozenset[bytes]) -> None:
        """Returns once none of these chunks is in the queue."""
        with self._changed:
            self._changed.wait_for(lambda: all(map(digests.isdisjoint, self._unwritten)))

    def _run(self, digests: Collection[bytes], write: Callable[[], None]) -> None:
        try:
            write()
        except OSError:
            self._is_failing = True
        finally:
            with self._changed:
                self._unwritten.remove(digests)
                self._changed.notify_all()
