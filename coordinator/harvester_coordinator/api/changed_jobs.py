"""Remembers which jobs have changed lately, so that one long poll can stand for thousands of jobs."""

import secrets
from collections import deque
from itertools import islice

_KEPT_MAX = 20_000


class ChangedJobs:
    def __init__(self) -> None:
        self.revision = secrets.randbits(48)
        """This counts changes. It starts at random, so that one from before a restart is not met again."""
        self._newest_first: deque[str] = deque(maxlen=_KEPT_MAX)

    def add(self, job: str) -> None:
        self.revision += 1
        self._newest_first.appendleft(job)

    def since(self, revision: int | None) -> set[str] | None:
        """Returns the ids of the jobs that have changed after a revision, or None if that is not known."""
        if revision is None or not 0 <= self.revision - revision <= len(self._newest_first):
            return None
        return set(islice(self._newest_first, self.revision - revision))
