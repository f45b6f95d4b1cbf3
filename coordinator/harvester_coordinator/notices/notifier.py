"""Sends the notices that are due, away from the coordinator's loop, and tells the core how each try went."""

import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import msgspec

from harvester.errors import HarvesterError
from harvester.formatting.text import clip
from harvester_coordinator.core.events import NoticeTried
from harvester_coordinator.core.state.records import Job, Notice
from harvester_coordinator.core.views.site import SiteViews
from harvester_coordinator.notices import send
from harvester_coordinator.notices.destinations import Destination

_AT_ONCE = 4
_AT_ONCE_TO_ONE_ORIGIN = 2
"""This leaves room for the other destinations while one of them hangs."""
_TRY_S = 40.0
_STOP_S = 3.0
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
        self._wake = wake
        self._threads = ThreadPoolExecutor(_AT_ONCE, "notices")
        self._tries: dict[tuple[str, int], _Try] = {}
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._look_at = 0.0
        self._is_closed = False

    def send_what_is_due(self) -> None:
        if self._views.now < self._look_at:
            return
        self._look_at = self._views.now + _LOOK_EVERY_S
        for job, notice in self._views.due_notices(_CANDIDATES_MAX):
            if len(self._tries) < _AT_ONCE and (job.id, notice.number) not in self._tries:
                self._begin(job, notice)

    def record_what_has_ended(self) -> None:
        for key, (origin, failure) in list(self._tries.items()):
            if failure.done():
                del self._tries[key]
                self._apply(NoticeTried(*key, origin, failure.result()))
                self._look_at = 0.0

    def close(self) -> None:
        """Gives the tries that are under way a moment to end. The next start repeats any that have not."""
        wait([each.failure for each in self._tries.values()], _STOP_S)
        self.record_what_has_ended()
        self._is_closed = True
        for process in list(self._processes):
            process.kill()
        self._threads.shutdown(cancel_futures=True)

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
        failure = self._threads.submit(self._run_sender, message)
        failure.add_done_callback(lambda _: self._wake())
        self._tries[job.id, notice.number] = _Try(destination.origin, failure)

    def _run_sender(self, message: send.Message) -> str:
        """Returns what went wrong, if anything. The URL goes by a pipe, where `ps` does not show it."""
        command = (sys.executable, "-P", "-m", send.__name__)
        pipe = subprocess.PIPE
        try:
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
                self._processes.add(process)
                try:
                    if self._is_closed:
                        return "the coordinator has stopped"
                    said, _ = process.communicate(msgspec.json.encode(message), _TRY_S)
                finally:
                    process.kill()
                    self._processes.discard(process)
        except subprocess.TimeoutExpired:
            return f"it did not answer within {_TRY_S:g}s"
        except OSError as error:
            return f"the sender could not be started ({error.strerror})"
        if process.returncode == 0:
            return ""
        return said.decode(errors="replace").strip() or f"the sender exited with {process.returncode}"
