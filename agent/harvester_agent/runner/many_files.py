"""Has an agent's threads take turns at work on many small files.

Python's lock is released at each system call. Threads that make short ones at the same time spend most of
their cpu time in handing it over, so together they are slower than one after the other.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_WORTH_A_TURN_FILES = 200
_WAIT_S_PER_FILE = 0.00025
"""A turn only saves work, so it is not worth a much longer wait than the work itself takes."""

_turn = threading.Lock()


@contextmanager
def in_turn(files: int) -> Iterator[None]:
    """Waits briefly until no other thread is in such a block, unless the files are few."""
    has_turn = files >= _WORTH_A_TURN_FILES and _turn.acquire(timeout=files * _WAIT_S_PER_FILE)
    try:
        yield
    finally:
        if has_turn:
            _turn.release()
