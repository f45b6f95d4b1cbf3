"""Asks for the lease and renews it, on a thread of its own, so that a long turn of the loop loses nothing."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

from harvester.config.database_url import DatabaseUrl
from harvester_coordinator.leadership.folder_fence import FolderFence
from harvester_coordinator.leadership.lease import Answer, Lease, Phase
from harvester_coordinator.leadership.lease_table import IS_CURRENT_EPOCH, LeaseTable
from harvester_coordinator.storage.database import Database
from harvester_coordinator.storage.errors import StorageError
from harvester_coordinator.storage.postgres import PostgresDatabase

_RELEASE_S = 3.0

_log = logging.getLogger(__name__)


class LeaseKeeper:
    """Carries out what `Lease` decides."""

    def __init__(
        self, url: DatabaseUrl, on_answer: Callable[[Answer], None], step_down: Callable[[str], NoReturn]
    ) -> None:
        """`on_answer` hears of each try to get the lease. Any thread may call `step_down`, with a reason."""
        self.epoch = 0
        """This is 0 until the lease has been granted."""
        self.step_down = step_down
        self._on_answer = on_answer
        self._table = LeaseTable(url)
        self._lease = Lease()
        self._trouble = ""
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    def fence(self, database: Database, files: Path) -> FolderFence:
        """Shuts every earlier leader out of the database and the folder. Call it before reading either."""
        assert isinstance(database, PostgresDatabase)
        database.guard_commits(IS_CURRENT_EPOCH, self.epoch)
        database.shut_out_other_writers()
        return FolderFence(files, self.epoch)

    def confirm(self) -> None:
        """Returns only if this coordinator still leads. Its loop calls this before it acts."""
        now = time.monotonic()
        self._lease.note_turn(now)
        self._step_down_if_deposed(now)

    def close(self) -> None:
        """Gives the lease up, so that a standby need not wait for it to expire."""
        self._is_closed.set()
        self._thread.join(_RELEASE_S)

    def _run(self) -> None:
        with closing(self._table):
            while not self._is_closed.wait(self._lease.wait_s(time.monotonic())):
                if self._lease.begin_asking(time.monotonic()):
                    self._ask()
                self._step_down_if_deposed(time.monotonic())
            if self.epoch:
                with suppress(StorageError):
                    self._table.release(self.epoch)

    def _ask(self) -> None:
        epoch = None
        try:
            epoch = self._table.renew(self.epoch) if self.epoch else self._table.acquire()
        except StorageError as error:
            if not self._trouble:
                _log.warning("cannot %s the lease: %s", "renew" if self.epoch else "ask for", error)
            self._trouble = str(error)
            answer = Answer.NONE
        else:
            self._trouble = ""
            answer = Answer.GRANTED if epoch else Answer.REFUSED
        self._lease.note_answer(answer, time.monotonic())
        if not self.epoch:
            self.epoch = epoch or 0
            self._on_answer(answer)

    def _step_down_if_deposed(self, now: float) -> None:
        if self._lease.phase(now) is Phase.DEPOSED:
            has_lapsed = now >= self._lease.lapses_at
            self.step_down("the lease has lapsed" if has_lapsed else "another coordinator has taken over")
