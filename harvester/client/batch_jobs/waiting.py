"""Waits until followed jobs have been delivered."""

import math
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from harvester.client.batch_jobs import background
from harvester.client.batch_jobs.records import Outcome, Records
from harvester.errors import HarvesterError
from harvester.host import locks
from harvester.membership.member import MemberFolder
from harvester.model import State

_LOOK_S = 0.02
_CHECK_S = 1.0
_SECOND_TRY_S = 10.0
"""The user may just have cured a trouble, so the follower gets this long to try again."""


class Waiter:
    """Watches the records of one pool's jobs, while a follower delivers them."""

    def __init__(self, pool: MemberFolder, check: Callable[[], None] | None = None) -> None:
        """`check` is called every second. By default it restarts the background process if that has died."""
        self._records = Records(pool)
        self._check = check or (lambda: background.ensure_running(pool))
        self._checked_at = -math.inf

    def wait_for(self, number: int, check: Callable[[], None] = lambda: None) -> Outcome:
        """Waits for one job, and prints the notices about its delivery. `check` may raise to end the wait.

        If its files cannot be written, this raises. The follower then goes on trying.
        """
        began = time.monotonic()
        while True:
            outcomes = self.wait_for_any([number], _CHECK_S)
            delivery = self._records.delivery(number)
            if delivery and delivery.trouble and (outcomes or time.monotonic() > began + _SECOND_TRY_S):
                self._tell(number)
                raise HarvesterError(delivery.trouble)
            if outcomes:
                self._tell(number)
                return outcomes[number]
            check()

    def wait_for_any(self, numbers: Collection[int], timeout_s: float = math.inf) -> dict[int, Outcome]:
        """Returns the outcomes of those jobs that have been delivered, as soon as there is one."""
        deadline = time.monotonic() + timeout_s
        while True:
            followed = self._records.followed()
            if delivered := [number for number in numbers if number not in followed]:
                return {number: self._outcome_of(number) for number in delivered}
            if time.monotonic() > self._checked_at + _CHECK_S:
                self._checked_at = time.monotonic()
                self._check()
            if time.monotonic() > deadline:
                return {}
            time.sleep(_LOOK_S)

    def _outcome_of(self, number: int) -> Outcome:
        delivery = self._records.delivery(number)
        if delivery and delivery.outcome:
            return delivery.outcome
        return Outcome(State.FAILED, reason="it was never submitted")

    def _tell(self, number: int) -> None:
        """Leaves out a trouble that still lasts, since the caller raises that."""
        delivery = self._records.delivery(number)
        lines = [*(delivery.notices if delivery else ()), *self._records.take_notices()]
        background.tell_once(line for line in lines if not (delivery and line == delivery.trouble))


@contextmanager
def in_private_pool(pool: MemberFolder, member: MemberFolder) -> Iterator[Waiter]:
    """Follows a private pool's jobs in a thread of this command. What they delete is kept in `member`."""
    from concurrent.futures import ThreadPoolExecutor

    from harvester.client.batch_jobs.follower import Follower

    follower = Follower(pool, member)
    with locks.once_free(background.follower_lock(pool)), ThreadPoolExecutor(1, "follower") as thread:
        running = thread.submit(follower.run, until_idle=False)
        try:
            yield Waiter(pool, lambda: running.result() if running.done() else None)
        finally:
            follower.stop()
