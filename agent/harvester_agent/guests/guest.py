"""Carries out the core's actions for one run. Slow work goes to the run's own threads, never the agent's."""

import contextlib
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harvester.channel import Channel
from harvester.errors import Cause, HarvesterError, Refusal
from harvester.inbox import Inbox
from harvester.messages import Assignment
from harvester.model import EndedBy, Ending
from harvester.transfer import Transfer
from harvester.wire import Endpoint
from harvester_agent.core import events
from harvester_agent.core.events import Event, RunAction
from harvester_agent.guests import interpreter, priority
from harvester_agent.guests.courier import Courier
from harvester_agent.guests.locker import Locker
from harvester_agent.guests.luggage import CannotGoOn, Luggage
from harvester_agent.guests.stay import Stay
from harvester_agent.guests.tree import ProcessTree, Usage, WardenDied
from harvester_agent.guests.workspace import Workspace
from harvester_checkpoint.blobs import StoreError

_RETRY_S = 0.5
_UNWANTED = Ending(EndedBy.WITHDRAWN)

_log = logging.getLogger(__name__)


class Premises(NamedTuple):
    """What all of an agent's guests share."""

    machine: str
    lockers: Path
    runtime: interpreter.Runtime
    homes: dict[str, Endpoint]
    post: Callable[[Event], None]


class Guest:
    def __init__(self, assignment: Assignment, premises: Premises) -> None:
        self._assignment, self._premises = assignment, premises
        self._key = assignment.key
        self._endpoint = premises.homes[self._key.home]
        self._locker = Locker(premises.lockers, self._key)
        self._workspace = Workspace(self._key)
        self._tree = ProcessTree()
        self._orders: Inbox[RunAction] = Inbox()
        self._killed = threading.Event()
        self._courier = Courier(self._locker, self._endpoint, premises.post)
        self._thread = threading.Thread(target=self._run, name=f"guest-{self._key}", daemon=True)

    def fetch(self) -> None:
        self._thread.start()

    def carry_out(self, action: RunAction) -> None:
        match action:
            case events.Freeze():
                self._tree.hold("owner")
            case events.Thaw():
                self._tree.release("owner")
            case events.Ship():
                self._courier.ship(action)
            case events.Remember(legacy=legacy):
                with contextlib.suppress(OSError):  # Without the record, a crash costs only a rerun.
                    self._locker.remember(legacy)
            case events.Kill():
                self._orders.put(action)
                self._killed.set()
                self._tree.kill()
            case _:
                self._orders.put(action)

    def tend(self) -> Usage:
        return self._tree.tend(self._assignment.spec.memory_bytes)

    def discard(self) -> threading.Thread:
        """Returns the thread that is clearing up."""

        def clear_up() -> None:
            if self._thread.is_alive():
                self._thread.join()
            self._courier.dismiss()
            self._orders.close()
            self._locker.remove()

        self.carry_out(events.Kill(self._key, _UNWANTED))
        thread = threading.Thread(target=clear_up, name=f"discard-{self._key}", daemon=True)
        thread.start()
        return thread

    def _run(self) -> None:
        priority.lower_this_thread()
        try:
            ending = self._host()
        except CannotGoOn as stop:
            ending = stop.ending
        except (OSError, StoreError, HarvesterError, WardenDied) as error:
            ending = Ending(EndedBy.FAULT, detail=str(error))
        except Exception as error:  # The core must hear of the end, or the slot would never be free again.
            _log.exception("job %s met a fault in the agent", self._key)
            ending = Ending(EndedBy.FAULT, detail=f"a fault in the agent: {error!r}")
        try:
            self._workspace.remove()
        except OSError as error:
            _log.warning("could not remove %s: %s", self._workspace.path, error)
        self._premises.post(events.Ended(self._key, ending))

    def _host(self) -> Ending:
        premises, workspace = self._premises, self._workspace
        luggage = Luggage(self._assignment, self._locker.open_store(), workspace)
        self._fetch(luggage)
        workspace.create(premises.runtime.libraries)
        luggage.unpack_for_start()
        stay = Stay(
            self._assignment,
            self._locker,
            workspace,
            luggage,
            self._tree,
            self._orders,
            premises.post,
            self._courier.notice_output,
        )
        premises.post(events.Fetched(self._key))
        return stay.run(
            interpreter.environment(self._assignment, premises.machine, premises.runtime, workspace.temporary)
        )

    def _fetch(self, luggage: Luggage) -> None:
        with Channel(self._endpoint, self._check_wanted) as channel:
            while True:
                try:
                    return luggage.fetch(Transfer(channel, self._check_wanted, run=self._key))
                except Refusal as refusal:
                    if refusal.cause is not Cause.DENIED:
                        raise
                # The home has counted this machine lost. Its next orders adopt the attempt or end it.
                self._killed.wait(_RETRY_S)
                self._check_wanted()

    def _check_wanted(self, *_: object) -> None:
        if self._killed.is_set():
            raise CannotGoOn(EndedBy.WITHDRAWN, "")
