"""Lets attempts that need the same things share the work of getting them."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

_CHECK_EVERY_S = 0.05


class Claims:
    """Holds the digests of what some thread is fetching or writing just now."""

    def __init__(self) -> None:
        self._taken: set[bytes] = set()
        self._released = threading.Condition()

    @contextmanager
    def take(self, digests: Collection[bytes], check: Callable[[], None]) -> Iterator[list[bytes]]:
        """Waits until at least one of the digests is free, and then claims and yields all that are.

        `check` is called meanwhile, and may raise to end the wait.
        """
        while not (ours := self._take_free(digests)):
            check()
        try:
            yield ours
        finally:
            with self._released:
                self._taken = self._taken.difference(ours)  # A set that shrinks in place keeps its memory.
                self._released.notify_all()

    def _take_free(self, digests: Collection[bytes]) -> list[bytes]:
        with self._released:
            free = [digest for digest in digests if digest not in self._taken]
            self._taken.update(free)
            if not free:
                self._released.wait(_CHECK_EVERY_S)
            return free
