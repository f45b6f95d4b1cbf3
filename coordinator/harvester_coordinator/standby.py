"""Runs a coordinator of a site in PostgreSQL: as a standby until it has the lease, and then as the leader.

A leader that loses the lease replaces its own process with a fresh one, which is a standby. Nothing else
would surely end every thread, socket and pending change that belonged to the old epoch.
"""

import logging
import os
import sys
import threading
from contextlib import closing, suppress
from typing import NoReturn

import psutil

from harvester.config.storage_location import StorageLocation
from harvester.errors import HarvesterError
from harvester.host.inbox import Inbox
from harvester.membership.member import MemberFolder
from harvester_coordinator import listening
from harvester_coordinator.bootstrap import open_pool
from harvester_coordinator.config.reload import LiveConfig
from harvester_coordinator.daemon import Daemon, Term
from harvester_coordinator.leadership.lease import Answer
from harvester_coordinator.storage.errors import CommitRefused, StorageError, Unreachable

_STEPPED_DOWN = "HARVESTER_STEPPED_DOWN"
"""This variable tells a process that it replaces a leader, and so must wait for a database that is down."""
_WAIT_S = 1.0

_log = logging.getLogger(__name__)


class Standby:
    """Stands in for the daemon until this coordinator leads, and then runs it."""

    def __init__(self, folder: MemberFolder, location: StorageLocation, live_config: LiveConfig) -> None:
        self._folder = folder
        self._location = location
        self._live_config = live_config
        self._answers: Inbox[Answer | None] = Inbox()
        self._daemon: Daemon | None = None
        self._is_stopping = False
        self._stepping_down = threading.Lock()
        settings = live_config.settings
        record = None
        if not os.environ.pop(_STEPPED_DOWN, None):
            _, database = open_pool(folder, location, settings.name, listening.first_address(settings))
            with closing(database):
                record = database.read_site_record()
        self._socket = listening.listen_as_standby(folder, location, settings, record)

    def stop(self) -> None:
        self._is_stopping = True
        self._answers.put(None)
        if self._daemon:
            self._daemon.stop()

    def reload_soon(self) -> None:
        """A standby has nothing to do, since it reads its settings again when it takes over."""
        if self._daemon:
            self._daemon.reload_soon()

    def run(self) -> None:
        # This needs psycopg, whose absence `open_pool` has explained by now.
        from harvester_coordinator.leadership.keeper import LeaseKeeper

        assert self._location.database
        with closing(LeaseKeeper(self._location.database, self._answers.put, self._step_down)) as keeper:
            if not self._await_lease():
                self._socket.listener.close()
                _log.info("stopped")
                return
            self._daemon = self._take_over(Term(keeper, self._socket))
            if self._is_stopping:
                self._daemon.stop()
            self._daemon.run()

    def _await_lease(self) -> bool:
        """Tells callers that this is a standby until the lease is granted. Returns False if it must stop."""
        has_told = False
        while not self._is_stopping:
            self._socket.listener.receive(_WAIT_S, self._answers.fileno())
            answers = self._answers.take_all()
            if Answer.GRANTED in answers:
                return True
            if any(answers) and not has_told:
                has_told = True
                _log.info("listening on %s as a standby", self._socket.bound)
                if not self._socket.advertise:
                    _log.warning("members can find a standby only if --advertise names every coordinator")
        return False

    def _take_over(self, term: Term) -> Daemon:
        try:
            self._live_config = self._live_config.read_afresh()
        except (HarvesterError, OSError) as error:
            _log.warning("%s; the old settings stay", error)
        try:
            return Daemon(self._folder, self._location, self._live_config, term)
        except (HarvesterError, StorageError, OSError) as error:
            term.keeper.confirm()
            if isinstance(error, Unreachable | CommitRefused) or isinstance(error.__cause__, Unreachable):
                self._step_down(str(error))
            raise HarvesterError(f"cannot take over: {error}") from error

    def _step_down(self, reason: str) -> NoReturn:
        with self._stepping_down:
            _log.warning("no longer leading, because %s; starting again as a standby", reason)
            for child in psutil.Process().children():  # These send notices and make backups.
                with suppress(psutil.Error):
                    child.kill()
                    child.wait(_WAIT_S)
            logging.shutdown()
            if self._is_stopping:
                os._exit(0)
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_STEPPED_DOWN: "1"})
