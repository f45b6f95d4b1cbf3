"""Gets an attempt ready to start. A prepared one keeps up with its job's checkpoints until the hand-over.

In a move by disk, it also fetches the last checkpoint's memory while that is still on its way to the home.
"""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harvester.errors import ErrorCode, RequestError
from harvester.protocol import retry
from harvester.protocol.messages import Arrivals, Assignment, ListArrivals
from harvester.protocol.rpc import RpcClient
from harvester.protocol.transfer import OnProgress, Transfer
from harvester.protocol.transport import Endpoint
from harvester_agent.core import events
from harvester_agent.core.events import Event
from harvester_agent.runner import ranks
from harvester_agent.runner.process_runner import ProcessRunner
from harvester_agent.runner.staging import Stager
from harvester_agent.runner.transfer_gate import TransferGate
from harvester_checkpoint.store.blobs import StoreError

_FIRST_PAUSE_S = 0.1
_WORTH_HURRYING_CHUNKS = 16
"""After fewer arrivals than this the destination has caught up, and lets more gather."""

_Step = Callable[[Assignment, Transfer], None]


class Prefetcher:
    def __init__(
        self,
        assignment: Assignment,
        endpoint: Endpoint,
        post: Callable[[Event], None],
        check: Callable[..., None],
        gate: TransferGate,
    ) -> None:
        """`check` waits while the guest is frozen, and raises if it is no longer wanted."""
        self._latest = assignment
        self._endpoint = endpoint
        self._post = post
        self._check = check
        self._gate = gate
        self._has_news = threading.Event()

    def follow(self, assignment: Assignment) -> None:
        """Passes on a newer assignment. Any thread may call this and `wake`."""
        self._latest = assignment
        self.wake()

    def wake(self) -> None:
        self._has_news.set()

    def fetch_files(self, stager: Stager) -> None:
        self._fetch_in_turn(stager.fetch_files)

    def fetch_damaged(self, stager: Stager) -> None:
        self._fetch(lambda _, transfer: stager.fetch_damaged(transfer))

    def fetch_attachment(self, stager: Stager, name: str, destination: Path) -> bool:
        if name not in stager.inputs.attachments:
            return False
        self._fetch(lambda _, transfer: stager.fetch_attachment(name, destination, transfer))
        return True

    def await_hand_over(
        self, stager: Stager, start_early: Callable[[Assignment], ProcessRunner | None]
    ) -> tuple[Assignment, ProcessRunner | None]:
        """Waits for leave to start.

        It also returns a process that was started early, if that is still of use.
        """
        with ranks.reserved_port(self._latest) as port:
            return self._await_hand_over(stager, start_early, port)

    def _await_hand_over(
        self, stager: Stager, start_early: Callable[[Assignment], ProcessRunner | None], port: int
    ) -> tuple[Assignment, ProcessRunner | None]:
        runner = None
        opening = None
        has_failed = False
        try:
            while True:
                assignment = self._fetch_in_turn(partial(_catch_up, stager))
                if runner and not (stager.opening == opening and runner.is_warm):
                    runner.close()
                    runner = None
                if not assignment.prepared:
                    return assignment, runner
                may_start = not (runner or has_failed or assignment.is_ahead or assignment.moves_by_disk)
                if may_start and (runner := start_early(assignment)):
                    opening = stager.opening
                    has_failed = not runner.warm_up()
                self._post(events.CaughtUp(assignment.key, assignment.checkpoint, port))
                stager.tidy()
                if assignment.moves_by_disk:
                    self._fetch_arrivals(stager, assignment)
                self._await_news(assignment)
        except BaseException:
            if runner:
                runner.close()
            raise

    def _fetch_arrivals(self, stager: Stager, known: Assignment) -> None:
        """Fetches the job's memory as it reaches the home, until there is a newer assignment.

        Whatever fails here is fetched again with the checkpoint, and only then counts as a failure.
        """
        seen = 0
        pause_s = _FIRST_PAUSE_S
        with RpcClient(self._endpoint, self._check) as channel:
            transfer = Transfer(channel, self._check, attempt=known.key)
            while self._latest is known:
                self._check()
                with contextlib.suppress(RequestError, StoreError):
                    arrivals = channel.call(ListArrivals(known.key, seen), Arrivals)
                    seen = arrivals.seen
                    if arrivals.chunks:
                        pause_s = _FIRST_PAUSE_S
                        stager.fetch_arrivals(arrivals.chunks, transfer)
                    if len(arrivals.chunks) >= _WORTH_HURRYING_CHUNKS:
                        continue
                self._has_news.wait(pause_s)
                self._has_news.clear()
                pause_s = min(1.5 * pause_s, retry.PAUSE_S)

    def _await_news(self, known: Assignment) -> None:
        self._check()
        while self._latest is known:
            self._has_news.wait()
            self._has_news.clear()
            self._check()

    def _fetch_in_turn(self, step: _Step) -> Assignment:
        """Fetches as `_fetch` does, but a job that has a checkpoint waits when the home says so."""

        def note_progress(received_bytes: int, total_bytes: int) -> None:
            self._check()
            if self._latest.checkpoint:
                self._gate.note_progress(received_bytes, total_bytes)
                self._gate.wait(self._check)

        self._gate.begin()
        try:
            return self._fetch(step, note_progress)
        finally:
            self._gate.end()

    def _fetch(self, step: _Step, on_progress: OnProgress | None = None) -> Assignment:
        def fetch_latest() -> Assignment:
            assignment = self._latest
            step(assignment, Transfer(channel, on_progress or self._check, attempt=assignment.key))
            return assignment

        def await_orders() -> None:
            self._has_news.wait(retry.PAUSE_S)
            self._has_news.clear()
            self._check()

        # A denial means that the home has newer checkpoints, or has counted this machine lost.
        with RpcClient(self._endpoint, self._check) as channel:
            return retry.until_accepted(
                fetch_latest, lambda error: error.cause is ErrorCode.DENIED, await_orders
            )


def _catch_up(stager: Stager, assignment: Assignment, transfer: Transfer) -> None:
    stager.fetch_files(assignment, transfer)
    stager.fetch_memory(transfer)
