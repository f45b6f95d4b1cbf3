"""Sends the notices that are due, away from the coordinator's loop, and tells the core how each try went."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester_coordinator.core.events import NoticeTried
from harvester_coordinator.core.state.records import Job, Notice
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.notices import send
from harvester_coordinator.notices.destinations import Destination
from harvester_coordinator.notices.senders import AT_ONCE, Senders, await_briefly

_AT_ONCE_TO_ONE_ORIGIN = 2
"""This leaves room for the other destinations while one of them hangs."""
_LOOK_EVERY_S = 0.5
_CANDIDATES_MAX = 500
"""One look considers at most this many notices, so that a long backlog does not hold up the loop."""


class _Try(NamedTuple):
    origin: str
    failure: Future[str]


class Notifier:
    """Only the coordinator's loop calls this, and only when all changes have been committed."""

    def __init__(
        self,
        views: SiteViews,
        find_destination: Callable[[str], Destination],
        apply: Callable[[NoticeTried], None],
        wake: Callable[[], None],
    ) -> None:
        self._views = views
        self._find_destination = find_destination
        self._apply = apply
        self._senders = Senders(wake)
        self._tries: dict[tuple[str, int], _Try] = {}
        self._look_at = 0.0

    def send_what_is_due(self) -> None:
        if self._views.now < self._look_at:
            return
        self._look_at = self._views.now + _LOOK_EVERY_S
        for job, notice in self._views.due_notices(_CANDIDATES_MAX):
            if len(self._tries) < AT_ONCE and (job.id, notice.number) not in self._tries:
                self._begin(job, notice)

    def record_what_has_ended(self) -> None:
        for key, (origin, failure) in list(self._tries.items()):
            if failure.done():
                del self._tries[key]
                self._apply(NoticeTried(*key, origin, failure.result()))
                self._look_at = 0.0

    def close(self) -> None:
        """Gives the tries that are under way a moment to end. The next start repeats any that have not."""
        await_briefly(each.failure for each in self._tries.values())
        self.record_what_has_ended()
        self._senders.close()

    def _begin(self, job: Job, notice: Notice) -> None:
        try:
            destination = self._find_destination(job.notify[notice.destination])
        except HarvesterError:
            refusal = "the pool's admin no longer allows it"
            origin = f"destination {notice.destination + 1}"
            self._apply(NoticeTried(job.id, notice.number, origin, refusal, is_hopeless=True))
            return
        if sum(each.origin == destination.origin for each in self._tries.values()) >= _AT_ONCE_TO_ONE_ORIGIN:
            return
        name = clip(job.spec.name, 200)
        message = send.Message(destination, job.id, name, notice.state, notice.exit_code, notice.reason)
        self._tries[job.id, notice.number] = _Try(destination.origin, self._senders.begin(message))
